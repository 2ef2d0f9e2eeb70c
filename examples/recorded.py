"""Train on recorded episodes, without sampling. Run `python examples/recorded.py [policy]`.

Each line of recorded.jsonl is a made-up conversation of two turns, with a reward for each. Three share each opening.
"""

import sys
from pathlib import Path

import lightning as L

from lit_rl import GRPO, RLDataModule


def main(policy="HuggingFaceTB/SmolLM2-135M-Instruct"):
    # The score in these rows is only the sum of the step rewards, so it must not count a second time.
    data = RLDataModule(train=Path(__file__).with_suffix(".jsonl"), batch_size=2, score_weight=0)
    L.Trainer(max_steps=3, enable_checkpointing=False).fit(GRPO(policy, lr=1e-5), data)


if __name__ == "__main__":
    main(*sys.argv[1:2])
