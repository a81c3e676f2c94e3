"""One server across hosts. The first takes the requests, and before each step tells the others what came and went.

Every host then runs the same scheduler on the same answers, and so takes the same decisions.
"""

import collections
import contextlib
import dataclasses
import itertools
import json
import queue
import secrets
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxspec.engine.answer import Answer
from jaxspec.engine.engine import Engine
from jaxspec.errors import StuckError, notices
from jaxspec.serving.backend import Backend, Job
from jaxspec.serving.errors import ApiError
from jaxspec.serving.events import Generation

_HEARTBEAT_SECONDS = 1.0  # An idle server still notices a host that has gone.
_SHORT_BYTES = 256  # Each size of message is a program to compile.

News = dict[str, Any]


class HostLost(StuckError):
    def __init__(self) -> None:
        super().__init__("Another host has stopped or cannot be reached. Start the same command on every host again.")


def _broadcast(engine: Engine, news: list[News]) -> list[News]:
    """The first host's."""
    data = json.dumps(news).encode() if news else b""
    size = int(engine.model.placement.agreed(np.int32(len(data))))
    if not size:
        return []
    padded = data.ljust(max(_SHORT_BYTES, 1 << size.bit_length()))
    return json.loads(engine.model.placement.agreed(np.frombuffer(padded, np.int32)).tobytes())


def _keep_in_step(engine: Engine, news: Callable[[], list[News]], answers_to: Callable[[News], list[Answer]]) -> None:
    """Returns when the first host says so."""
    jobs: dict[int, list[Answer]] = {}
    while True:
        try:
            items = _broadcast(engine, news())
            for item in items:
                if "stop" in item:
                    return
                if "cancel" in item:
                    for answer in jobs.pop(item["cancel"]):
                        answer.cancel()
                else:
                    jobs[item["start"]] = [engine.submit(answer, answer.on_chunk) for answer in answers_to(item)]
            if engine.running or engine.waiting:
                engine.step()
        except Exception as error:
            raise HostLost from error


def follow(engine: Engine, defaults: dict[str, Any]) -> None:
    """What each host but the first does in place of serving."""

    def answers_to(item: News) -> list[Answer]:
        generation = Generation(**item["generation"])
        if biases := generation.options.get("logit_bias"):  # JSON's keys are strings.
            generation.options["logit_bias"] = {int(token): bias for token, bias in biases.items()}
        return Backend(engine, defaults, None, item["has_strangers"]).prepare(generation).answers

    engine.warm_up(guided=True)
    for number in signal.SIGINT, signal.SIGTERM:  # An orderly end would wait for the others, who wait for this one.
        signal.signal(number, signal.SIG_DFL)
    notices.info("Following the first host, which takes the requests.")
    _keep_in_step(engine, list, answers_to)


class Leader(Backend):
    """A job starts and is cancelled only between two steps, where the other hosts hear of it."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._news: queue.SimpleQueue[News] = queue.SimpleQueue()
        self._numbers: dict[Job, int] = collections.defaultdict(itertools.count().__next__)
        self._unsent: dict[int, list[Answer]] = {}
        self.failure: HostLost | None = None

    @property
    def waiting(self) -> int:
        return super().waiting + sum(map(len, [*self._unsent.values()]))

    def prepare(self, generation: Generation) -> Job:
        seed = self._defaults["seed"]
        options = {"seed": secrets.randbits(64) if seed is None else seed} | generation.options
        options.pop("t_max_predict_ms", None)  # Each host has its own clock.
        return super().prepare(dataclasses.replace(generation, options=options))

    def start(self, job: Job) -> None:
        self._unsent[number := self._numbers[job]] = job.answers
        self._news.put({"start": number, "generation": vars(job.generation), "has_strangers": self._has_strangers})
        if self.failure:
            self._fail_all()

    def cancel(self, job: Job) -> None:
        self._news.put({"cancel": self._numbers.pop(job)})

    @contextlib.contextmanager
    def stepping(self, on_failure: Callable[[], None]) -> Iterator[None]:
        def run() -> None:
            try:
                _keep_in_step(self._engine, self._take_news, lambda item: self._unsent.pop(item["start"]))
            except HostLost as error:
                self.failure = error
                self._fail_all()
                on_failure()

        thread = threading.Thread(target=run, name="jaxspec-scheduler", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._news.put({"stop": True})
            thread.join()
        if self.failure:
            raise self.failure

    def _take_news(self) -> list[News]:
        items, is_idle = list[News](), not (self._engine.running or self._engine.waiting)
        with contextlib.suppress(queue.Empty):
            while True:
                items.append(self._news.get(block=is_idle and not items, timeout=_HEARTBEAT_SECONDS))
        return items

    def _fail_all(self) -> None:
        for answer in [answer for job in [*self._numbers] for answer in job.answers]:
            answer.fail(
                ApiError(503, "One of the server's hosts has stopped, and so does the server.", code="host_lost")
            )
