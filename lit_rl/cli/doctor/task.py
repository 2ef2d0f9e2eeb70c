"""What a config's data holds: its rows, their duplicates, and what validation shares with training."""

from collections.abc import Iterator, Sequence

import numpy as np
from lightning import Trainer

from lit_rl.callbacks.steering import SteeringCallback
from lit_rl.cli.doctor.answers import agree, quote
from lit_rl.cli.doctor.checks import Finding
from lit_rl.cli.doctor.pictures import picture_findings
from lit_rl.data import RLDataModule
from lit_rl.data.datamodule import Stage
from lit_rl.data.prompts import Prompts
from lit_rl.errors import LitRLError
from lit_rl.integration.attaching import callbacks_of
from lit_rl.modules.base import RLModule

STAGES: tuple[Stage, ...] = ("train", "val")
MOST_COMPARED = 50_000  # The references of this many repeated rows take a few seconds to compare.


def data_findings(module: RLModule, data: RLDataModule, trainer: Trainer) -> Iterator[Finding]:
    """Read the data as a fit would, which leaves it in the DataModule for the later sections."""
    if not data.has_data("train"):
        yield Finding("The config has no training data")
        return
    try:
        _ = data.tokenizer or module.tokenizer
    except LitRLError as error:  # A model's config.json alone still does for the memory.
        yield Finding(f"It was not read, for lack of a tokenizer. {error}", skipped=True)
        return
    connect(module, data, trainer)
    for stage in filter(data.has_data, STAGES):
        for name, split in data.splits(stage).items():
            title = split_name(stage, name)
            yield Finding(f"{title}: {split.prompts.samples.table.name} gives {len(split.rows):,} prompts")
            if name in data.read_so_far(stage):  # Otherwise they are held out of `train`, which covered them.
                yield from _plain_text(split.prompts)
                yield from _duplicates(split.prompts)
                yield from picture_findings(split.prompts)
    train = list(data.read_so_far("train").values())
    distinct = np.concatenate([np.unique(each.fingerprints.prompts[each.rows]) for each in train])
    if repeats := len(distinct) - len(np.unique(distinct)):
        yield Finding(f"{repeats:,} prompts repeat one of another source of train")
    yield from (_overlap(split_name("val", name), val, train) for name, val in data.read_so_far("val").items())
    vars(trainer)["datamodule"] = data
    for callback in callbacks_of(trainer):
        if isinstance(callback, SteeringCallback):
            callback.setup(trainer, module, "fit")
            yield Finding(f"{type(callback).__name__} suits the run and its data", True)


def connect(module: RLModule, data: RLDataModule, trainer: Trainer) -> None:
    """Let the data be read as the module needs it, though no run has begun."""
    trainer.strategy.connect(module)
    data.trainer = trainer


def split_name(stage: Stage, source: str | None) -> str:
    return f"{stage}.{source}" if source else stage


def _plain_text(prompts: Prompts) -> Iterator[Finding]:
    first = prompts.samples[int(prompts.rows[0])].prompt
    if first and isinstance(first, str) and prompts.chat.tokenizer.chat_template:
        yield Finding(
            "Its prompts are plain text, so they don't go through the model's chat template, and rewards get each "
            "completion as a string. To make them a user's messages, set data.as_chat"
        )


def _duplicates(prompts: Prompts) -> Iterator[Finding]:
    samples, rows, prints = prompts.samples, prompts.rows, prompts.fingerprints
    table = samples.table
    _, firsts, kinds = np.unique(prints.prompts[rows], return_index=True, return_inverse=True)
    firsts = rows[firsts][kinds]  # For each row, this is the first one with its prompt.
    if not (repeats := np.flatnonzero(firsts != rows)).size:
        yield Finding("No prompt is repeated", True)
        return
    yield Finding(f"{len(repeats):,} of {len(rows):,} rows repeat an earlier row's prompt")
    # A prompt may well have several demonstrations, and under an environment it may be only an instruction.
    if samples.imitated or samples.has_environment or not samples.reference_columns:
        return
    differing = repeats[prints.rows[rows[repeats]] != prints.rows[firsts[repeats]]]
    pairs = zip(firsts[differing].tolist(), rows[differing[:MOST_COMPARED]].tolist(), strict=False)
    conflicts = [(a, b) for a, b in pairs if _conflict(samples[a].references, samples[b].references)]
    among = f", among the first {MOST_COMPARED:,} that are no exact copies" * (len(differing) > MOST_COMPARED)
    if not conflicts:
        yield Finding(f"None of those has a conflicting reference{among}", True)
        return
    first, second = (f"{table.where(row)} has {quote(samples[row].references[0])}" for row in conflicts[0])
    yield Finding(
        f"{len(conflicts):,} of those have a conflicting reference{among}: {first}, and {second}. Mend the wrong ones. "
        "If both are right, list both in one row",
        False,
    )


def _conflict(some: Sequence[str], others: Sequence[str]) -> bool:
    return bool(some and others) and not any(agree(one, other) for one in some for other in others)


def _overlap(title: str, val: Prompts, train: list[Prompts]) -> Finding:
    table, prints = val.samples.table, val.fingerprints
    rows = prints.distinct(val.rows)
    shared = rows[prints.among(rows, np.concatenate([each.fingerprints.of(each.rows) for each in train]))]
    if not len(shared):
        return Finding(f"No prompt of {title} is also in train", True)
    return Finding(
        f"{len(shared):,} of the {len(rows):,} prompts of {title} are also in train, such as "
        f"{table.where(int(shared.min()))}. Remove them, or use val_split",
        False,
    )
