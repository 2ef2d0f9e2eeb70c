"""Reads tools' JSON schemas from the forms in which data sets store them."""

from typing import Any

from lit_rl.chat.messages import from_json

NESTED = ("function", "parameters", "properties")  # Files often hold these as JSON text, since their keys vary.
ALIASES = {"input_schema": "parameters", "inputSchema": "parameters"}  # These are Anthropic's and MCP's.


def read_schemas(cell: Any) -> list[dict[str, Any]] | None:
    """Return the schemas in a `tools` cell, or `None` if it holds something else, such as names."""
    tools = from_json(cell)
    if isinstance(tools, dict) and tools.keys() & {"function", "parameters"}:
        tools = [tools]
    tools = list(map(from_json, tools)) if isinstance(tools, list | tuple) else []
    if not tools or not all(isinstance(tool, dict) for tool in tools):
        return None
    return [without_nulls(_unpacked(tool)) for tool in tools]


def without_nulls(value: Any) -> Any:
    """Drop the nulls that Parquet and `datasets` write for each key that only other rows have."""
    value = value.tolist() if hasattr(value, "tolist") else value  # pandas reads Parquet's lists as arrays.
    if isinstance(value, list):
        return list(map(without_nulls, value))
    if not isinstance(value, dict):
        return value
    meant = ("default",) if _takes_null(value) else ()
    return {key: without_nulls(item) for key, item in value.items() if item is not None or key in meant}


def _takes_null(schema: dict) -> bool:
    return schema.get("nullable") is True or "'null'" in str([schema.get("type"), schema.get("anyOf")])


def _unpacked(schema: dict) -> dict:
    schema = {ALIASES.get(key, key): value for key, value in schema.items() if value is not None}
    for key in NESTED:
        part = from_json(schema.get(key))
        if isinstance(part, list) and all(isinstance(pair, tuple) for pair in part):  # It is Arrow's map.
            part = dict(part)
        if isinstance(part, dict):
            schema = {**schema, key: part if key == "properties" else _unpacked(part)}
    return schema
