"""What a request demands of its answer's form: tool calls, a JSON schema, a pattern, or nothing."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from jaxspec.errors import INVALID_VALUE, InputError, named
from jaxspec.files import is_nested_deeper
from jaxspec.text.messages import checked_tools
from jaxspec.text.schemas import is_deeper_through_references

MAX_SCHEMA_BYTES = 256 * 1024
MAX_SCHEMA_DEPTH = 32
MAX_REFERENCED_DEPTH = 256

_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)


def _require_small(field: str, title: str, schema: Any) -> None:
    if is_nested_deeper(schema, MAX_SCHEMA_DEPTH):
        raise _invalid(field, f"{title} is nested deeper than the limit of {MAX_SCHEMA_DEPTH} levels. Flatten it.")
    try:
        size = len(json.dumps(schema, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise _invalid(field, f"{title} is not JSON: {error}. Correct or remove that value.") from None
    if size > MAX_SCHEMA_BYTES:
        raise _invalid(field, f"{title} is larger than the limit of {MAX_SCHEMA_BYTES >> 10} KiB. Use a part of it.")


def _require_short_references(field: str, title: str, schema: dict[str, Any]) -> None:
    if is_deeper_through_references(schema, MAX_REFERENCED_DEPTH):
        raise _invalid(
            field,
            f"{title} is nested deeper than the limit of {MAX_REFERENCED_DEPTH} levels once each $ref is followed. "
            "Shorten the chain of references.",
        )


def _invalid(field: str, message: str) -> InputError:
    return InputError(message, field, INVALID_VALUE)


def _function(tool: dict[str, Any], number: int) -> dict[str, Any]:
    function = tool.get("function", tool)
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise _invalid("tools", f"Tool {number} needs a function name of 1 to 128 letters, digits, '_', '.' or '-'.")
    if not isinstance(parameters := function.get("parameters") or {}, dict):
        raise _invalid("tools", f"The parameters of the tool {name} are not an object. Give a JSON schema.")
    _require_short_references("tools", f"The schema of the tool {name}", parameters)
    return function


def _chosen(functions: list[dict[str, Any]], choices: list[Any]) -> list[dict[str, Any]]:
    offered, names = {function["name"] for function in functions}, set()
    for choice in choices:
        match choice:
            case {"function": {"name": str(name)}} | {"name": str(name)} if name in offered:
                names.add(name)
            case _:
                raise _invalid("tool_choice", "tool_choice names a function that is not among the tools. Add it there.")
    return [function for function in functions if function["name"] in names]


@dataclasses.dataclass(frozen=True)
class Constraint:
    tools: list[dict[str, Any]] | None  # As the prompt shows them.
    functions: list[dict[str, Any]]  # Those that may be called.
    must_call: bool
    one_call: bool
    schema: dict[str, Any] | None
    pattern: tuple[str, Any] | None = None  # `grammar`, `regex` or `choice`, and its value.

    @property
    def holds_answer(self) -> bool:
        return self.schema is not None or self.pattern is not None

    def with_pattern(self, **patterns: Any) -> "Constraint":
        stated = [(name, value) for name, value in patterns.items() if value is not None]
        if not stated:
            return self
        (name, value), *others = stated
        if others or self.schema is not None:
            other = named(others[0][0] if others else "json_schema")
            raise _invalid(name, f"Both {named(name)} and {other} give the answer's form. Leave one out.")
        _require_small(name, named(name), [value])
        return dataclasses.replace(self, pattern=(name, value))

    @property
    def callable_tools(self) -> list[dict[str, Any]] | None:
        return self.tools if self.functions else None

    @classmethod
    def of(cls, tools: Any, choice: Any, parallel: bool, schema: Any) -> "Constraint":
        tools = checked_tools(tools)
        _require_small("tools", "The list of tools", tools or [])
        functions = [_function(tool, number) for number, tool in enumerate(tools or (), 1)]
        match choice:
            case "none":
                tools, functions, must_call = None, [], False
            case "auto" | "required":
                must_call = choice == "required"
            case {"function": {"name": _}}:
                functions, must_call, parallel = _chosen(functions, [choice]), True, False
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
                functions, must_call = _chosen(functions, allowed), mode == "required"
            case _:
                raise _invalid(
                    "tool_choice",
                    'tool_choice must be auto, none, required, {"function": {"name": ...}} or '
                    '{"allowed_tools": {"mode": "auto" or "required", "tools": [...]}}.',
                )
        if must_call and not functions:
            raise _invalid(
                "tool_choice", "tool_choice demands a call of a function that is not among the tools. Add it to them."
            )
        if schema is not None:
            if not isinstance(schema, Mapping):
                raise _invalid("json_schema", 'The JSON schema is not an object. Give one such as {"type": "object"}.')
            _require_small("json_schema", "The JSON schema", schema := dict(schema))
            _require_short_references("json_schema", "The JSON schema", schema)
        return cls(tools or None, functions, must_call, not parallel, schema)
