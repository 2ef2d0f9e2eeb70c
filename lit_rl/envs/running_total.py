"""A built-in environment with a reward on every turn."""

import random
import re
from typing import Any

from lit_rl.envs.protocol import StepResult
from lit_rl.errors import require
from lit_rl.types import Message


class RunningTotal:
    """Keep a running total: "What is 2 + 3?", then "Add 4 to that. What is the total?".

    A turn earns 1 if its last number is the true total. The numbers come from the row's `numbers` column, or else are
    drawn from its `seed` column, or else from the episode's seed.

    Different seeds can draw the same numbers. To hold sequences out of training, split rows of `numbers`, as the
    built-in task `running_totals` does.

    Args:
        turns: The questions in an episode.
        largest: Numbers are drawn from 1 to this.
    """

    def __init__(self, turns: int = 3, largest: int = 5) -> None:
        require(turns >= 1 and largest >= 1, f"turns and largest must be at least 1, not {turns} and {largest}.")
        self.turns = turns
        self.largest = largest
        self.numbers: list[int] = []
        self.answered = 0

    def reset(self, row: dict[str, Any], seed: int) -> list[Message]:
        draw = random.Random(row.get("seed", seed))
        self.numbers = list(row.get("numbers") or [draw.randint(1, self.largest) for _ in range(self.turns + 1)])
        require(
            len(self.numbers) == self.turns + 1,
            f"{self.turns} turns take {self.turns + 1} numbers, but the row has {self.numbers}. Make them agree.",
        )
        self.answered = 0
        return [{"role": "user", "content": f"What is {self.numbers[0]} + {self.numbers[1]}?"}]

    def step(self, text: str) -> StepResult:
        self.answered += 1
        said = re.findall(r"(?:(?<!\d)-)?\d+(?:\.\d+)?", text)
        reward = float(bool(said) and float(said[-1]) == sum(self.numbers[: self.answered + 1]))
        if self.answered == self.turns:
            return StepResult(None, reward, done=True)
        return StepResult(f"Add {self.numbers[self.answered + 1]} to that. What is the total?", reward)
