"""The texts that the cache still holds, and the pages that no text needs."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Int


@dataclasses.dataclass(frozen=True, eq=False)
class Prefix:
    tokens: Int[np.ndarray, " tokens"]
    cached: int  # How many of them the target has read.
    floor: int  # Rings and recurrent states cannot go back below this.
    pages: Int[np.ndarray, " pages"]
    own: Any = None  # The slot's own state, on the device.

    def covers(self, other: "Prefix") -> bool:
        reaches = self.floor <= other.floor and self.cached >= other.cached
        return reaches and np.array_equal(self.tokens[: len(other.tokens)], other.tokens)


class Prefixes:
    """The one that was used longest ago goes first."""

    def __init__(self, pages: int, most: int, looks_ahead: bool) -> None:
        """With `looks_ahead`, what is kept for a position depends on the next token too, as in a draft head."""
        self._pages, self._most, self._looks_ahead = pages, most, looks_ahead
        self._kept: list[Prefix] = []

    def __len__(self) -> int:
        return len(self._kept)

    def longest(self, tokens: Int[np.ndarray, " tokens"]) -> tuple[Prefix | None, int, int]:
        """The best prefix to go on from, how much of it serves, and how much would if no prefix had a floor."""
        shared = {prefix: self._shared(prefix, tokens) for prefix in reversed(self._kept)}
        usable = [prefix for prefix, count in shared.items() if count >= max(prefix.floor, 1)]
        best = max(usable, key=shared.__getitem__, default=None)
        if best:
            self._kept = [*(prefix for prefix in self._kept if prefix is not best), best]
        return best, shared[best] if best else 0, max(shared.values(), default=0)

    def make_room_for(self, new: Prefix) -> None:
        kept = [prefix for prefix in self._kept if not new.covers(prefix)]
        self._kept = kept[max(0, len(kept) + 1 - self._most) :]

    def keep(self, new: Prefix) -> None:
        self._kept.append(new)

    def clear(self) -> None:
        self._kept = []

    def free_pages(self, count: int, busy: Iterable[list[int]]) -> list[int]:
        """The lowest come first, since memory is committed only where a page has been written."""
        taken = np.zeros(self._pages, bool)
        for pages in busy:
            taken[pages] = True
        while True:
            used = taken.copy()
            for prefix in self._kept:
                used[prefix.pages] = True
            if len(free := np.flatnonzero(~used)) >= count:
                return free[:count].tolist()
            del self._kept[0]

    def _shared(self, prefix: Prefix, tokens: np.ndarray) -> int:
        # The last token is read again, for its logits.
        limit = min(prefix.cached + self._looks_ahead, len(prefix.tokens), len(tokens) - 1)
        differences = np.flatnonzero(prefix.tokens[:limit] != tokens[:limit])
        return max(0, (int(differences[0]) if len(differences) else limit) - self._looks_ahead)
