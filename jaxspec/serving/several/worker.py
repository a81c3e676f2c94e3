"""One model's process. It reads its orders from stdin, says on stdout how loading went, and ends when stdin does."""

import contextlib
import dataclasses
import gc
import importlib
import json
import logging
import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

from jaxspec.engine.load import load
from jaxspec.errors import InputError, naming_flags, notices
from jaxspec.serving.config import ServerOptions

_KEPT_OPTIONS = ("queue", "strict_fields", "timeout")


@dataclasses.dataclass(frozen=True)
class Orders:
    drafts: list[str]
    loading: dict[str, Any]
    defaults: dict[str, Any]
    recording: Callable[[Any], contextlib.AbstractContextManager[object]]
    options: ServerOptions
    has_strangers: bool


def _work(source: str, name: str, path: str, orders: Orders, report: Callable[[dict[str, Any]], None]) -> None:
    stop: list[Callable[[], None]] = [lambda: os._exit(0)]

    def watch_stdin() -> None:
        os.read(0, 1)
        stop[-1]()

    threading.Thread(target=watch_stdin, daemon=True).start()
    # Python is idle while the weights are read.
    threading.Timer(0.8, importlib.import_module, ["jaxspec.serving.front"]).start()
    engine = load(source, orders.drafts or "auto", **orders.loading)
    from jaxspec.serving.backend import Backend
    from jaxspec.serving.server import new_server

    engine.compile_first()
    backend = Backend(engine, orders.defaults, name, orders.has_strangers)
    # The front has checked the key and the origin, and only its user can open the socket's folder.
    server = new_server(backend, ServerOptions(**{key: getattr(orders.options, key) for key in _KEPT_OPTIONS}))
    with socket.socket(socket.AF_UNIX) as listener, orders.recording(engine), backend.stepping(lambda: None):
        listener.bind(path)
        listener.listen()
        stop.append(lambda: setattr(server, "should_exit", True))
        report({"context": engine.max_context})
        server.run_for_long(listener)


@naming_flags()
def main() -> None:
    gc.set_threshold(1_000_000)
    source, name, path, orders = pickle.load(sys.stdin.buffer)
    to_front = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    notices.addHandler(handler := logging.StreamHandler())
    handler.setFormatter(logging.Formatter("%(model)s: %(message)s", defaults={"model": name}))
    notices.setLevel(logging.INFO)
    notices.propagate = False

    def report(outcome: dict[str, Any]) -> None:
        print(json.dumps(outcome), file=to_front, flush=True)

    try:
        _work(source, name, path, orders, report)
    except InputError as error:
        report({"error": str(error), "code": error.code})
    gc.freeze()
