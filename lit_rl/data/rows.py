"""Makes batches from a loader of the user's own."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, default_collate

from lit_rl.chat import ChatFormat
from lit_rl.data.needs import DataNeeds
from lit_rl.data.prompts import Prompts
from lit_rl.data.reading import read_rows
from lit_rl.data.samples import PromptOptions, Samples
from lit_rl.errors import LitRLError, require
from lit_rl.observation import Observation


class RowBatch:
    """A batch's rows as they are. It is no list, so Lightning doesn't look for tensors in them."""

    def __init__(self, rows: Sequence[Any]) -> None:
        self.rows = list(rows)

    def __len__(self) -> int:
        return len(self.rows)


def keeping_rows(loader: Any) -> Any:
    """Return the loader without torch's own collation, which would transpose messages and refuse uneven rows."""
    require(
        not isinstance(loader, str | Mapping),
        "The Trainer takes a list of rows for a list of loaders. Give RLDataModule(train=rows) or DataLoader(rows).",
    )
    require(
        not (isinstance(sampler := getattr(loader, "sampler", None), DistributedSampler) and sampler.num_replicas > 1),
        "The ranks share each batch between them, so a DistributedSampler would leave rows out. Remove it.",
    )
    if isinstance(loader, DataLoader) and loader.collate_fn is default_collate:
        loader = copy(loader)
        loader.collate_fn = RowBatch
    return loader


def rows_of(batch: Any) -> list[Any]:
    if isinstance(batch, RowBatch):
        return batch.rows
    if isinstance(batch, list | tuple) and not any(isinstance(item, RowBatch) for item in batch):
        return list(batch)
    if isinstance(batch, Mapping):
        columns = [column.tolist() if isinstance(column, Tensor) else column for column in batch.values()]
        if all(isinstance(column, list | tuple) and len(column) == len(columns[0]) for column in columns):
            return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]
    raise LitRLError(
        f"A batch must be a list of rows or a dict of equal columns, from one loader, and this is {batch!r:.80}. Give "
        "one DataLoader with a batch_size, or an RLDataModule."
    )


def observation_of(rows: Sequence[Any], needs: DataNeeds, **template: Any) -> Observation:
    """Return the batch that `RLDataModule` would make of these rows with its default settings."""
    samples = Samples(read_rows(rows, "batch's"), PromptOptions(), needs.has_environment)
    require(not samples.recorded, "Recorded episodes are grouped over all their rows. Give them to an RLDataModule.")
    chat = ChatFormat(needs.tokenizer, template, needs.max_prompt_tokens, "error", needs.limit_cause, needs.processor)
    return Prompts(samples, chat, False, needs.decoder_start_token_id).observation(range(len(rows)))
