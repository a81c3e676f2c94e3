"""Starts and stops the server."""

import functools
import gc
import ipaddress
import os
import signal
import socket
from types import FrameType
from typing import Any

import uvicorn

from jaxspec.engine.engine import Engine
from jaxspec.errors import notices
from jaxspec.serving.app import new_app
from jaxspec.serving.backend import Backend
from jaxspec.serving.config import ServerOptions
from jaxspec.serving.connections import WatchedConnection
from jaxspec.serving.hosts import Leader


class Server(uvicorn.Server):
    """One signal lets the running answers finish, and a second does not."""

    stop_signal: int | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.stop_signal:
            os._exit(128 + sig)  # An orderly end would wait for the engine's round and for grammars being built.
        self.stop_signal, self.should_exit = sig, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.stop_signal and self.server_state.tasks:
            notices.info("Stopping when the running answers have finished. Press Ctrl-C to stop at once.")
        await super().shutdown(sockets)


def new_server(backend: Backend, options: ServerOptions) -> Server:
    connection: Any = functools.partial(WatchedConnection, timeout=options.timeout)
    config = uvicorn.Config(
        new_app(backend, options),
        http=connection,
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        timeout_keep_alive=60,
    )
    return Server(config)


def has_strangers(address: str, options: ServerOptions) -> bool:
    """Whether clients may be other people than the user: from the network, through a proxy, or as web pages."""
    return not ipaddress.ip_address(address).is_loopback or bool(options.allow_host or options.cors)


def serve(listener: socket.socket, engine: Engine, defaults: dict[str, Any], options: ServerOptions) -> None:
    """Returns after SIGTERM, once the running answers have finished."""
    engine.warm_up(guided=True)
    host, port = listener.getsockname()[:2]
    kind = Leader if engine.model.placement.spans_hosts else Backend
    server = new_server(backend := kind(engine, defaults, options.alias, has_strangers(host, options)), options)
    gc.freeze()
    gc.set_threshold(10_000)

    if not options.api_key and not ipaddress.ip_address(host).is_loopback:
        notices.warning("Warning: whoever can reach %s can use this server. Give it an --api-key.", host)
    pool = f"{engine.cache_tokens:,} tokens ({engine.memory['cache'] / 1e9:.2f} GB)"
    notices.info("Slots: %d, with a cache of %s. A text may have %s.", engine.slots, pool, f"{engine.max_context:,}")
    for number in signal.SIGINT, signal.SIGTERM:  # uvicorn would handle them only while it runs.
        signal.signal(number, server.handle_exit)
    notices.info("Listening on http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)
    with backend.stepping(on_failure=lambda: setattr(server, "should_exit", True)):
        server.run([listener])
    if server.stop_signal == signal.SIGINT:
        raise KeyboardInterrupt
