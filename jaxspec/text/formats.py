"""Works out from a chat template and its tokenizer how a model marks reasoning and tool calls."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from jaxspec.text.calls import GENERIC, LLAMA3, MINIMAX, MISTRAL, QWEN_JSON, QWEN_XML, CallSyntax

# The first row whose sign is in the template decides.
_SIGNS = (
    ("<|channel|>", "harmony", None),
    ("<minimax:tool_call>", "minimax", MINIMAX),
    ("<parameter=", "qwen-xml", QWEN_XML),
    ("<tool_call>", "qwen", QWEN_JSON),
    ("<|start_header_id|>", "llama3", LLAMA3),
    ("[INST]", "mistral", MISTRAL),
)
_REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class ChatFormat:
    name: str = "plain"
    calls: CallSyntax | None = None
    reasoning_tags: tuple[str, str] | None = None
    has_switch: bool = False  # the template reads enable_thinking
    has_levels: bool = False  # the template reads reasoning_effort
    describes_tools: bool = False  # the template knows no tools, so they and their calls are written as text

    def reasoning_variables(self, level: str) -> tuple[dict[str, Any], str | None]:
        """The template's own variables for a `--reasoning` level, and why they fall short of it, if they do."""
        variables: dict[str, Any] = {"enable_thinking": level != "off"} if self.has_switch else {}
        if self.has_levels:
            variables["reasoning_effort"] = "low" if level == "off" else level
        if level != "off" and not self.has_levels:
            return variables, "has no levels, only on and off; using on" if self.has_switch else "has no such setting"
        if level == "off" and not self.has_switch and (self.has_levels or self.reasoning_tags):
            return variables, "cannot turn reasoning off" + "; using low" * self.has_levels
        return variables, None


def detect_format(template: str, added_tokens: Collection[str]) -> ChatFormat:
    if not template:
        return ChatFormat(calls=GENERIC, describes_tools=True)
    name, syntax = next(((name, syntax) for sign, name, syntax in _SIGNS if sign in template), ("plain", None))
    tags = next((pair for pair in _REASONING_TAGS if any(tag in template or tag in added_tokens for tag in pair)), None)
    ignores_tools = "tools" not in template and name != "harmony"
    if ignores_tools or name == "plain":
        name, syntax = "plain", GENERIC
    return ChatFormat(name, syntax, tags, "enable_thinking" in template, "reasoning_effort" in template, ignores_tools)
