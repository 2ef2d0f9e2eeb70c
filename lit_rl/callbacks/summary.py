"""What a run ends with: validation before and after, a few completions, and where the files are."""

import re
import shlex
from collections.abc import Iterator
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_rl.callbacks.episodes import printed_content
from lit_rl.callbacks.progress import Reports
from lit_rl.credentials import redact
from lit_rl.errors import printable, require
from lit_rl.runs.comparison import Validation, difference, prefix_of
from lit_rl.runs.folder import RunFolder
from lit_rl.runs.outcomes import PromptOutcome
from lit_rl.tables import table
from lit_rl.types import Episode

EXCERPT = 200  # characters
MISHAPS = re.compile(r"_failures|/unscored|/forfeited")  # shown only if there were any
ESTIMATED = re.compile(r"[^/]+(/(?!(?:rewards|metrics|losses|reward_failures)/)[^/]+)?/(reward|pass_at_\d+(/.+)?)")


class Summary(Callback):
    """Validates after the last step, and prints the result beside the one from before the first.

    It also prints what the same prompts have gained, with a 95% interval.
    The result from before is the sanity check's, if that covers all the data (`num_sanity_val_steps=-1`). It is logged
    at step 0. After `validate` and `test`, the summary has their one result.

    Args:
        samples: How many completions to show.
    """

    def __init__(self, samples: int = 3) -> None:
        require(samples >= 0, f"samples must be 0 or more, not {samples}.")
        self.samples = samples
        self.before: dict[str, Any] = {}
        self.after: dict[str, Any] = {}
        self._completions: list[dict[str, Any]] = []

    def state_dict(self) -> dict[str, Any]:
        return {"before": self.before, "after": self.after}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.before = state_dict["before"]
        self.after = state_dict["after"]

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if not trainer.enable_validation:
            self._completions = []
            self._collect(outputs)
            self.after = self._result(trainer, {}, [])
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if trainer.global_step == trainer.max_steps or (last_epoch and trainer.is_last_batch):
            trainer.should_stop = True  # Lightning then validates, once, whether or not one was due

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._completions = []

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self._collect(outputs)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(Reports, pl_module)
        result = self._result(trainer, module.last_evaluation, module.last_outcomes)
        if not trainer.sanity_checking:
            self.after = result
        elif is_whole_validation(trainer):
            self.before = result
            for logger in trainer.loggers:
                logger.log_metrics(result["metrics"], step=0)
                logger.save()

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not trainer.is_global_zero or stage == "predict":
            return
        if stage == "fit":
            results = {f"step {result['step']}": result for result in (self.before, self.after) if result}
        else:
            results = {"result": self.after} if self.after else {}
        files = _files(RunFolder(trainer.default_root_dir)) if stage == "fit" else []
        sections = [_table(results), list(_gains(results)), _completions(results), files]
        print("".join("\n" + "\n".join(lines) + "\n" for lines in sections if lines), end="", flush=True)

    def _collect(self, outputs: Any) -> None:
        """Keep one episode of each of the first groups."""
        groups = {episode.group: episode for episode in reversed(outputs["rollout"].episodes)}
        wanted = sorted(groups)[: self.samples - len(self._completions)]
        self._completions += [_excerpts(groups[group]) for group in wanted]

    def _result(self, trainer: Trainer, metrics: dict[str, float], outcomes: list[PromptOutcome]) -> dict[str, Any]:
        kept = ("fingerprint", "rewards", "source", "relative")  # Checkpoints hold plain values, and no row's text.
        return {
            "step": trainer.global_step,
            "metrics": dict(metrics),
            "completions": self._completions,
            "outcomes": [{name: getattr(outcome, name) for name in kept} for outcome in outcomes],
        }


def is_whole_validation(trainer: Trainer) -> bool:
    """Whether this validation counts as a result. A sanity check does if it covers all the data, at step 0."""
    return not trainer.sanity_checking or (trainer.num_sanity_val_steps == float("inf") and trainer.global_step == 0)


def _excerpts(episode: Episode) -> dict[str, Any]:
    prompt = episode.prompt if isinstance(episode.prompt, str) else printed_content(episode.prompt[-1])
    given = "(the pair's chosen side) " * (episode.extras.get("side") == "chosen")  # The policy did not write it.
    completion = given + " | ".join(step.action for step in episode.steps)
    prompt, completion = redact([prompt, completion])  # Checkpoints hold these.
    return {
        "prompt": prompt if len(prompt) <= EXCERPT else "..." + prompt[-EXCERPT:],
        "completion": completion if len(completion) <= EXCERPT else completion[:EXCERPT] + "...",
        "reward": None if episode.total_reward is None else float(episode.total_reward),
    }


def _table(results: dict[str, dict[str, Any]]) -> list[str]:
    columns = {title: result["metrics"] for title, result in results.items()}
    values = [item for metrics in columns.values() for item in metrics.items()]
    names = list(dict.fromkeys(name for name, value in values if value or not MISHAPS.search(name)))
    if not names:
        return []
    estimated = set(filter(ESTIMATED.fullmatch, names))
    rows = [["", *columns]] + [
        [name, *(_cell(metrics, name) for metrics in columns.values())]
        for name in names
        if not ((part := re.fullmatch("(.+)_(se|low|high)", name)) and part[1] in estimated)
    ]
    return table(rows) + ["In brackets are 95% intervals."] * bool(estimated)


def _cell(metrics: dict[str, float], name: str) -> str:
    if name not in metrics:
        return "-"
    if ESTIMATED.fullmatch(name):
        return f"{Validation(metrics).logged(name)}"
    return f"{metrics[name]:.0f}" if name.endswith("/episodes") else f"{metrics[name]:.3f}"


def _gains(results: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Say what the reward has gained, over all the validation sets and in each of several."""
    if len(results) < 2:
        return
    before, after = (
        Validation(result["metrics"], [PromptOutcome(**each) for each in result.get("outcomes", ())])
        for result in results.values()
    )
    if after.relative:
        yield "val/reward includes a reward that only ranks completions, so its change says nothing of the policy."
        return
    for source in [None, *after.sets] if len(after.sets) > 1 else [None]:
        if found := difference(before, after, source):
            basis = "The prompts could not be paired, so this compares two means."
            if found.paired:
                basis = f"Of {found.paired:,} paired prompts, {found.better:,} rose and {found.worse:,} fell."
                if unpaired := before.prompts(source) + after.prompts(source) - 2 * found.paired:
                    basis += f" {unpaired:,} more were scored only once."
            yield f"{prefix_of(source)}/reward moved by {found.gain:+}: {found.verdict}. {basis}"


def _completions(results: dict[str, dict[str, Any]]) -> list[str]:
    by_prompt: dict[tuple[int, str], list[str]] = {}
    width = max(map(len, results), default=0)
    for title, result in results.items():
        for place, sample in enumerate(result["completions"]):
            reward = "unscored" if sample["reward"] is None else f"reward {sample['reward']:.2f}"
            line = f"  {title:<{width}}  {reward}  {_one_line(sample['completion'])}"
            by_prompt.setdefault((place, sample["prompt"]), []).append(line)
    return [line for (_, prompt), lines in by_prompt.items() for line in (f"> {_one_line(prompt)}", *lines)]


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _files(run: RunFolder) -> list[str]:
    names = [path.name for path in (run.config, run.metrics, run.episodes, run.checkpoints.path) if path.exists()]
    if not names:
        return []
    quoted = shlex.quote(str(run.path))
    lines = [f"Files are in {run.path}: {', '.join(names)}"]
    if run.metrics.exists():
        lines.append(f"  lit-rl report {quoted}")
    if run.has_events():
        lines.append(f"  tensorboard --logdir {quoted}")
    if checkpoint := next((link for link in (run.checkpoints.best, run.checkpoints.last) if link.exists()), None):
        lines.append(f"  lit-rl export {shlex.quote(str(checkpoint))} my-model")
    return list(map(printable, lines))
