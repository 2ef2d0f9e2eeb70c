"""Reads tools' JSON schemas as data sets store them, and gives a call's arguments the types that they ask for."""

import ast
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from lit_rl.chat.calls import ToolCall, Untyped, is_json
from lit_rl.chat.messages import from_json

JSON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}
NESTED = ("function", "parameters", "properties")  # Files often hold these as JSON text, since their keys vary.
ALIASES = {"input_schema": "parameters", "inputSchema": "parameters"}  # These are Anthropic's and MCP's.


def typed(call: ToolCall, tools: list[dict]) -> ToolCall:
    """Return the call with each `Untyped` value cast by its tool's schema. A value that fits no other type is text."""
    functions = (_part(tool, "function") or tool for tool in tools)
    function = next((each for each in functions if each.get("name") == call.name), {})
    properties = _part(_part(function, "parameters"), "properties")

    def cast(name: str, text: str) -> Any:
        others = (each for each in _readings(text) if not isinstance(each, str)) if name in properties else ()
        return next((each for each in others if _fits(each, _part(properties, name))), text)

    arguments = call.arguments.items()
    return ToolCall(call.name, {key: cast(key, str(x)) if isinstance(x, Untyped) else x for key, x in arguments})


def fit_arguments(arguments: dict[str, Any], schema: dict) -> dict[str, Any]:
    """Return the arguments as a Python tool takes them, or raise a `TypeError` that tells the model what to mend."""
    parameters = schema["function"]["parameters"]
    properties = parameters["properties"]
    if unknown := [name for name in arguments if name not in properties]:
        raise TypeError(f"there is no argument {unknown[0]!r}; the arguments are {list(properties)}")
    if missing := [name for name in parameters.get("required", ()) if name not in arguments]:
        raise TypeError(f"the argument {missing[0]!r} is missing")
    return {name: _fit(name, value, properties[name]) for name, value in arguments.items()}


def _fit(name: str, value: Any, schema: dict) -> Any:
    for loosely in (False, True):
        for reading in _readings(value):
            if _fits(reading, schema, loosely):
                return reading
    wanted = {key: part for key, part in schema.items() if key != "description"}
    raise TypeError(f"the argument {name!r} must match {json.dumps(wanted)}, but is {value!r:.80}")


def _readings(value: Any) -> Iterator[Any]:
    """Yield the value, and then what else it may stand for."""
    yield value
    if isinstance(value, str):
        # Templates write values with tojson, or as Python prints them.
        is_python = value.lstrip().startswith(("[", "{", "True", "False", "None"))
        for load in (json.loads, ast.literal_eval) if is_python else (json.loads,):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if is_json(loaded := load(value.strip())):
                    yield (value := loaded)
                    break
    if isinstance(value, float) and value.is_integer():
        yield int(value)


def _fits(value: Any, schema: Any, loosely: bool = False) -> bool:
    """Tell whether the value fits. With `loosely`, anything fits an object, an unknown type or an untyped schema."""
    if not isinstance(schema, Mapping):
        if loosely and (schema == "object" or schema not in JSON_TYPES):
            return True
        return type(value) in JSON_TYPES.get(str(schema), ())
    if value is None and schema.get("nullable"):
        return True
    if isinstance(schema.get("enum"), list):
        return value in schema["enum"]
    if isinstance(value, list) and not all(_fits(item, _part(schema, "items"), True) for item in value):
        return False
    if not (options := schema.get("anyOf") or schema.get("oneOf") or schema.get("type")):
        return loosely or "$ref" in schema
    return any(_fits(value, option, loosely) for option in (options if isinstance(options, list) else [options]))


def _part(schema: Mapping, key: str) -> Mapping:
    part = schema.get(key)
    return part if isinstance(part, Mapping) else {}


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
