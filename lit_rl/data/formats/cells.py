"""Parses lists and dictionaries that were saved as text, as pandas saves them in a CSV's cells."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

CONSTANTS = {"None": "null", "nan": "null", "True": "true", "False": "false"}
# Where Python's and numpy's spelling differs from JSON's. numpy puts no commas between an array's objects.
PYTHON = re.compile(
    r"""(?P<text>'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)"""
    r"|(?P<gap>\}(?=\s++\{))"
    r"|\b(?:None|nan|True|False)\b"
    r"|\b(?:array|np\.\w++)\(|(?:,\s*+dtype=[^()]{1,20})?\)"
)


def parse_cell(text: str) -> Any:
    """Return the list or dictionary that the text spells in JSON or Python, or else `None`."""
    text = text.strip()
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, RecursionError):
        return json.loads(PYTHON.sub(_as_json, text))  # Python's own parser takes gigabytes for a long list.
    return None


def _as_json(match: re.Match[str]) -> str:
    if match["text"]:
        return json.dumps(ast.literal_eval(match[0]))
    return "}," if match["gap"] else CONSTANTS.get(match[0], "")
