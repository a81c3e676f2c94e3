"""What generation returns."""

import dataclasses
import html
import resource
import sys
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jaxspec.text.reply import CallDelta, Reply, ToolCall


@dataclasses.dataclass(frozen=True)
class Stats:
    """docs/api.md defines each field. No time or rate includes `compile_ms`."""

    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    rounds: int
    drafted: int
    accepted: int
    drafted_by_position: tuple[int, ...]
    accepted_by_position: tuple[int, ...]
    tokens_per_round: float
    ttft_ms: float
    prefill_tok_s: float
    decode_tok_s: float
    decode_ms: float
    draft_ms: float
    verify_ms: float
    compile_ms: float
    peak_memory_mb: float
    backend: str
    devices: int
    weight_bytes_per_device: int
    experts: dict[str, Any] | None = None


class Span(NamedTuple):
    """One round's text, as its tokens spell it: the accepted drafts, the model's own token, and the rejected drafts."""

    accepted: str
    own: str
    rejected: str


@dataclasses.dataclass(frozen=True)
class Result:
    """`text` is the answer alone. `token_ids` has all that was generated."""

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    stats: Stats
    reasoning: str = ""
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)
    stop_string: str | None = None  # The one that ended the answer.
    spans: list[Span] = dataclasses.field(default_factory=list, repr=False, compare=False)

    def _repr_html_(self) -> str:
        shown = []
        for accepted, own, rejected in (map(html.escape, span) for span in self.spans):
            shown.append(
                f'<span style="background: #2da44e44; border-radius: 3px">{accepted}</span>' if accepted else ""
            )
            guess = f' title="Rejected: {rejected}" style="border-bottom: 2px dotted #d9822b"' if rejected else ""
            shown.append(f"<span{guess}>{own}</span>")
        figures = f"{self.stats.tokens_per_round:.2f} tokens a round, {self.stats.decode_tok_s:.1f} a second"
        text = "".join(shown) or html.escape(self.text)
        # Jupyter would take the text between two dollar signs for mathematics.
        block = f'<pre class="tex2jax_ignore" style="white-space: pre-wrap">{text}</pre>'
        return f"{block}<small>{figures}. Accepted drafts are green; point at a dotted token for the guess.</small>"

    def as_message(self) -> dict[str, Any]:
        """The assistant's message, to append to a chat."""
        return Reply(self.text, self.reasoning, self.tool_calls).as_message()


@dataclasses.dataclass(frozen=True)
class Chunk:
    """What one round added. The first `accepted` of its tokens were drafts. Only the last chunk has a result."""

    text: str
    token_ids: list[int]
    accepted: int
    result: Result | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)
    # On request, for each token: its id and log-probability, and then those of the likeliest tokens.
    logprobs: list[list[tuple[int, float]]] = dataclasses.field(default_factory=list)
    # On request, in the first chunk: the same for each token of the prompt after its first.
    prompt_logprobs: list[list[tuple[int, float]]] = dataclasses.field(default_factory=list)
    # Tool calls piece by piece, as they are written. `tool_calls` has each whole, once it has ended.
    call_deltas: list[CallDelta] = dataclasses.field(default_factory=list)
    drafter: str | None = None  # Whose draft the round checked.
    rejected: list[int] = dataclasses.field(default_factory=list)  # The first stood where the last token now stands.
    span: Span | None = None


class Progress(NamedTuple):
    """How far a prompt has been read."""

    total: int
    cached: int
    done: int  # With those that were cached.
    seconds: float


def peak_memory_mb() -> float:
    """The most that this process has had resident."""
    if sys.platform == "linux":  # There, getrusage starts from the parent process's peak.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
