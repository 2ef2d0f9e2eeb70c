"""A custom environment: guess a digit in three tries. Run `python examples/environment.py [policy]`."""

import re
import sys

import lightning as L

from lit_rl import GRPO, EpisodeLimits, RLDataModule, Sampling
from lit_rl.envs import StepResult


class GuessTheDigit:
    def reset(self, row, seed):
        self.secret = row["secret"]
        return [{"role": "user", "content": "Guess my number, from 0 to 9."}]

    def step(self, text):
        guess = re.search(r"\d", text)
        if guess is None:
            return StepResult("Answer with a digit.", reward=-0.5)
        if int(guess[0]) == self.secret:
            return StepResult("Right!", reward=1.0, done=True)
        return StepResult("Higher." if int(guess[0]) < self.secret else "Lower.", reward=-0.1)


def main(policy="HuggingFaceTB/SmolLM2-135M-Instruct"):
    model = GRPO(
        policy,
        environment=GuessTheDigit,
        limits=EpisodeLimits(max_turns=3),
        group_size=4,
        lr=1e-5,
        sampling=Sampling(max_new_tokens=12),
    )
    data = RLDataModule(train=[{"secret": digit} for digit in range(10)], batch_size=2)
    L.Trainer(max_steps=3, enable_checkpointing=False).fit(model, data)


if __name__ == "__main__":
    main(*sys.argv[1:2])
