"""Writes a constraint as a grammar of the model's whole output, in llguidance's dialect of Lark.

Reasoning is part of the grammar, so nothing has to notice where it ends.
"""

from collections.abc import Sequence

from jaxspec.text.calls.rules import Rules, either, literal
from jaxspec.text.calls.syntax import CallSyntax
from jaxspec.text.grammars.constraint import Constraint
from jaxspec.text.grammars.patterns import as_lark
from jaxspec.text.templates.formats import ChatFormat
from jaxspec.text.tokens.tokenizer import Tokenizer

_BREAK = r"/\n{1,2}/"
# Text that does not start as a bare call does, by the characters with which one may start.
_PROSE = {"{": r"/\s{0,8}[^\s{](?s:.*)/", "[{": r"/\s{0,8}([^\s{\[]|\[\s{0,8}[^\s{])(?s:.*)/"}


def is_needed(format: ChatFormat, constraint: Constraint) -> bool:
    """A model that was trained on its own way of calling is left free, unless the request says otherwise."""
    demands = constraint.must_call or constraint.one_call or any(each.get("strict") for each in constraint.functions)
    is_limited = len(constraint.functions) < len(constraint.tools or ())
    return constraint.holds_answer or is_limited or bool(constraint.functions and (demands or format.describes_tools))


class Grammar:
    """The constraint's schemas must be in the form that `enforceable` gives them."""

    def __init__(self, tokenizer: Tokenizer, format: ChatFormat, constraint: Constraint, prompt: Sequence[int]) -> None:
        self._format, self._constraint = format, constraint
        self._rules = rules = Rules(tokenizer.control_id)
        if format.name == "harmony":
            start = self._harmony()
        else:
            space = '" "?' if tokenizer.starts_with_space(prompt) else ""
            start = f"{space} {self._reasoning(tokenizer.ending_of(prompt).rstrip())} {self._reply()}"
        self.text = "\n".join([f"start: {start}", *rules.lines])
        self.repeats_definitions = rules.repeats_definitions

    def _reasoning(self, prompt_ending: str) -> str:
        format, rules = self._format, self._rules
        if not format.reasoning_tags or format.continued_answer:
            return ""
        opening, closer = format.reasoning_ends
        lead = f"{_BREAK}?" if format.opens_with_break else ""
        is_open = format.continues_reasoning or prompt_ending.endswith(opening)
        if not is_open and prompt_ending.endswith(closer):
            return lead
        thought = f"{rules.text_through(closer)} {_BREAK}?"
        return (
            thought
            if is_open
            else f"({lead} {rules.marker(format.reasoning_tags[0])} {literal(format.channel)} {thought})?"
        )

    def _reply(self) -> str:
        constraint, syntax, rules = self._constraint, self._format.calls, self._rules
        structured = [self._answer()] if constraint.holds_answer and not constraint.must_call else []
        if not constraint.functions or not syntax:
            return structured[0] if structured else self._text_without_calls(syntax)
        call = rules.add(either([syntax.call_rule(rules, function) for function in constraint.functions]))
        calls = rules.add(syntax.calls_rule(rules, call, constraint.one_call))
        is_marked = syntax.closer or not syntax.bare_starts
        opened = f"{rules.marker(syntax.opener)} {calls}" if is_marked else calls
        if constraint.must_call or structured:
            return either([opened, *structured])
        if syntax.bare_starts:
            prose = _PROSE[syntax.bare_starts] + ("?" if self._format.continued_answer else "")
            return either([calls, prose, f"({_PROSE[syntax.bare_starts]})? {opened}"] if is_marked else [calls, prose])
        return either([*self._text_then_calls(syntax, call, calls), "TEXT"])

    def _text_without_calls(self, syntax: CallSyntax | None) -> str:
        text = _PROSE[syntax.bare_starts] if syntax and syntax.bare_starts else "/(?s:.*)/"
        openers = (syntax.opener, *syntax.other_openers, *syntax.bare_markers[:1]) if syntax else ()
        others = "".join(f" & ~(TEXT {literal(opener)} TEXT)" for opener in openers if opener)
        self._rules.define("PROSE", text + others)
        return "PROSE?" if self._format.continued_answer else "PROSE"

    def _text_then_calls(self, syntax: CallSyntax, call: str, calls: str) -> list[str]:
        """Whatever the parser would take for the start of a call must lead to a valid one."""
        ways = [f"{self._rules.text_through(opener)} {calls}" for opener in (syntax.opener, *syntax.other_openers)]
        if syntax.bare_markers:
            closer = literal(f"\n{syntax.closer}")
            ways.append(f"{self._rules.text_through(syntax.bare_markers[0])} {call} {closer}?")
        return ways

    def _answer(self) -> str:
        if self._constraint.pattern:
            return self._rules.add(f"%lark {{\n{as_lark(*self._constraint.pattern)}\n}}")
        return "TEXT" if self._constraint.schema is None else self._rules.json(self._constraint.schema)

    def _harmony(self) -> str:
        channel, message, end, start, constrain = (
            self._rules.marker(f"<|{name}|>") for name in ("channel", "message", "end", "start", "constrain")
        )
        endings = [
            f'{channel} "commentary to=functions.{function["name"]} " {constrain} "json" {message} '
            + self._rules.json(function["parameters"])
            for function in self._constraint.functions
        ]
        if self._format.continued_answer:
            return f'{end} {start} "assistant" {either(endings)}' if self._constraint.must_call else self._answer()
        if not self._constraint.must_call:
            endings.append(f'{channel} "final" {message} {self._answer()}')
        return f'({channel} "analysis" {message} TEXT {end} {start} "assistant")? {either(endings)}'
