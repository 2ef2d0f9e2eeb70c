"""The rows of one source that a stage uses, and batches of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lit_rl.data.mixture import Name, join
from lit_rl.data.order import Draw
from lit_rl.data.pairs import Pairs
from lit_rl.data.prompts import Prompts
from lit_rl.data.recorded import RecordedBatch, Transcripts
from lit_rl.observation import Observation


@dataclass(frozen=True)
class Split:
    """Some rows of a source. It has `recordings` if they are episodes already, and so are not played."""

    prompts: Prompts
    rows: NDArray[np.int64]
    recordings: Transcripts | Pairs | None = None

    def batch(self, row: int) -> Observation | RecordedBatch:
        return self.recordings.batch([row]) if self.recordings else self.prompts.observation([row])


def batch_of(splits: Mapping[Name, Split], draws: Sequence[Draw]) -> Observation | RecordedBatch:
    parts = [(draw.source, splits[draw.source].batch(draw.row)) for draw in draws]
    return join(parts, [draw.hint for draw in draws])
