"""Writes a constraint as a grammar of the model's whole output, in llguidance's dialect of Lark.

Reasoning is part of the grammar, so nothing has to notice where it ends.
"""

import json
from typing import Any

from jaxspec.text.constraint import Constraint
from jaxspec.text.formats import ChatFormat
from jaxspec.text.schemas import Schema, arguments_schema, for_grammar
from jaxspec.text.tokenizer import Tokenizer

_TERMINALS = ["TEXT: /(?s:.*)/", r"BREAK: /\n{1,2}/", r"PROSE: /\s{0,8}[^\s{](?s:.*)/"]
# How the two XML-like formats write a function and a parameter.
_ELEMENTS = {
    "qwen-xml": ("<function={}>\n", "<parameter={}>\n", "\n</parameter>\n", "</function>"),
    "minimax": ('<invoke name="{}">\n', '<parameter name="{}">', "</parameter>\n", "</invoke>"),
}


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _either(choices: list[str]) -> str:
    return f"({' | '.join(choices)})"


def is_needed(format: ChatFormat, constraint: Constraint) -> bool:
    """A model that was trained on its own way of calling is left free, unless the request says otherwise."""
    demands = constraint.must_call or constraint.one_call or any(each.get("strict") for each in constraint.functions)
    return constraint.schema is not None or bool(constraint.functions and (demands or format.describes_tools))


class Grammar:
    def __init__(self, tokenizer: Tokenizer, format: ChatFormat, constraint: Constraint, prompt_ending: str) -> None:
        self._tokenizer, self._format, self._constraint = tokenizer, format, constraint
        self._rules: list[str] = []
        start = self._harmony() if format.name == "harmony" else f"{self._reasoning(prompt_ending)} {self._reply()}"
        self.text = "\n".join([f"start: {start}", *self._rules, *_TERMINALS])

    def _rule(self, body: str, attribute: str = "") -> str:
        self._rules.append(f"rule{len(self._rules)}{attribute}: {body}")
        return f"rule{len(self._rules) - 1}"

    def _json(self, schema: Schema) -> str:
        return self._rule(f"%json {json.dumps(schema)}")

    def _marker(self, name: str) -> str:
        id = self._tokenizer.control_id(name)
        return _text(name) if id is None else f"<[{id}]>"

    def _text_through(self, name: str) -> str:
        """Any text, up to and with the first such marker."""
        if self._tokenizer.control_id(name) is not None:
            return f"TEXT {self._marker(name)}"
        return self._rule(f"TEXT {_text(name)}", "[lazy]")

    def _reasoning(self, prompt_ending: str) -> str:
        if not self._format.reasoning_tags:
            return ""
        opener, closer = self._format.reasoning_tags
        if prompt_ending.rstrip().endswith(closer):
            return ""
        thought = f"{self._text_through(closer)} BREAK?"
        return thought if prompt_ending.rstrip().endswith(opener) else f"({self._marker(opener)} {thought})?"

    def _reply(self) -> str:
        constraint, syntax = self._constraint, self._format.calls
        structured = [] if constraint.schema is None or constraint.must_call else [self._answer()]
        if not constraint.functions or not syntax:
            return structured[0]
        calls = self._rule(self._calls())
        opened = calls if syntax.opener_is_optional else f"{self._marker(syntax.opener)} {calls}"
        if constraint.must_call or structured:
            return _either([opened, *structured])
        if syntax.opener_is_optional:
            return _either([calls, "PROSE"])
        return _either([f"{self._text_through(syntax.opener)} {calls}", "TEXT"])

    def _answer(self) -> str:
        return "TEXT" if self._constraint.schema is None else self._json(for_grammar(self._constraint.schema))

    def _calls(self) -> str:
        """All that follows the first opener."""
        syntax, name, functions = self._format.calls, self._format.name, self._constraint.functions
        assert syntax
        is_named = name == "mistral" and self._tokenizer.control_id("[ARGS]") is not None
        write = self._elements if name in _ELEMENTS else self._named if is_named else self._object
        call = self._rule(_either([write(function) for function in functions]))
        line = _text("\n")

        def some(one: str, between: str) -> str:
            return one if self._constraint.one_call or name == "llama3" else f"{one} ({between} {one})*"

        if name == "minimax":
            return f"{line} {some(call, line)} {line} {self._marker(syntax.closer or '')}"
        if syntax.closer:
            return some(f"{line} {call} {line} {self._marker(syntax.closer)}", f"{line} {self._marker(syntax.opener)}")
        if is_named:
            return some(call, self._marker(syntax.opener))
        return f'" "? "[" {some(call, _text(", "))} "]"' if name == "mistral" else some(call, line)

    def _object(self, function: dict[str, Any]) -> str:
        key = "parameters" if self._format.name == "llama3" else "arguments"
        start = f'{{"name": "{function["name"]}", "{key}": '
        return f'{_text(start)} {self._json(arguments_schema(function))} "}}"'

    def _named(self, function: dict[str, Any]) -> str:
        return f"{_text(function['name'])} {self._marker('[ARGS]')} {self._json(arguments_schema(function))}"

    def _elements(self, function: dict[str, Any]) -> str:
        """Parameters come in the schema's order. A string is written bare, and any other value as JSON."""
        opener, parameter, parameter_end, closer = _ELEMENTS[self._format.name]
        schema = arguments_schema(function)
        shared = {key: schema[key] for key in ("$defs", "definitions", "x-guidance") if key in schema}
        parts = [_text(opener.format(function["name"]))]
        for key, value in (schema.get("properties") or {}).items():
            value = value if isinstance(value, dict) else {}
            if value.get("enum") and all(isinstance(choice, str) for choice in value["enum"]):
                rest = _either([_text(choice + parameter_end) for choice in value["enum"]])
            elif value.get("type") == "string":
                rest = self._text_through(parameter_end)
            else:
                rest = f"{self._json(value | shared)} {_text(parameter_end)}"
            parts.append(f"({_text(parameter.format(key))} {rest})" + "?" * (key not in schema.get("required", ())))
        return " ".join([*parts, _text(closer)])

    def _harmony(self) -> str:
        channel, message, end, start, constrain = (
            self._marker(f"<|{name}|>") for name in ("channel", "message", "end", "start", "constrain")
        )
        endings = [
            f'{channel} "commentary to=functions.{function["name"]} " {constrain} "json" {message} '
            + self._json(arguments_schema(function))
            for function in self._constraint.functions
        ]
        if not self._constraint.must_call:
            endings.append(f'{channel} "final" {message} {self._answer()}')
        return f'({channel} "analysis" {message} TEXT {end} {start} "assistant")? {_either(endings)}'
