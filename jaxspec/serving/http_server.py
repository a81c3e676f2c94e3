"""Runs an app on a socket, until a signal comes."""

import functools
import gc
import ipaddress
import os
import signal
import socket
from types import FrameType
from typing import Any, Self

import uvicorn
from starlette.types import ASGIApp

from jaxspec.errors import notices
from jaxspec.serving.config import ServerOptions
from jaxspec.serving.connections import WatchedConnection


class Server(uvicorn.Server):
    """One signal lets the running answers finish, and a second does not."""

    stop_signal: int | None = None

    @classmethod
    def of(cls, app: ASGIApp, options: ServerOptions) -> Self:
        connection: Any = functools.partial(WatchedConnection, timeout=options.timeout)
        quiet: dict[str, Any] = {"log_level": "warning", "access_log": False}
        return cls(uvicorn.Config(app, http=connection, ws="none", lifespan="off", timeout_keep_alive=60, **quiet))

    def announce_and_run(self, listener: socket.socket, options: ServerOptions) -> None:
        host, port = listener.getsockname()[:2]
        if not options.keys and not ipaddress.ip_address(host).is_loopback:
            notices.warning("Warning: whoever can reach %s can use this server. Give it an --api-key.", host)
        for number in signal.SIGINT, signal.SIGTERM:  # uvicorn would handle them only while it runs.
            signal.signal(number, self.handle_exit)
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        notices.info("Listening on %s/v1, with a chat page at %s", address, address)
        self.run_for_long(listener)
        if self.stop_signal == signal.SIGINT:
            raise KeyboardInterrupt

    def run_for_long(self, listener: socket.socket) -> None:
        gc.freeze()
        gc.set_threshold(10_000)
        self.run([listener])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.stop_signal:
            os._exit(128 + sig)  # An orderly end would wait for the engine's round and for grammars being built.
        self.stop_signal, self.should_exit = sig, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.stop_signal and self.server_state.tasks:
            notices.info("Stopping when the running answers have finished. Press Ctrl-C to stop at once.")
        await super().shutdown(sockets)


def has_strangers(address: str, options: ServerOptions) -> bool:
    """Whether clients may be other people than the user: from the network, through a proxy, or as web pages."""
    return not ipaddress.ip_address(address).is_loopback or bool(options.allow_host or options.cors)
