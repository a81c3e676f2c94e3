"""Serves one model from this process."""

import socket
from typing import Any

from jaxspec.engine.engine import Engine
from jaxspec.errors import notices
from jaxspec.serving.app import new_app
from jaxspec.serving.backend import Backend
from jaxspec.serving.config import ServerOptions
from jaxspec.serving.hosts import Leader
from jaxspec.serving.http_server import Server, has_strangers


def new_server(backend: Backend, options: ServerOptions) -> Server:
    return Server.of(new_app(backend, options), options)


def serve(listener: socket.socket, engine: Engine, defaults: dict[str, Any], options: ServerOptions) -> None:
    """Returns after SIGTERM, once the running answers have finished."""
    engine.warm_up(guided=True)
    kind = Leader if engine.model.placement.spans_hosts else Backend
    backend = kind(engine, defaults, options.alias, has_strangers(listener.getsockname()[0], options))
    server = new_server(backend, options)
    pool = f"{engine.cache_tokens:,} tokens ({engine.memory['cache'] / 1e9:.2f} GB)"
    notices.info("Slots: %d, with a cache of %s. A text may have %s.", engine.slots, pool, f"{engine.max_context:,}")
    with backend.stepping(on_failure=lambda: setattr(server, "should_exit", True)):
        server.announce_and_run(listener, options)
