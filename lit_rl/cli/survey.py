"""The callback behind `--output` of `lit-rl validate` and `lit-rl test`."""

import json
from collections.abc import Iterator, Sequence
from tempfile import TemporaryFile
from typing import IO, Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_rl.callbacks.episodes import episode_record
from lit_rl.errors import printable
from lit_rl.modules.base import RLModule
from lit_rl.modules.difficulty import by_prompt
from lit_rl.rollout.passing import PassReward, passing_bar
from lit_rl.runs.mirror import mirrored
from lit_rl.runs.outcomes import PromptOutcome, write_outcomes
from lit_rl.tables import table
from lit_rl.types import Episode


class SurveyWriter(Callback):
    """Writes each prompt's outcome with its episodes, and prints how often the prompts are solved.

    What passes is known only at the end, so the episodes wait in a temporary file. Every rank holds them all.
    """

    def __init__(self, output: str) -> None:
        self.output = output
        self._waiting: IO[str] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.path = mirrored(self.output)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._waiting = TemporaryFile("w+", encoding="utf-8", dir=self.path.parent)  # noqa: SIM115

    def on_validation_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self._waiting:
            cast(RLModule, pl_module).open_run().evaluator.on_final = self._keep

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._waiting:
            self._waiting.seek(0)
            write_outcomes(self.path, cast(RLModule, pl_module).last_outcomes, map(json.loads, self._waiting))

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_end = on_validation_end

    def on_exception(self, *_: Any) -> None:
        if self._waiting:
            self._waiting.close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._waiting:
            self._waiting.close()
            self._waiting = None
            module = cast(RLModule, pl_module)
            lines = () if module.validates_on_pairs else describe(module.last_outcomes, module.settings.pass_reward)
            wrote = printable(f"Wrote {len(module.last_outcomes):,} prompts to {self.path}")
            print("", *lines, wrote, sep="\n", flush=True)

    def _keep(self, episodes: Sequence[Episode]) -> None:
        lines = (json.dumps(list(map(episode_record, group))) + "\n" for group in by_prompt(episodes))
        cast(IO[str], self._waiting).writelines(lines)


def describe(outcomes: Sequence[PromptOutcome], pass_reward: PassReward) -> Iterator[str]:
    """Yield lines that say how many prompts are solved and can teach, and how many answers are cut off."""
    sources = list(dict.fromkeys(outcome.source for outcome in outcomes))
    parts = {"": outcomes}
    if len(sources) > 1:
        parts |= {f"{name}: ": [each for each in outcomes if each.source == name] for name in sources}
    if rows := [row for title, part in parts.items() for row in _solved(title, part, pass_reward)]:
        yield from table([["Prompts solved", "never", "sometimes", "always"], *rows])
    scored = [outcome.rewards for outcome in outcomes if outcome.rewards]
    if len(scored) < len(outcomes):
        yield f"{_share(len(outcomes) - len(scored), len(outcomes))} prompts have no scored episode."
    if any(len(rewards) > 1 for rewards in scored):
        unequal = sum(len(set(rewards)) > 1 for rewards in scored)
        yield f"{_share(unequal, len(scored))} prompts have unequal rewards, which a group needs to teach."
    elif scored:
        yield "Each prompt had one try. --model.val_samples 8 shows which are solved sometimes."
    cut_off = sum(outcome.cut_off for outcome in outcomes)
    cure = " Raise sampling.max_new_tokens to let them finish." * bool(cut_off)
    yield f"{_share(cut_off, sum(outcome.played for outcome in outcomes))} answers are cut off.{cure}"


def _solved(title: str, outcomes: Sequence[PromptOutcome], pass_reward: PassReward) -> Iterator[list[str]]:
    """Yield a row for the total and for each reward, of those that have pass rates."""
    for name in [None, *dict.fromkeys(name for outcome in outcomes for name in outcome.pass_rates)]:
        found = (outcome.pass_rate if name is None else outcome.pass_rates.get(name) for outcome in outcomes)
        if rates := [rate for rate in found if rate is not None]:
            counts = rates.count(0), sum(0 < rate < 1 for rate in rates), rates.count(1)
            rule = f"{title}{name or 'total reward'} >= {passing_bar(pass_reward, name):g}"
            yield [rule, *(_share(count, len(rates), alone=True) for count in counts)]


def _share(count: int, total: int, alone: bool = False) -> str:
    return f"{count:,} ({count / max(total, 1):.0%})" + ("" if alone else f" of {total:,}")
