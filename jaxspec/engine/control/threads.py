"""Finds the fastest number of threads while the engine runs. The text does not depend on it."""

import contextlib
import itertools
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator

from jaxspec import cpu_kernels
from jaxspec.cpu_kernels.cores import Cores

_TRIAL_SHARE = 0.003  # Of the time, for counts that turn out slower.
_FIRST_TRIAL_SECONDS = 10.0
_LEAST_GAIN = 0.03
_CLEAR_LOSS = 0.15  # One such call ends a trial.
_UPSET = 1.3  # A pace so much slower than after the last trial means that the machine has changed.
_ROUND_CALLS, _PROMPT_CALLS = 9, 2
_ATTENTION_PRODUCT = 2  # In 8-bit products.


class ThreadSearch:
    """Now and then runs a few calls at a neighbouring count, and keeps it if they were faster than those before."""

    def __init__(self, cores: Cores, calls: int) -> None:
        """Each count is judged by the median of so many `calls`."""
        self.count = self._best = cores.fast
        self._most, self._calls = cores.total, calls
        self._usual: deque[float] = deque(maxlen=calls)  # Seconds for a unit of work.
        self._tried: list[float] = []
        self._steps = itertools.cycle([(1, -1), (1, 1), (0.75, 0), (1.34, 0)])
        self._wait, self._settled = _FIRST_TRIAL_SECONDS, 0.0

    @property
    def is_trying(self) -> bool:
        return self.count != self._best

    @contextlib.contextmanager
    def timing(self, work_done: Callable[[], float], counts: bool = True) -> Iterator[None]:
        """Runs one call on `count` threads, and learns from it if it `counts`."""
        cpu_kernels.set_threads(self.count)
        start, before = time.perf_counter(), work_done()
        yield
        if counts and (work := work_done() - before) > 0:
            self.observe(time.perf_counter() - start, work)

    def observe(self, seconds: float, work: float) -> None:
        """Takes a call that ran with `count` threads. Its `work` is in any unit to which time is proportional."""
        if self.is_trying:
            self._tried.append(seconds / work)
            self._judge(seconds)
            return
        self._usual.append(seconds / work)
        self._wait -= seconds
        if len(self._usual) < self._calls or self._most == 1:
            return
        usual = statistics.median(self._usual)
        is_upset = 0 < _UPSET * self._settled < usual
        self._settled = usual if is_upset else min(self._settled or usual, usual)
        if is_upset and self._best > 1:
            self.count = self._best - 1
        elif self._wait <= 0:
            counts = (min(max(int(self._best * factor) + step, 1), self._most) for factor, step in self._steps)
            self.count = next(count for count in counts if count != self._best)

    def _judge(self, seconds: float) -> None:
        ratio = statistics.median(self._tried) / statistics.median(self._usual)
        if len(self._tried) < self._calls and ratio < 1 + _CLEAR_LOSS:
            return
        if ratio < 1 - _LEAST_GAIN:
            self._best, self._wait = self.count, 0.0
        else:
            lost = len(self._tried) * seconds * max(1 - 1 / ratio, _LEAST_GAIN)
            self.count, self._wait = self._best, lost / _TRIAL_SHARE
        self._usual.clear()
        self._tried, self._settled = [], 0.0


class Threads:
    """Rounds are bound by memory and prompts by arithmetic, so each has a count of its own."""

    def __init__(self, cores: Cores) -> None:
        self.rounds, self.prompts = ThreadSearch(cores, _ROUND_CALLS), ThreadSearch(cores, _PROMPT_CALLS)


def products_done() -> float:
    _, int8_products, float_products = cpu_kernels.work_done()
    return int8_products + _ATTENTION_PRODUCT * float_products
