"""Finds the devices that the options ask for, on this host or on several."""

import concurrent.futures
import functools
import importlib.metadata
import json
import re
import socket
import subprocess
import sys
import threading

import jax
import psutil

from jaxspec import cpu_kernels
from jaxspec.checkpoints import Checkpoint, fingerprint
from jaxspec.engine.loading.card_memory import free_on_card
from jaxspec.engine.options import ModelOptions
from jaxspec.engine.programs.placement import Placement
from jaxspec.engine.programs.runtime import configure_jax
from jaxspec.errors import InputError, StuckError, named, notices
from jaxspec.ops.selection import choose_devices
from jaxspec.progress import activity
from jaxspec.storage import remembered

_APPLE_PLUGINS = ("jax-mps", "jax-metal")
_TRIAL = ["Once upon a time", "--raw", "--ignore-eos", "--max-tokens", "16", "--draft", "ngram", "--draft-tokens", "1"]
_TRIAL_SECONDS = 900
_WORKING_BYTES = 400 << 20  # For a pass's temporary arrays, on an accelerator.

_FOR_EVER = 10**7  # JAX's own time-out aborts the process, so it must never come.


def all_devices(options: ModelOptions, kind: str | None = None) -> list[jax.Device]:
    configure_jax()
    join_hosts(options)
    kind = kind or options.device
    return choose_devices(None if kind == "auto" else kind)


def place(options: ModelOptions, checkpoint: Checkpoint) -> Placement:
    is_open = (
        options.device == options.backend == "auto" and apple_plugins() and checkpoint.files
    )  # A trial needs files.
    devices = all_devices(options, _faster_on_a_mac(checkpoint, options.quantize) if is_open else None)
    if not options.coordinator:
        devices = [device for device in devices if device.process_index == jax.process_index()]
    wanted = options.devices or (len(devices) if options.coordinator else 1)
    require_count(wanted, devices)
    if wanted > 1 and jax.__version_info__ < (0, 10):
        raise InputError(
            f"{named('devices')} needs JAX 0.10 or later, not {jax.__version__}. Upgrade JAX, or use one device."
        )
    if options.coordinator and wanted < len(devices):
        raise InputError(
            f"Across hosts, every device takes part. Leave out {named('devices')}, or give {len(devices)}."
        )
    return Placement(wanted, devices[:wanted])


def free_memory(device: jax.Device) -> int:
    stats = device.memory_stats() or {}
    if "bytes_limit" not in stats:
        return cpu_kernels.available_memory()
    free = stats["bytes_limit"] - stats["bytes_in_use"]
    if device.platform == "gpu" and (on_card := free_on_card(device)) is not None:
        free = min(free, on_card + max(stats.get("pool_bytes", 0) - stats["bytes_in_use"], 0))
    return max(free - _WORKING_BYTES, 0)


def held_memory(device: jax.Device) -> int:
    """What this process has of it."""
    return (device.memory_stats() or {}).get("bytes_in_use", psutil.Process().memory_info().rss)


def is_on_trial(device: jax.Device) -> bool:
    return device.platform != "cpu"


def require_count(wanted: int, devices: list[jax.Device]) -> None:
    if wanted > len(devices):
        virtual = f" To try sharding on a CPU, set JAX_NUM_CPU_DEVICES={wanted}." * (devices[0].platform == "cpu")
        raise InputError(
            f"{named('devices')} is {wanted}, and JAX finds {len(devices)} {devices[0].platform} device(s). "
            f"Use that many or fewer.{virtual}"
        )


@functools.cache
def apple_plugins() -> list[str]:
    if sys.platform != "darwin":
        return []
    return [f"{name} {each.version}" for name in _APPLE_PLUGINS for each in importlib.metadata.distributions(name=name)]


def _trial(model: str, quantize: str, device: str) -> float | str:
    """Tokens a second, or why there were none. In a process of its own, since a plugin may crash."""
    command = [sys.executable, "-m", "jaxspec.generate", *_TRIAL, "--json", "--quantize", quantize, "--device", device]
    try:
        outcome = subprocess.run(  # What is piped in belongs to the user's own prompt.
            [*command, f"--model={model}"], input="", capture_output=True, text=True, timeout=_TRIAL_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"no answer in {_TRIAL_SECONDS} s"
    if outcome.returncode:
        causes = re.findall(r"(?m)^(?:jaxspec|[\w.]+Error): (.{1,300})", outcome.stderr)
        return causes[-1] if causes else f"it ended with status {outcome.returncode}"
    return json.loads(outcome.stdout.splitlines()[-1])["stats"]["decode_tok_s"]


def _faster_on_a_mac(checkpoint: Checkpoint, quantize: str) -> str:
    def measure() -> dict[str, float | str]:
        with activity("Timing the CPU and the GPU, once"):
            return {device: _trial(checkpoint.name, quantize, device) for device in ("cpu", "gpu")}

    identity = [fingerprint(checkpoint), quantize, apple_plugins(), jax.__version__, cpu_kernels.is_built()]
    trials = remembered("devices", identity, measure)
    rates = {device: rate for device, rate in trials.items() if not isinstance(rate, str)}
    best = max(rates, key=rates.__getitem__, default="cpu")
    found = (
        f"{each}: {rates[each]:.1f} tokens a second" if each in rates else f"{each} failed: {trials[each]}"
        for each in trials
    )
    notices.info("Using the %s (%s).", best, "; ".join(found))
    return best


def join_hosts(options: ModelOptions) -> None:
    if not options.coordinator or jax.distributed.is_initialized():
        return
    address, count, own = options.coordinator, options.processes or 0, options.process_id
    host, _, port = address.rpartition(":")
    if own == 0 and _is_listening(host, port):
        raise InputError(f"Something already listens at {address}. Give {named('coordinator')} another port.")
    joined: concurrent.futures.Future[None] = concurrent.futures.Future()

    def join() -> None:
        bound = address if host in ("localhost", "127.0.0.1", "[::1]") else None  # Otherwise every interface.
        try:
            jax.distributed.initialize(
                address, count, own, initialization_timeout=_FOR_EVER, coordinator_bind_address=bound
            )
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(InputError(f"Cannot join the other hosts: {error}"))

    threading.Thread(target=join, daemon=True).start()
    try:
        joined.result(options.join_timeout)
    except TimeoutError:
        others = [id for id in range(1, count) if id != own] if _is_listening(host, port) else [0]
        who = f"Process {others[0]}" if len(others) == 1 else f"At least one of the processes {others}"
        raise StuckError(
            f"{who} did not join at {address} within {options.join_timeout} s. Start the same command there with its "
            f"own {named('process_id')}, check that it can reach that port, or raise {named('join_timeout')}."
        ) from None


def _is_listening(host: str, port: str) -> bool:
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
    except (OSError, OverflowError):
        return False
    return True
