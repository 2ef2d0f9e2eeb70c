"""The adapter for reward functions written for verl."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from lit_rl.errors import require
from lit_rl.rewards.texts import whole_text
from lit_rl.runtime.background import resolve
from lit_rl.types import Prompt


class VerlScore:
    """Calls verl's `compute_score(data_source, solution_str, ground_truth, extra_info)` for each completion.

    The ground truth is the row's `reward_model.ground_truth`. If the function returns a dict, "score" is the reward,
    and the other entries are logged.

    An async function is awaited for one completion at a time, unless its `Reward` has a `concurrency`.

    Args:
        compute_score: The function, which may be async. It gets those of the four arguments that it takes.
        options: More keyword arguments for it, as in verl's `reward_kwargs`.
    """

    def __init__(self, compute_score: Callable[..., Any], options: dict[str, Any] | None = None) -> None:
        self.compute_score = compute_score
        self.options = options or {}
        self.__name__ = getattr(compute_score, "__name__", "compute_score")

    def __call__(
        self,
        completions: Sequence[Prompt],
        reward_model: Sequence[Mapping[str, Any]],
        log_metric: Callable[[str, float], None],
        log_extra: Callable[[str, list[Any]], None],
        data_source: Sequence[str] | None = None,
        extra_info: Sequence[Mapping[str, Any] | None] | None = None,
    ) -> list[Any]:
        absent = [None] * len(completions)
        rows = zip(completions, reward_model, data_source or absent, extra_info or absent, strict=True)
        results = [self._compute(*row) for row in rows]

        details = [result if isinstance(result, Mapping) else {"score": result} for result in results]
        require(all("score" in detail for detail in details), 'A dict from compute_score must hold a "score".')
        for key in dict.fromkeys(key for detail in details for key in detail if key != "score"):
            values = [detail.get(key) for detail in details]
            log_extra(key, values)
            for value in values:
                if isinstance(value, Real):
                    log_metric(key, float(value))
        return [detail["score"] for detail in details]

    def _compute(self, completion: Prompt, reward_model: Mapping[str, Any], data_source: Any, extra_info: Any) -> Any:
        require(
            isinstance(reward_model, Mapping) and "ground_truth" in reward_model,
            "The row's reward_model must be a mapping with a \"ground_truth\", as in verl's data.",
        )
        arguments = {
            "data_source": data_source,
            "solution_str": completion if isinstance(completion, str) else "\n".join(map(whole_text, completion)),
            "ground_truth": reward_model["ground_truth"],
            "extra_info": extra_info or {},
        }
        parameters = inspect.signature(self.compute_score).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {keyword: value for keyword, value in arguments.items() if keyword in parameters}
        return resolve(self.compute_score(**arguments, **self.options))
