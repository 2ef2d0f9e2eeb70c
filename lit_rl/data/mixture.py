"""Several sources of data, by name."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from math import isfinite
from typing import Any

from lit_rl.data.reading import SPLIT_NAMES, Data, names_file
from lit_rl.data.recorded import RecordedBatch
from lit_rl.data.samples import LIKELY_PROMPTS, USUAL_REFERENCES, PromptOptions
from lit_rl.errors import LitRLError, require, warn
from lit_rl.observation import Observation
from lit_rl.rewards.reward import Rewards

Name = str | None  # a stage's only source may have none
SPLITS = {name for names in SPLIT_NAMES.values() for name in names}
COLUMNS = {"prompt", "messages", *LIKELY_PROMPTS, *USUAL_REFERENCES}
TAKEN = "rewards", "reward_failures", "metrics", "losses"  # in the logs


@dataclass(frozen=True)
class DataSource:
    """One of several named sources. What it leaves unset comes from the `RLDataModule`, or from the module.

    A validation or test set first takes that from the training source of the same name.

    Args:
        data: A file, a data set or rows, as for `train`.
        weight: Its share of the training prompts, relative to the others'. Sizes play no part.
        rewards: Score its episodes in place of the module's rewards.
        reward_weights: Their weights, by name or in order.
        prompt_column: As in `RLDataModule`. It sets an inherited `prompt_template` aside.
        prompt_template: As in `RLDataModule`.
        system_prompt: As in `RLDataModule`. An empty one sets an inherited one aside.
        as_chat: As in `RLDataModule`.
        reference_column: As in `RLDataModule`.
        image_column: As in `RLDataModule`.
    """

    data: Data
    _: KW_ONLY
    weight: float = 1.0
    rewards: Rewards | None = None
    reward_weights: dict[str, float] | list[float] | None = None
    prompt_column: str | None = None
    prompt_template: str | None = None
    system_prompt: str | None = None
    as_chat: bool | None = None
    reference_column: str | list[str] | None = None
    image_column: str | list[str] | None = None

    def __post_init__(self) -> None:
        sound = isinstance(self.weight, int | float) and isfinite(self.weight) and self.weight > 0
        require(sound, f"A source's weight must be a number above 0, not {self.weight!r}. To leave it out, remove it.")
        require(
            self.reward_weights is None or self.rewards is not None,
            "A source's reward_weights are for its own rewards. Give it those too.",
        )

    def options(self, inherited: PromptOptions) -> PromptOptions:
        own: dict[str, Any] = {
            field.name: x for field in fields(inherited) if (x := getattr(self, field.name, None)) is not None
        }
        if "prompt_column" in own:
            own.setdefault("prompt_template", None)
        options = replace(inherited, **own)
        require(options.fields, "prompt_template names no column, so all prompts would be alike. Add {a_column}.")
        return options


def named_sources(given: Any, stage: str) -> dict[Name, DataSource]:
    """Read what the user gave as `train`, `val` or `test`. A dict is one of sources unless it is one of splits."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or hasattr(given, "save_to_disk"):
        return {None: given if isinstance(given, DataSource) else DataSource(given)}
    explicit = any(isinstance(value, DataSource) or _is_settings(value) for value in given.values())
    if not explicit and SPLITS & set(given):
        if others := [name for name in given if name not in SPLITS]:
            warn(
                f"{stage} is read as a dict of splits, so {others} are left out. To name sources instead, rename "
                f"{sorted(SPLITS & set(given))}, or write one as {{'data': ...}}."
            )
        return {None: DataSource(given)}
    require(given, f"{stage} is an empty dict. Give it a source.")
    require(
        explicit or not (COLUMNS & set(given) and all(map(_is_column, given.values()))),
        f"{stage} looks like a dict of columns, and a dict names sources. Give a list of rows instead.",
    )
    return {_checked(name, stage): _as_source(value, f"{stage}.{name}") for name, value in given.items()}


def _is_column(value: Any) -> bool:
    return isinstance(value, list | tuple) and not all(map(names_file, value))


def _is_settings(value: Any) -> bool:
    return isinstance(value, Mapping) and "data" in value


def _checked(name: Any, stage: str) -> str:
    name = str(name) if type(name) is int else name  # as YAML reads a year
    require(
        isinstance(name, str) and name.strip() and name.isprintable() and "/" not in name and name not in TAKEN,
        f"A source of {stage} is named {name!r}, which its metrics can't be logged under. Give it a plain word other "
        f"than {', '.join(TAKEN)}.",
    )
    require(
        name.rpartition(".")[2] not in (field.name for field in fields(DataSource)) or "." not in name,
        f"{stage} has a source named {name!r}. A flag can change a source's setting only once a config has the source.",
    )
    return name


def _as_source(value: Any, where: str) -> DataSource:
    if isinstance(value, DataSource):
        return value
    if not isinstance(value, Mapping) or hasattr(value, "save_to_disk") or SPLITS & set(value):
        return DataSource(value)
    try:
        return DataSource(**value)
    except TypeError:
        settings = ", ".join(field.name for field in fields(DataSource))
        raise LitRLError(f"{where} has the keys {list(value)}. It needs `data`, and can have: {settings}.") from None


def join(parts: Sequence[tuple[Name, Any]], hints: Sequence[tuple[int, ...]]) -> Observation | RecordedBatch:
    """Make one batch from batches of one prompt each, with their sources' names and their hints."""
    recorded = isinstance(parts[0][1], RecordedBatch)
    observations: list[Observation] = [batch.observation if recorded else batch for _, batch in parts]
    rows = [(name, each, row) for (name, _), each in zip(parts, observations, strict=True) for row in range(len(each))]
    whole = Observation(
        [replace(each.samples[row], source=name) for name, each, row in rows],
        observations[0].chat,
        [each.prompt_input(row) for _, each, row in rows],
        start := observations[0].decoder_start_token_id,
        [each.context_tokens(row)[start is not None :] for _, each, row in rows],
        [each.action_history[row] for _, each, row in rows],
        None if recorded else hints,
    )
    if not recorded:
        return whole
    episodes = [(group, episode) for group, (_, batch) in enumerate(parts) for episode in batch.episodes]
    pairs = zip(episodes, whole.samples, strict=True)
    return RecordedBatch([replace(episode, group=group, sample=sample) for (group, episode), sample in pairs], whole)
