"""Short messages for the user's mistakes."""

import re
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

from lit_rl.errors import LitRLError

NOT_USER_CODE = [Path(__file__).parents[1], *(Path(sysconfig.get_path(name)) for name in ("stdlib", "scripts"))]


def describe(error: BaseException) -> str:
    """Return the error's message, after the part of its cause's traceback that lies in the user's own code, if any."""
    for cause in causes(error.__cause__):
        if cause.__traceback__ is None:  # raised in a worker process, which sent its traceback as the message
            return f"{str(cause).strip()}\n\nerror: {error}"
        frames = traceback.extract_tb(cause.__traceback__)
        own = [frame for frame in frames if _is_user_code(frame.filename)]
        if own and not isinstance(cause, LitRLError):
            lines = [*traceback.format_list(own), *traceback.format_exception_only(cause)]
            return f"Traceback of your code:\n{''.join(lines)}\nerror: {error}"
    return f"error: {error}"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_user_code(filename: str) -> bool:
    library = not Path(filename).is_file() or re.search(r"(site|dist)-packages", filename)
    return not library and not any(Path(filename).is_relative_to(folder) for folder in NOT_USER_CODE)
