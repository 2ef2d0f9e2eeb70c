"""Decodes a data set's pictures, since a run reads only their headers until it draws them."""

from collections.abc import Iterator
from time import monotonic

from lit_rl.cli.doctor.checks import Finding
from lit_rl.data.formats.conversations import is_conversation
from lit_rl.data.prompts import Prompts
from lit_rl.errors import LitRLError
from lit_rl.types import pictures_in

SECONDS = 60  # for each source
MOST_NAMED = 10


def picture_findings(prompts: Prompts) -> Iterator[Finding]:
    samples, processor, deadline = prompts.samples, prompts.chat.processor, monotonic() + SECONDS
    if not (processor and prompts.has_pictures):
        return
    tokens: dict[int, int] = {}  # by digest
    faults = []
    for index in range(len(samples.table)):
        if monotonic() > deadline:
            yield Finding(f"In {SECONDS} s, the pictures of the first {index:,} rows were decoded")
            break
        try:
            row = samples.row(index)
            chats = samples.prompt(index, row), *filter(is_conversation, row.values())  # A transcript may have more.
            pictures = {picture for chat in chats for picture in pictures_in(chat) if picture.digest not in tokens}
            tokens |= {picture.digest: len(processor.ids(picture)) for picture in pictures}
        except LitRLError as error:
            faults.append(f"{samples.table.where(index)}: {error}")
    if tokens:
        lengths = f"{min(tokens.values()):,} to {max(tokens.values()):,}"
        yield Finding(f"{len(tokens):,} distinct pictures can be read, and take {lengths} tokens each", True)
    if faults:
        yield Finding("\n".join([f"{len(faults):,} rows would stop the run:", *faults[:MOST_NAMED]]), False)
