"""What a model's output is sorted into: the answer, the reasoning and tool calls."""

import dataclasses
from typing import Any

REASONING_LEVELS = ("off", "low", "medium", "high")


@dataclasses.dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclasses.dataclass
class Reply:
    """A whole reply, or what some tokens added to one."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)

    @classmethod
    def join(cls, parts: list["Reply"]) -> "Reply":
        return cls(
            "".join(part.text for part in parts),
            "".join(part.reasoning for part in parts),
            [call for part in parts for call in part.tool_calls],
        )

    def as_message(self) -> dict[str, Any]:
        """The assistant's message, to append to a chat."""
        calls = [{"type": "function", "function": dataclasses.asdict(call)} for call in self.tool_calls]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in optional.items() if value}
