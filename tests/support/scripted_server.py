"""The real HTTP server, in this process, before an engine that plays a script. No random model reasons, fails or
takes its time on cue."""

import contextlib
import dataclasses
import logging
import socket
import threading
import types

from jaxspec.engine.prompt import Prompt
from jaxspec.engine.results import Chunk, Progress, Result, Stats
from jaxspec.serving.backend import Backend
from jaxspec.serving.config import ServerOptions
from jaxspec.serving.listening import bind
from jaxspec.serving.server import new_server, serve
from tests.support.servers import Server

PROMPT_TOKENS, CACHED_TOKENS, GENERATED_TOKENS = 30, 20, 12
_STATS = Stats(
    **{field.name: 1 for field in dataclasses.fields(Stats)}
    | {"prompt_tokens": PROMPT_TOKENS, "cached_tokens": CACHED_TOKENS, "generated_tokens": GENERATED_TOKENS}
)


def chunk(text="", **fields):
    return Chunk(text, [5], 0, **fields)


def last_chunk(text="", finish_reason="stop", **fields):
    """It adds nothing, and has the whole result."""
    return chunk(result=Result(text, [5], finish_reason, _STATS, **fields))


class ScriptedEngine:
    vocabulary_size, slots, max_context, running, waiting = 384, 2, 1024, 0, 0
    cache_tokens, stepping = 2048, contextlib.nullcontext

    def __init__(self):
        self.settings, self.memory = {"model": "owner/scripted"}, {"cache": 0}
        self.tokenizer = types.SimpleNamespace(encode_as_text=str.split)
        self.model = types.SimpleNamespace(opened_vision=[None], tokenizer=self.tokenizer)  # It reads no images.
        self.model.placement = types.SimpleNamespace(spans_hosts=False)
        self.reset()

    def reset(self):
        self.script = [chunk("Yes."), last_chunk("Yes.")]
        self.prepared = []  # Each prompt with its request.
        self.on_prepare = lambda request: None
        self.cancelled = threading.Event()

    def warm_up(self, guided):
        pass

    def prepare(self, prompt, request, count):
        self.prepared.append((prompt, request))
        self.on_prepare(request)
        return [types.SimpleNamespace(prompt=Prompt.of([5] * PROMPT_TOKENS), cancel=self.cancelled.set)] * count

    def submit(self, answer, on_chunk):
        self.on_chunk = on_chunk
        for each in self.script:
            (getattr(answer, "on_progress", repr) if isinstance(each, Progress) else on_chunk)(each)


@contextlib.contextmanager
def scripted_server(defaults=None, **options):
    engine, options = ScriptedEngine(), ServerOptions(**options)
    http = new_server(Backend(engine, defaults or {}, options.alias), options)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(None, None, f"http://127.0.0.1:{listener.getsockname()[1]}")
        server.engine, server.http = engine, http
        server.thread = threading.Thread(target=http.run, args=[[listener]], daemon=True)
        server.thread.start()
        try:
            yield server
        finally:
            http.should_exit = True
            server.thread.join(30)


def serve_endless_answers():
    """For a process of its own, which can be sent signals."""
    logging.basicConfig(level=logging.INFO)
    engine = ScriptedEngine()
    engine.script = []
    serve(bind("127.0.0.1", 0), engine, {}, ServerOptions())
