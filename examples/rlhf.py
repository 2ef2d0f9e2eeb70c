"""From preference pairs to a reward model to PPO, on distilgpt2. Run `python examples/rlhf.py`.

A sentiment classifier stands in for the people who would label the pairs. PPO trains only on the reward model, and the
classifier then judges its policy on held-out prompts, before and after. All is written to runs/rlhf.
"""

import json
import sys
from pathlib import Path

from lit_rl import GRPO, Sampling, cli
from lit_rl.data.tasks import review_openings
from lit_rl.rewards import Classifier

POLICY = "distilbert/distilgpt2"
LABELLER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FOLDER = Path("runs/rlhf")
CONFIGS = Path(__file__).parents[1] / "configs"
PROMPTS, SAMPLES, TOKENS = 576, 4, 12


def make_pairs():
    """Sample several continuations of each prompt, and pair the most positive with the least."""
    prompts = [row["prompt"] for row in review_openings("train")[:PROMPTS] for _ in range(SAMPLES)]
    replies = GRPO(POLICY, seed=0).generate(prompts, Sampling(TOKENS, temperature=1.0))
    scores = Classifier(LABELLER, label="POSITIVE", output="logit")(prompts, replies)
    for start in range(0, len(prompts), SAMPLES):
        ranked = sorted(range(start, start + SAMPLES), key=scores.__getitem__)
        yield {"prompt": prompts[start], "chosen": replies[ranked[-1]], "rejected": replies[ranked[0]]}


def lit_rl(*arguments):
    print("$ lit-rl", *arguments)
    if status := cli.main(list(map(str, arguments))):
        sys.exit(status)


if __name__ == "__main__":
    if FOLDER.exists():
        sys.exit(f"{FOLDER} holds an earlier run. Move or delete it.")
    print(f"Sampling and labelling {PROMPTS} pairs")
    lines = [json.dumps(pair) + "\n" for pair in make_pairs()]
    FOLDER.mkdir(parents=True)
    (FOLDER / "pairs.jsonl").write_text("".join(lines))
    lit_rl("fit", "-c", CONFIGS / "reward_model.yaml")
    lit_rl("export", FOLDER / "reward", FOLDER / "reward-model", "--ckpt_path", "best")
    lit_rl("fit", "-c", CONFIGS / "rlhf.yaml")
