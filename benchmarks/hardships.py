"""What the hard cases put in a drafter's way."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Iterator
from typing import Any

from jaxspec.drafters.interface import Drafter


class AlwaysWrong(Drafter):
    """Does all the work of another drafter, and then spoils its tokens."""

    def __init__(self, inner: Drafter) -> None:
        self.inner = inner

    @property
    def taps(self) -> tuple[int, ...]:
        return self.inner.taps

    @property
    def window(self) -> int | None:
        return self.inner.window

    def new_state(self, *sizes: Any) -> Any:
        return self.inner.new_state(*sizes)

    def with_prompts(self, *arguments: Any) -> Any:
        return self.inner.with_prompts(*arguments)

    def observe(self, *arguments: Any) -> Any:
        return self.inner.observe(*arguments)

    def propose_from(self, target: Any, *arguments: Any) -> Any:
        draft, state = self.inner.propose_from(target, *arguments)
        return draft._replace(tokens=(draft.tokens + 9973) % target.vocabulary_size), state


def _spin() -> None:
    while True:
        pass


@contextlib.contextmanager
def busy_machine(programs: int | None = None) -> Iterator[None]:
    count = programs or len(os.sched_getaffinity(0))
    spinners = [multiprocessing.get_context("spawn").Process(target=_spin) for _ in range(count)]
    for each in spinners:
        each.start()
    try:
        time.sleep(2)
        yield
    finally:
        for each in spinners:
            each.kill()
            each.join()
