"""Prepares a JSON schema for a grammar. What the result allows, the original allows too."""

import json
from typing import Any

Schema = dict[str, Any]

_PYTHON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "list": "array", "int": "integer"}
_PYTHON_TYPES |= {"str": "string", "bool": "boolean"}
_BY_NAME = ("properties", "$defs", "definitions", "patternProperties")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_MAY_ADD_KEYS = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "$ref"}
# Fixed white space keeps a model from padding for ever, and makes more of the tokens forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


def _adapted(schema: Any, closes: bool) -> Any:
    if isinstance(schema, list):
        return [_adapted(each, closes) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    if isinstance(kind := result.get("type"), str):  # Definitions made from Python functions use its names.
        result["type"] = _PYTHON_TYPES.get(kind, kind)
        if kind == "any":
            del result["type"]
    closes &= not ("properties" in schema and schema.keys() & {"anyOf", "oneOf", "$ref"})
    for key in schema.keys() & _BY_NAME:
        if isinstance(schema[key], dict):
            result[key] = {name: _adapted(each, closes) for name, each in schema[key].items()}
    result |= {key: _adapted(schema[key], closes) for key in schema.keys() & _NESTED}
    # An object that lists its properties gets no others: a model would invent them.
    listed, required = schema.get("properties"), schema.get("required", [])
    is_complete = isinstance(listed, dict) and isinstance(required, list) and all(key in [*listed] for key in required)
    if closes and is_complete and not schema.keys() & _MAY_ADD_KEYS:
        result["additionalProperties"] = False
    return result


def for_grammar(schema: Schema) -> Schema:
    return _adapted(schema, closes='"allOf"' not in json.dumps(schema)) | {"x-guidance": _LAYOUT}


def arguments_schema(function: dict[str, Any]) -> Schema:
    return for_grammar({**(function.get("parameters") or {"properties": {}}), "type": "object"})
