"""Tool use: the policy may call a calculator before it answers. Run `python examples/tools.py [policy]`.

The default policy is small enough for any machine, but was not trained to call tools. To see calls, name one that was.
"""

import re
import sys

import lightning as L

from lit_rl import GRPO, EpisodeLimits, RLDataModule, Sampling
from lit_rl.envs import Tools


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


def correct(completions, answer):
    """Whether the episode's last message holds the answer."""
    return [
        float(str(number) in re.findall(r"\d+", messages[-1]["content"]))
        for messages, number in zip(completions, answer, strict=True)
    ]


def main(policy="HuggingFaceTB/SmolLM2-135M-Instruct"):
    rows = [
        {"prompt": [{"role": "user", "content": f"What is {a} * {b}?"}], "answer": a * b}
        for a in range(2, 13)
        for b in range(2, 13)
    ]
    model = GRPO(
        policy,
        environment=Tools([multiply]),
        rewards=correct,
        limits=EpisodeLimits(max_turns=3),
        group_size=4,
        lr=1e-5,
        sampling=Sampling(max_new_tokens=40),
    )
    L.Trainer(max_steps=3, enable_checkpointing=False).fit(model, RLDataModule(train=rows, batch_size=2))


if __name__ == "__main__":
    main(*sys.argv[1:2])
