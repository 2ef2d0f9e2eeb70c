"""Telling API keys and the like from other settings, so that they stay out of what is logged and shared."""

import re

HIDDEN = "<hidden>"
_WORDS = "key|apikey|token|secret|password|passwd|credentials?|auth|authorization|headers?|cookies?"
_NAME = re.compile(rf"(^|[\W_])({_WORDS})($|[\W_])", re.IGNORECASE)
# The usual prefixes, a password in a URL, and a key in its query.
_VALUE = re.compile(rf"\b(sk-|hf_|Bearer )[\w-]{{16}}|://[^/\s]*:[^/\s]*@|://\S*[?&][\w-]*({_WORDS})=", re.IGNORECASE)


def is_credential(name: str, value: object) -> bool:
    """By its name, which may be a dotted path, or by its looks. Only text can be one."""
    return isinstance(value, str) and bool(value) and bool(_NAME.search(name) or _VALUE.search(value))
