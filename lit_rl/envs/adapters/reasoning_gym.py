"""reasoning-gym's generated problems."""

import random
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lit_rl.envs.adapters import Choices, opening, options_by_name, seed_of
from lit_rl.envs.process import seed_globals
from lit_rl.envs.protocol import StepResult
from lit_rl.errors import LitRLError, did_you_mean, import_extra, require, summarise
from lit_rl.types import Message

# These pass the policy's answer to `eval`, or to SymPy's `parse_expr`, which calls it.
EVALUATING = {
    *("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"),
    *("countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration"),
}


class ReasoningGym:
    """An `environment` of one turn: a generated problem, whose answer its own task scores from 0 to 1.

    Each has a process of its own, as some tasks evaluate the answer, which can take for ever.

    The answer is what the last `<answer>` tags hold. In `environments`, a reward function gets the task's `name` and
    its `entry`. Nine tasks run the answer as Python, and are refused without `allow_eval`, which you should set only
    inside a container: `binary_matrix`, `countdown`, `intermediate_integration`, `n_queens`,
    `polynomial_multiplication`, `puzzle24`, `simple_integration`, `spiral_matrix` and `string_insertion`.

    Args:
        tasks: A task's name, a list of names to draw from, or a dict from names to their options.
        system_prompt: Must ask for the answer in `<answer>` tags. By default, reasoning-gym's. "" gives none.
        allow_eval: Allow the tasks that run the policy's answer as Python, with the trainer's rights.
    """

    own_process = True

    def __init__(self, tasks: Choices, system_prompt: str | None = None, allow_eval: bool = False) -> None:
        gym = import_extra("reasoning_gym", "reasoning-gym")
        self.tasks, self.system_prompt, self.allow_eval = tasks, system_prompt, allow_eval
        self._create = gym.create_dataset  # a fork server that is sent this imports the package once for all episodes
        self._options = options_by_name(tasks, "tasks")
        known = gym.factory.DATASETS
        for name, options in self._options.items():
            require(name in known, f"reasoning-gym has no task {name!r}.{did_you_mean(name, known)}")
            require(
                not {"seed", "size"} & set(options), f"The data's rows give {name!r} its seed and size. Remove them."
            )
            try:
                dataset = self._create(name, seed=0, size=1, **options)
            except Exception as error:
                raise LitRLError(f"The task {name!r} refuses its options: {summarise(error)}") from error
            evaluating = sorted(EVALUATING & _tasks_in(name, dataset))
            require(
                allow_eval is True or not evaluating,
                f"reasoning-gym runs the policy's answers to {evaluating} as Python, so the policy could do whatever "
                "the trainer may, such as read keys or delete files. Choose other tasks, or train in a container and "
                "set allow_eval to true.",
            )

    def __call__(self) -> "Problem":
        from reasoning_gym.utils import SYSTEM_PROMPTS

        system_prompt = SYSTEM_PROMPTS["default"] if self.system_prompt is None else self.system_prompt
        return Problem(self._create, self._options, system_prompt)


def _tasks_in(name: str, dataset: Any) -> set[str]:
    """Return the task, or those that a composite mixes."""
    if name != "composite":
        return {name}
    return {task for each in dataset.datasets.items() for task in _tasks_in(*each)}


class Problem:
    """One episode's problem. `entry` is reasoning-gym's record of it, with its `question`, `answer` and `metadata`."""

    own_process = True
    reads_reasoning = False

    def __init__(self, create: Callable[..., Any], options: dict[str, dict[str, Any]], system_prompt: str) -> None:
        self._create, self._options, self._system_prompt = create, options, system_prompt

    def reset(self, row: dict[str, Any], seed: int) -> list[Message]:
        seed = seed_of(row, seed)
        seed_globals(seed)
        # A task draws from Random(seed) too, so the same draw here would give each task only part of its range.
        self.name = random.Random(f"task {seed}").choice(list(self._options))
        self._dataset = self._create(self.name, seed=seed, size=1, **self._options[self.name])
        self.entry = self._dataset[0]
        messages = opening(row, self.entry["question"])
        if self._system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._system_prompt})
        return messages

    def step(self, text: str) -> StepResult:
        from reasoning_gym.utils import extract_answer

        score = 0.0
        if answer := extract_answer(text):
            with suppress(Exception):  # some tasks raise at an answer of the wrong form, which is just a wrong answer
                score = self._dataset.score_answer(answer, self.entry)
        return StepResult(None, score, done=True)
