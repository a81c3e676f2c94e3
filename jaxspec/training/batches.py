"""Captures as batches of packed sequences. Their order depends on the seed alone."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import ml_dtypes
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxspec.errors import InputError
from jaxspec.training.capture import Capture, Entry
from jaxspec.training.samples import shared_start

Item = TypeVar("Item")

_HELD_OUT_SHARE, _MOST_HELD_OUT = 1 / 24, 32
_SPARE_SHARE = 1 / 6
_LENGTH_STEP = 128
_COMMON_SHARE = 1 / 3  # Of the prompts. A template may have two openings: with reasoning and without.
_WHOLE_ONE_IN = 16  # One sample in so many keeps its common opening, so that the head knows it.


class Batch(NamedTuple):
    embedded: Float[np.ndarray, "sequences length width"]
    taps: Float[np.ndarray, "sequences length features"]
    final: Float[np.ndarray, "sequences length width"]  # The input of the target's output layer.
    documents: Int[np.ndarray, "sequences length"]  # Numbered within a sequence; -1 for padding.
    has_next: Bool[np.ndarray, "sequences length"]  # Whether the target gave a next token here,
    is_answer: Bool[np.ndarray, "sequences length"]  # and whether that is part of an answer.
    next_tokens: Int[np.ndarray, "sequences length"]


class _Piece(NamedTuple):
    entry: Entry
    first: int
    size: int


def _prompts(captures: Sequence[Capture]) -> list[int]:
    return list(dict.fromkeys(entry.prompt_hash for capture in captures for entry in capture.entries))


def require_enough(captures: Sequence[Capture], remedy: str) -> None:
    if (count := len(_prompts(captures))) < 2:
        raise InputError(f"The capture has answers to {count} prompt(s), and training needs at least 2. {remedy}")


class Data:
    def __init__(self, captures: Sequence[Capture], taps: Sequence[int], least_held_out: int = 0) -> None:
        """Each capture's first prompts are held out, so that they stay so while a recording grows."""
        self.captures, self.taps = captures, tuple(taps)
        self.capture = captures[0]  # For what they have in common: the model and its tables.
        held: set[int] = set()
        for prompts in (_prompts([capture]) for capture in captures):
            count = max(len(prompts) * _HELD_OUT_SHARE, min(least_held_out, len(prompts) * _SPARE_SHARE))
            held.update(prompts[: min(_MOST_HELD_OUT, int(count))])
        held = held or set(_prompts(captures)[:1])
        entries = [entry for capture in captures for entry in capture.entries]
        self.held_out = list({each.prompt_hash: each for each in entries if each.prompt_hash in held}.values())
        self.training = [entry for entry in entries if entry.prompt_hash not in held]
        self.token_count, longest = sum(entry.length for entry in entries), max(entry.length for entry in entries)
        self.length = longest + -longest % _LENGTH_STEP

    def length_for(self, window: int) -> int:
        """Of sequences in which about half of the positions have a whole window behind them."""
        return min(self.length, 2 * window + -2 * window % _LENGTH_STEP)

    def answer_counts(self) -> Int[np.ndarray, " vocabulary"]:
        counts = np.zeros(self.capture.target.size("vocab_size"), np.int64)
        for entry in self.training:
            np.add.at(counts, entry.capture.tokens(entry)[entry.prompt_length :], 1)
        return counts

    def training_batches(self, sequences: int, seed: int, first: int, cut_at: int = 0) -> Iterator[Batch]:
        """Without end, from the batch numbered `first`. With `cut_at`, texts are cut into full sequences that long."""
        entries = shuffled_epochs(self.training, seed)
        batches = groups(self._cut(entries, cut_at) if cut_at else self._packed(entries), sequences, [])
        return (self._batch(each, cut_at or self.length) for each in itertools.islice(batches, first, None))

    def held_out_batches(self, sequences: int) -> Iterator[Batch]:
        return (self._batch(each, self.length) for each in groups(self._packed(self.held_out), sequences, []))

    def _packed(self, entries: Iterable[Entry]) -> Iterator[list[_Piece]]:
        """Every sample starts whole. The last of a sequence loses its end, or waits if only its prompt would fit."""
        sequence: list[_Piece] = []
        room = self.length
        for entry in entries:
            if room <= entry.prompt_length:
                yield sequence
                sequence, room = [], self.length
            sequence.append(_Piece(entry, 0, min(entry.length, room)))
            room -= entry.length
        yield sequence

    def _cut(self, entries: Iterable[Entry], length: int) -> Iterator[list[_Piece]]:
        """A head with a window needs no text's start, so no position goes to padding, and few to the chat template."""
        openings = {capture: _common_openings(capture) for capture in self.captures}
        sequence: list[_Piece] = []
        room = length
        for number, entry in enumerate(entries):
            start = openings[entry.capture][entry.prompt_hash] if number % _WHOLE_ONE_IN else 0
            while start < entry.length:
                sequence.append(piece := _Piece(entry, start, min(entry.length - start, room)))
                start, room = start + piece.size, room - piece.size
                if not room:
                    yield sequence
                    sequence, room = [], length

    def _batch(self, sequences: list[list[_Piece]], length: int) -> Batch:
        shape, width = (len(sequences), length), self.capture.target.size("hidden_size")
        states = np.zeros((*shape, len(self.taps) + 1, width), ml_dtypes.bfloat16)
        tokens, next_tokens, documents = np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.full(shape, -1)
        has_next, is_answer = np.zeros(shape, bool), np.zeros(shape, bool)
        for row, sequence in enumerate(sequences):
            start = 0
            for number, (entry, first, count) in enumerate(sequence):
                capture, positions = entry.capture, np.arange(first, first + count)
                place, text = (row, slice(start, start + count)), capture.tokens(entry)
                states[place] = capture.states(entry, count, first)[:, [*map(capture.taps.index, self.taps), -1]]
                tokens[place], next_tokens[place] = text[positions], np.roll(text, -1)[positions]
                has_next[place], is_answer[place] = positions + 1 < entry.length, positions + 1 >= entry.prompt_length
                documents[place], start = number, start + count
        taps, final = states[:, :, :-1].reshape(*shape, -1), states[:, :, -1]
        return Batch(
            self.capture.embedding(tokens), taps, final, documents.astype(np.int32), has_next, is_answer, next_tokens
        )


def _common_openings(capture: Capture) -> dict[int, int]:
    return common_starts(
        {each.prompt_hash: capture.tokens(each)[: each.prompt_length - 1].tolist() for each in capture.entries}
    )


def common_starts(prompts: dict[int, list[int]]) -> dict[int, int]:
    """For each prompt, how many of its first tokens many of them begin with."""
    ordered, many = sorted(prompts.values()), max(2, int(len(prompts) * _COMMON_SHARE))
    # In sorted order, what two prompts have in common is shared by all between them.
    starts = {tuple(shared_start(first, last)) for first, last in zip(ordered, ordered[many - 1 :], strict=False)}
    return {
        key: max((len(shared_start(prompt, start)) for start in starts), default=0) for key, prompt in prompts.items()
    }


def shuffled_epochs(items: Sequence[Item], seed: int) -> Iterator[Item]:
    """Without end, and in another order each time."""
    for epoch in itertools.count():
        yield from (items[index] for index in np.random.default_rng([seed, epoch]).permutation(len(items)))


def groups(items: Iterator[Item], size: int, padding: Item) -> Iterator[list[Item]]:
    while group := list(itertools.islice(items, size)):
        yield group + [padding] * (size - len(group))
