"""The file that `lit-rl validate --output` writes: how each prompt's episodes went."""

import json
from pathlib import Path
from typing import NamedTuple


class PromptOutcome(NamedTuple):
    """A prompt's `Sample.fingerprint`, and the total rewards of its scored episodes."""

    fingerprint: int
    rewards: list[float]


def read_outcomes(path: str | Path) -> list[PromptOutcome]:
    records = map(json.loads, Path(path).read_text().splitlines())
    return [PromptOutcome(int(record["fingerprint"], 16), record["rewards"]) for record in records]
