"""Each format's grammar, walked at random: what it allows, the format's parser reads back as valid."""

import dataclasses
import json
import random

import jsonschema
import numpy as np
import pytest

from jaxspec.text.constraint import Constraint
from jaxspec.text.guide import new_guide
from jaxspec.text.stream import TextStream
from tests.text.test_formats import FAMILIES, QUESTION, AnySplit

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "unit": {"enum": ["C", "F"]},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 7}, "maxItems": 2},
    },
    "required": ["city", "days"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
# What a model would write to end free text.
ENDINGS = ["</think>", "[/THINK]", "<|end|>", "\n</parameter>\n", "</parameter>\n", '"']


def walk(name, constraint, rng):
    family = FAMILIES[name]
    tokenizer = AnySplit(dataclasses.replace(family, controls=(*family.controls, "<|endoftext|>")))
    prompt, format = tokenizer.encode_chat(QUESTION, constraint.tools), tokenizer.chat_format(True)
    guide = new_guide(tokenizer, tokenizer.size, prompt, format, constraint)
    stream, masks = TextStream(tokenizer, prompt, (), format, constraint.tools), np.zeros((17, 9), np.uint32)
    for _ in range(3000):
        guess = tokenizer.encode(rng.choice(ENDINGS)) if rng.random() < 0.5 else []
        draft = guide.settle(guess, rng.randint(0, 16), masks)
        allowed = np.flatnonzero(np.unpackbits(masks[len(draft)].view(np.uint8), bitorder="little")).tolist()
        tokens = [*draft, rng.choice(allowed)]
        guide.advance(tokens)
        for token in tokens:
            if token in tokenizer.stop_ids:
                return stream.finish()
            stream.push(token)
    raise AssertionError("The walk did not end.")


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("parallel", [False, True])
def test_required_calls(name, parallel):
    counts = set()
    for seed in range(12):
        reply = walk(name, Constraint.of(TOOLS, "required", parallel, None), random.Random(seed))
        assert reply.text == ""
        counts.add(len(reply.tool_calls))
        for call in reply.tool_calls:
            jsonschema.validate(call.arguments, SCHEMA)
    assert min(counts) >= 1 and (max(counts) > 1) == (parallel and name not in ("harmony", "llama3"))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_schema_applies_after_the_reasoning(name):
    replies = [walk(name, Constraint.of(None, "auto", True, SCHEMA), random.Random(seed)) for seed in range(20)]
    for reply in replies:
        jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert any(reply.reasoning for reply in replies) == (name not in ("llama3", "plain"))


@pytest.mark.parametrize("name", ["qwen", "qwen-xml", "minimax", "mistral", "plain"])
def test_a_strict_tool_leaves_prose_free_and_holds_a_call(name):
    family = FAMILIES[name]
    tokenizer = AnySplit(dataclasses.replace(family, controls=(*family.controls, "<|endoftext|>")))
    constraint = Constraint.of([{"function": TOOLS[0]["function"] | {"strict": True}}], "auto", True, None)
    format = tokenizer.chat_format(True)
    guide = new_guide(tokenizer, tokenizer.size, tokenizer.encode("</think>"), format, constraint)
    masks = np.zeros((200, 9), np.uint32)

    def allowed_part(text):
        return tokenizer.decode(guide.settle(tokenizer.encode(text), 199, masks))

    assert allowed_part("Any {text} at all") == "Any {text} at all"
    assert "weather" in allowed_part(f"Well. {format.calls.opener}" if format.calls.opener else "{")
