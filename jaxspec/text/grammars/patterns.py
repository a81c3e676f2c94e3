"""A GBNF grammar, a regular expression or a list of choices, as a grammar in llguidance's dialect of Lark."""

import re
from typing import Any

from jaxspec.errors import INVALID_VALUE, InputError, named
from jaxspec.text.calls.rules import either, literal
from jaxspec.text.grammars.enforceable import cause_of, require_quick


def as_lark(kind: str, value: Any) -> str:
    import llguidance
    from llguidance.gbnf_to_lark import gbnf_to_lark

    def refusal(cause: str) -> InputError:
        return InputError(f"{named(kind)} cannot be used: {cause}. Correct it.", kind, INVALID_VALUE)

    try:
        if kind == "grammar":
            text = gbnf_to_lark(value).removeprefix("%llguidance {}")
        elif kind == "regex":
            text = f"start: /{llguidance.regex_to_lark(value)}/"
        elif value and all(value):
            text = f"start: {either(list(map(literal, value)))}"
        else:
            raise ValueError("it is empty, or one of its texts is")
        text.encode()
    except Exception as error:  # The converter raises the base class.
        raise refusal(" ".join(str(error).split())[:300]) from None
    # The lexer never backs up, so it would let [a-z]+ take the s of a following "s". One lexeme has no such seams.
    whole = "start: WHOLE_ANSWER_\n" + re.sub(r"(?m)^start:", "WHOLE_ANSWER_:", text)
    for grammar in (whole, text):  # A recursive grammar is no lexeme.
        require_quick(grammar, kind)
        if not (error_text := llguidance.LLMatcher.validate_grammar(grammar)):
            return grammar
    raise refusal(cause_of(error_text))
