"""Starts and ends the models' processes, as requests and memory demand."""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import os
import pickle
import sys
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import aiohttp
import psutil

from jaxspec.checkpoints.local_models import stored_bytes
from jaxspec.cpu_kernels.memory import available_memory
from jaxspec.engine.options import size_in_bytes
from jaxspec.errors import OUT_OF_MEMORY, notices
from jaxspec.serving.errors import ApiError, unknown_model
from jaxspec.serving.several.worker import Orders

_BESIDE_THE_FILE, _GRACE_SECONDS = 1e9, 10


@dataclasses.dataclass(eq=False)
class Model:
    name: str
    source: str
    process: asyncio.subprocess.Process | None = None
    client: aiohttp.ClientSession | None = None  # While it is loaded.
    context: int | None = None
    loading: asyncio.Task[None] | None = None
    requests: int = 0
    last_used: float = 0.0

    @property
    def status(self) -> str:
        return "loaded" if self.client else "loading" if self.loading else "unloaded"


class Pool:
    def __init__(self, sources: Mapping[str, str], orders: Orders, folder: Path) -> None:
        self.models = {name: Model(name, source) for name, source in sources.items()}
        self._orders, self._socket_paths = orders, (str(folder / str(number)) for number in itertools.count())
        self._one_load = asyncio.Lock()  # Each plans by the memory that the others have left.
        self._watchers: set[asyncio.Task[None]] = set()

    def named(self, name: object) -> Model:
        """No name means the first."""
        if name in (None, "") or len(self.models) == 1:
            return next(iter(self.models.values()))
        for spelling in (name, f"{name}.gguf") if isinstance(name, str) else ():
            if spelling in self.models:
                return self.models[spelling]
        raise unknown_model(name, self.models)

    @contextlib.asynccontextmanager
    async def using(self, model: Model, is_poll: bool = False) -> AsyncIterator[aiohttp.ClientSession]:
        """A load goes on if its request hangs up."""
        model.requests += 1
        try:
            while not model.client:
                model.loading = model.loading or asyncio.create_task(self._load(model))
                await asyncio.shield(model.loading)
            yield model.client
        finally:
            model.requests -= 1
            model.last_used = model.last_used if is_poll else time.monotonic()

    async def close(self) -> None:
        for model in self.models.values():
            if model.loading:
                model.loading.cancel()
        await asyncio.gather(*map(self._unload, self.models.values()))

    async def _load(self, model: Model) -> None:
        try:
            async with self._one_load:
                while self._room() < stored_bytes(model.source) + _BESIDE_THE_FILE and await self._give_way():
                    pass
                outcome = await self._start(model)
                while outcome.get("code") == OUT_OF_MEMORY and await self._give_way():  # A card's is not seen here.
                    outcome = await self._start(model)
        finally:
            model.loading = None
        if "error" in outcome:
            notices.warning("%s did not load. %s", model.name, outcome["error"])
            cause = "The server's log says why." if self._orders.has_strangers else outcome["error"]
            raise ApiError(503, f"The model {model.name} did not load. {cause}", "model", "model_not_loaded")

    async def _start(self, model: Model) -> dict[str, str]:
        code, path = "from jaxspec.serving.several.worker import main; main()", next(self._socket_paths)
        model.process = process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", code),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "TERM": "dumb"},  # No download, and no bar amid others' lines.
            start_new_session=True,  # Ctrl-C is for the server, which lets answers finish.
        )
        assert process.stdin and process.stdout
        process.stdin.write(pickle.dumps((model.source, model.name, path, self._orders)))
        if not (line := await process.stdout.readline()):
            line = json.dumps({"error": f"Its process ended with status {await process.wait()}."}).encode()
        if "error" in (outcome := json.loads(line)):
            await self._unload(model)
            return outcome
        connector = aiohttp.UnixConnector(path, limit=0)
        model.client = aiohttp.ClientSession("http://localhost", connector=connector, timeout=aiohttp.ClientTimeout())
        model.context, model.last_used = outcome["context"], time.monotonic()
        notices.info("%s is loaded.", model.name)
        self._watchers.add(watcher := asyncio.create_task(self._watch(model, process)))
        watcher.add_done_callback(self._watchers.discard)
        return outcome

    async def _watch(self, model: Model, process: asyncio.subprocess.Process) -> None:
        """Unloads a model whose process has ended, or that has been idle for long enough."""
        idle_seconds = self._orders.options.sleep_idle_seconds
        while model.process is process:
            left = idle_seconds and max(model.last_used + idle_seconds - time.monotonic(), 0.1)
            with contextlib.suppress(TimeoutError):
                status = await asyncio.wait_for(process.wait(), left)
                if model.process is process:
                    notices.warning("%s has stopped, with status %d.", model.name, status)
                    await self._unload(model)
            is_idle = idle_seconds and not model.requests and time.monotonic() > model.last_used + idle_seconds
            if is_idle and model.process is process:
                notices.info("%s goes to sleep.", model.name)
                async with self._one_load:
                    if not model.requests:
                        await self._unload(model)

    def _room(self) -> float:
        if not (memory := self._orders.loading["memory"]):
            return available_memory()
        held = 0
        for process in filter(None, (model.process for model in self.models.values())):
            with contextlib.suppress(psutil.Error):
                held += psutil.Process(process.pid).memory_info().rss
        return size_in_bytes("memory", memory) - held

    async def _give_way(self) -> bool:
        idle = [model for model in self.models.values() if model.client and not model.requests]
        if oldest := min(idle, key=lambda model: model.last_used, default=None):
            notices.info("Unloading %s, to make room.", oldest.name)
            await self._unload(oldest)
        return bool(oldest)

    async def _unload(self, model: Model) -> None:
        process, client, model.process, model.client = model.process, model.client, None, None
        if process and process.stdin:
            process.stdin.close()
            try:
                await asyncio.wait_for(process.wait(), _GRACE_SECONDS)
            except TimeoutError:
                process.kill()
                await process.wait()
        if client:
            await asyncio.sleep(0.05 if model.requests else 0)  # Its streams first see that they were cut.
            await client.close()
