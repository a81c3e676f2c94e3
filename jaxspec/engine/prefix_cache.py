"""The prefix cache: earlier texts whose pages are still in the KV cache, so that a new prompt can resume from one.

How much a prompt reuses shows in its statistics and in its time. If that were counted by the token, one client could
spell out another's prompt by guessing a token at a time. So it is counted by the page, except for a prompt that holds
the whole of the earlier one.
"""

import dataclasses
from collections.abc import Iterable

import jax
import numpy as np
from jaxtyping import Int

from jaxspec.engine.prompt import Prompt
from jaxspec.ops.interface import PAGE_TOKENS


@dataclasses.dataclass(eq=False)
class Prefix:
    """A text that can be resumed at any position from `floor` to `cached`."""

    text: Prompt
    cached: int  # How many of the tokens the target has read.
    floor: int  # Sliding windows and recurrent states cannot be rewound below this.
    pages: Int[np.ndarray, " pages"]
    prompt_length: dataclasses.InitVar[int]
    is_fork: bool = False  # Later prompts are likely to diverge near its end, as they do after a user's turn.
    drafters_read: tuple[int, ...] = ()  # How many of the tokens each drafter has read.
    snapshot: list[jax.Array] | None = None  # The state that is not in pages.
    seconds: float = 0.0  # That it took to read.
    # By the length of each whole prompt in the text, how far a prompt that holds it is counted by the token.
    turns: dict[int, int] = dataclasses.field(init=False)

    def __post_init__(self, prompt_length: int) -> None:
        self.turns = {prompt_length: self.cached} if prompt_length <= len(self.text) else {}

    def extends(self, other: "Prefix") -> bool:
        return self.cached >= other.cached <= self.text.shared_with(other.text)

    def covers(self, other: "Prefix") -> bool:
        """Whether this serves every prompt that `other` does."""
        reaches = self.floor <= other.floor and self.cached >= other.cached
        return reaches and self.text.shared_with(other.text) == len(other.text)


class PrefixCache:
    """A least-recently-used list of prefixes. It also hands out the pages that no text needs."""

    def __init__(self, pages: int, limit: int, looks_ahead: bool) -> None:
        """With `looks_ahead`, what is cached for a position depends on the next token too, as in a draft head."""
        self._pages, self._limit, self._lookahead = pages, limit, 1 if looks_ahead else 0
        self._entries: list[Prefix] = []  # The least recently used first.

    def __len__(self) -> int:
        return len(self._entries)

    def longest(self, text: Prompt, most: int) -> tuple[Prefix | None, int, int]:
        """The best prefix to resume from, how many tokens it saves, and how many it would if no prefix had a floor."""
        shared = {prefix: self._shared(prefix, text, most) for prefix in reversed(self._entries)}
        usable = [prefix for prefix, count in shared.items() if count >= max(prefix.floor, 1)]
        best = max(usable, key=shared.__getitem__, default=None)
        # Chat templates rewrite a tool loop once the user speaks again, so its start must outlive the loop's steps.
        fork = max((prefix for prefix in usable if prefix.is_fork), key=shared.__getitem__, default=None)
        for used in (best, fork):
            if used:
                self._entries.remove(used)
                self._entries.append(used)
        return best, shared[best] if best else 0, max(shared.values(), default=0)

    def make_room_for(self, new: Prefix) -> None:
        """Evicts what `new` covers; then, if the cache is full, an earlier step of its text, or else the oldest."""
        covered = [prefix for prefix in self._entries if new.covers(prefix)]
        for prefix in covered:
            new.is_fork |= prefix.is_fork
            new.turns |= {length: max(end, new.turns.get(length, 0)) for length, end in prefix.turns.items()}
        self._entries = [prefix for prefix in self._entries if prefix not in covered]
        if len(self._entries) >= self._limit:
            steps = [prefix for prefix in self._entries if not prefix.is_fork and new.extends(prefix)]
            # The latest step stays, since the next prompt may spell the answer after it differently.
            self._entries.remove(min(steps, key=lambda step: step.cached) if len(steps) > 1 else self._entries[0])

    def add(self, new: Prefix) -> None:
        self._entries.append(new)

    def take_over(self, other: "PrefixCache") -> None:
        self._entries = other._entries

    def clear(self) -> None:
        self._entries = []

    def free_pages(self, count: int, busy: Iterable[list[int]]) -> list[int]:
        """Unused pages, evicting prefixes if need be. The lowest come first, as only written pages take memory."""
        taken = np.zeros(self._pages, bool)
        for pages in busy:
            taken[pages] = True
        while True:
            used = taken.copy()
            for prefix in self._entries:
                used[prefix.pages] = True
            if len(free := np.flatnonzero(~used)) >= count:
                return free[:count].tolist()
            del self._entries[0]

    def _shared(self, prefix: Prefix, text: Prompt, most: int) -> int:
        common = prefix.text.shared_with(text)
        reach = max(0, min(common, most) - self._lookahead)
        count = min(reach, prefix.cached)
        by_token = [min(reach, end) for length, end in prefix.turns.items() if common >= length]
        # A floor is one fixed place, as a page's end is, and below it the whole prefix would be lost.
        return max(count // PAGE_TOKENS * PAGE_TOKENS, prefix.floor if count >= prefix.floor else 0, *by_token)
