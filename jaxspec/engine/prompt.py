"""A prompt's token ids, with a hash for each page that stands for all that the page's keys and values depend on."""

import bisect
import dataclasses
import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from jaxspec.ops.interface import PAGE_TOKENS


def digest(*parts: object) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).digest()


@dataclasses.dataclass(frozen=True)
class Prompt:
    """Two prompts may share a page if its hash is the same. Each hash covers its page and the hash before it."""

    ids: list[int]
    hashes: list[bytes]  # The root, and then one for each whole page.
    marks: Mapping[int, bytes] = dataclasses.field(
        default_factory=dict
    )  # The key of each image, at its first position.

    @classmethod
    def of(cls, ids: Sequence[int], root: bytes = b"", marks: Mapping[int, bytes] | None = None) -> "Prompt":
        """`root` stands for the weights, the kernels, the cache's type and the request's salt."""
        return cls([], [root], marks or {}).extended(ids)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def root(self) -> bytes:
        return self.hashes[0]

    def extended(self, more: Sequence[int]) -> "Prompt":
        ids, hashes = [*self.ids, *more], [*self.hashes]
        for end in range(len(hashes) * PAGE_TOKENS, len(ids) + 1, PAGE_TOKENS):
            page = np.array(ids[end - PAGE_TOKENS : end], "<u4").tobytes()
            marks = (
                [(at, self.marks[at]) for at in range(end - PAGE_TOKENS, end) if at in self.marks] if self.marks else []
            )
            hashes.append(hashlib.sha256(hashes[-1] + page + (digest(marks) if marks else b"")).digest())
        return Prompt(ids, hashes, self.marks)

    def first(self, count: int) -> "Prompt":
        marks = {at: key for at, key in self.marks.items() if at < count}
        return Prompt(self.ids[:count], self.hashes[: count // PAGE_TOKENS + 1], marks)

    def shared_with(self, other: "Prompt") -> int:
        """How many tokens at the start have the same keys and values in both."""
        places = range(min(len(self.hashes), len(other.hashes)))
        equal = bisect.bisect(places, False, key=lambda at: self.hashes[at] != other.hashes[at])
        if not equal:
            return 0
        start, length = (equal - 1) * PAGE_TOKENS, min(len(self), len(other))
        differ = (
            at
            for at in range(start, length)
            if (self.ids[at], self.marks.get(at)) != (other.ids[at], other.marks.get(at))
        )
        return next(differ, length)
