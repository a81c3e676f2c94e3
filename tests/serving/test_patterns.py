"""GBNF, regular expressions, choices and the rarer samplers, through the server, which drafts, and in Python."""

import re

import pytest

from jaxspec import InputError

CHAT = [{"role": "user", "content": "one two one two one two"}]
NESTED = 'root ::= item\nitem ::= [0-9] | "(" item "+" item ")"'


def answer(server, **fields):
    status, reply = server.post("/v1/chat/completions", {"messages": CHAT, "seed": 3, "max_tokens": 60} | fields)
    assert status == 200, reply
    return reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"grammar": '# Plurals.\nroot ::= word "s" ("," word)?\nword ::= [a-z]{1,4}'}, r"[a-z]{1,4}s(,[a-z]{1,4})?"),
        ({"grammar": NESTED, "temperature": 0}, r"[\d(][\d()+]*"),
        ({"regex": r"^\d{3}/[a-f]{2}$"}, r"\d{3}/[a-f]{2}"),
        ({"choice": ["yes", "yes, sir", 'a "no"\n']}, r'yes|yes, sir|a "no"\n'),
        ({"dry_multiplier": 2, "dry_allowed_length": 1, "temperature": 0}, r"(?s).+"),
        ({"xtc_probability": 0.5, "xtc_threshold": 0.001, "typical_p": 0.9, "samplers": "xyt"}, r"(?s).+"),
    ],
)
def test_drafts_change_nothing(server, plain, options, pattern):
    text = answer(server, **options)
    assert re.fullmatch(pattern, text) and text == plain.generate(CHAT, seed=3, max_tokens=60, **options).text
    assert text != answer(server, temperature=options.get("temperature"))


def test_vllms_names(server):
    assert answer(server, guided_choice=["x"]) == answer(server, structured_outputs={"regex": "x"}) == "x"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"grammar": "root ::= missing"}, "grammar cannot be used: .*missing"),
        ({"grammar": "root ::= " + "(" * 9000}, "grammar cannot be used"),
        ({"regex": "(a"}, "regex cannot be used"),
        ({"regex": "a" * 300_000}, "limit of 256 KiB"),
        ({"choice": []}, "choice cannot be used"),
        ({"regex": "a", "json_schema": {}}, "Both regex and json_schema"),
        ({"dry_multiplier": 1, "dry_sequence_breakers": ["USER: hello"]}, "No one token"),
    ],
)
def test_refusals(plain, options, cause):
    with pytest.raises(InputError, match=cause):
        plain.generate("Hi", **options)


def test_rounds_spell_the_answer(server, plain):
    events = server.events("/chat/completions", {"messages": CHAT, "regex": "(<b>é){9}", "return_drafts": True})
    assert "".join(each["round"]["accepted"] + each["round"]["own"] for each in events) == "<b>é" * 9
    shown = plain.with_draft("ngram", 4).generate(CHAT, regex="(<b>é){9}")._repr_html_()
    assert "<b>" not in shown and "background" in shown and "&lt;b&gt;é" * 9 in re.sub("<.*?>", "", shown)
