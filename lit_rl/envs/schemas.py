"""A Python function as a tool's JSON schema."""

import inspect
from collections.abc import Callable
from functools import wraps

from lit_rl.errors import LitRLError, require


def describe(name: str, function: Callable) -> dict:
    """Return the schema that chat templates take, from the function's type hints and whatever docstring it has."""
    from transformers.utils.chat_template_utils import (
        TypeHintParsingException,
        get_json_schema,
        parse_google_format_docstring,
    )

    parameters = inspect.signature(function).parameters.values()
    require(
        all(each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in parameters),
        f"The tool {name} has *args, **kwargs or a positional-only argument. Give it named arguments only.",
    )
    summary, described, _ = parse_google_format_docstring(inspect.getdoc(function) or "")

    # get_json_schema refuses a function with an undescribed argument, so it reads a stand-in with a full docstring.
    @wraps(function)
    def stand_in() -> None: ...

    lines = [f"    {each.name}: {(described or {}).get(each.name) or each.name}" for each in parameters]
    stand_in.__doc__ = "\n".join([summary or name, "", "Args:", *lines])
    stand_in.__annotations__ = {key: hint for key, hint in stand_in.__annotations__.items() if key != "return"}
    stand_in.__name__ = name
    try:
        return get_json_schema(stand_in)
    except (TypeHintParsingException, NameError) as error:
        raise LitRLError(f"The tool {name} needs a JSON-like type hint on every argument: {error}") from error
