"""Loads the compiled library, and wraps the calls that Python makes to it directly."""

import contextlib
import ctypes
import functools
import importlib.util
import itertools
import time
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from jaxspec.codebooks import CODEBOOK_TYPES, codebook
from jaxspec.cpu_kernels.cores import usable_cores
from jaxspec.cpu_kernels.memory import allocate

PANEL = 32  # A packed matrix has a multiple of so many rows.
_OPS = (
    "linear",
    "linear_by_head",
    "embed",
    "reserve",
    "rope_table",
    "attention",
    "gate",
    "experts",
    "delta_rule",
    "short_conv",
    "norm",
    "fwht",
    "sample",
    "all_finite",
    "matches",
)
_selected = 0


def _path() -> Path | None:
    spec = importlib.util.find_spec("jaxspec_native")
    paths = [Path(folder, "libjaxspec_cpu.so") for folder in (spec and spec.submodule_search_locations) or ()]
    return next(filter(Path.exists, paths), None)


def is_built() -> bool:
    return _path() is not None


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(_path()))
    for name in ("weight_type", "instruction_set", "stop_profile"):
        getattr(library, f"jaxspec_{name}").restype = c_char_p
    library.jaxspec_packed_row_bytes.restype = c_int64
    library.jaxspec_set_codebook.argtypes = [c_int, c_void_p, c_int, c_int]
    library.jaxspec_repack.argtypes = [c_int, c_void_p, c_int, c_int, c_void_p]
    library.jaxspec_quantize.argtypes = [c_int, c_void_p, c_int64, c_void_p]
    library.jaxspec_read_all.argtypes = [c_void_p, c_int64]
    library.jaxspec_spin.argtypes, library.jaxspec_spin.restype = [c_bool, c_int, c_int], c_int64
    library.jaxspec_set_threads(usable_cores())
    return library


@functools.cache
def register() -> None:
    """Makes the ops known to XLA, each as `jaxspec_<op>`."""
    import jax

    for op in _OPS:
        handler = jax.ffi.pycapsule(getattr(_library(), f"jaxspec_op_{op}"))
        jax.ffi.register_ffi_target(f"jaxspec_{op}", handler, platform="cpu")


def _names(name_at: Callable[[int], bytes | None]) -> tuple[str, ...]:
    return tuple(name.decode() for name in itertools.takewhile(bool, map(name_at, itertools.count())) if name)


@functools.cache
def weight_types() -> tuple[str, ...]:
    """The types that run packed. A type's index is its number in calls."""
    return _names(_library().jaxspec_weight_type)


def instruction_sets() -> tuple[str, ...]:
    """Those that this processor runs, best first."""
    return _names(_library().jaxspec_instruction_set)


def instruction_set() -> str:
    return instruction_sets()[_selected]


def select_instruction_set(name: str) -> None:
    """Each set has its own weight layout, so weights that were packed before a change are invalid."""
    global _selected
    _selected = instruction_sets().index(name)
    _library().jaxspec_select_instruction_set(_selected)


def set_threads(count: int) -> None:
    _library().jaxspec_set_threads(count)


@functools.cache
def set_expert_fetcher(fetch: Callable[[int, list[int], np.ndarray], list[int] | None]) -> object:
    """`fetch` maps a layer's key, its chosen experts and their inputs to each one's three addresses; None on failure.

    The cache keeps the returned function pointer alive.
    """

    @ctypes.CFUNCTYPE(c_bool, c_int, POINTER(c_int), c_int, POINTER(c_float), c_int, c_int, POINTER(c_void_p))
    def pointer(key: int, experts: Any, count: int, normed: Any, rows: int, pitch: int, matrices: Any) -> bool:
        addresses = fetch(key, experts[:count], np.ctypeslib.as_array(normed, (rows, pitch)))
        for index, address in enumerate(addresses or ()):
            matrices[index] = address
        return addresses is not None

    _library().jaxspec_set_expert_fetcher(pointer)
    return pointer


def packed_row_bytes(type: str, columns: int) -> int:
    """As in the file, or up to 6% more for some types with a codebook."""
    return _library().jaxspec_packed_row_bytes(weight_types().index(type), columns)


@functools.cache
def _hand_over_codebook(type: str) -> None:
    entries = codebook(type).entries
    _library().jaxspec_set_codebook(weight_types().index(type), entries.ctypes.data, *entries.shape)


def repack(type: str, stored: np.ndarray, columns: int, packed: np.ndarray) -> None:
    """Interleaves whole panels of stored rows into `packed`, which has `packed_row_bytes` for each."""
    stored = np.ascontiguousarray(stored)
    assert packed.nbytes == len(stored) * packed_row_bytes(type, columns) and packed.flags.c_contiguous
    if type in CODEBOOK_TYPES:
        _hand_over_codebook(type)
    _library().jaxspec_repack(weight_types().index(type), stored.ctypes.data, len(stored), columns, packed.ctypes.data)


def quantize(type: str, values: np.ndarray) -> np.ndarray:
    """Float rows as rows of Q8_0, Q5_0 or Q4_0 blocks."""
    values = np.ascontiguousarray(values, np.float32)
    stored = np.empty((len(values), values.shape[1] // 32 * {"Q8_0": 34, "Q5_0": 22, "Q4_0": 18}[type]), np.uint8)
    _library().jaxspec_quantize(weight_types().index(type), values.ctypes.data, values.size // 32, stored.ctypes.data)
    return stored


def read_bandwidth(size: int = 1 << 30, repeats: int = 7) -> float:
    """Bytes a second at which the kernels' threads read a buffer far larger than any cache: the median."""
    buffer = allocate(size)
    buffer.fill(1)
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        _library().jaxspec_read_all(buffer.ctypes.data, size)
        seconds.append(time.perf_counter() - start)
    return size / float(np.median(seconds))


def peak_products(floats: bool, repeats: int = 7) -> float:
    """Multiply-adds a second, of 8-bit integers or of floats, that the kernels' threads reach: the median."""
    rates = []
    for _ in range(repeats):
        start = time.perf_counter()
        products = _library().jaxspec_spin(floats, 16, 1 << 16)
        rates.append(products / (time.perf_counter() - start))
    return float(np.median(rates))


def work_done() -> np.ndarray:
    """The bytes, 8-bit multiply-adds and float multiply-adds that this process's matmuls and attention have needed."""
    counts = (c_int64 * 3)()
    _library().jaxspec_work_done(counts)
    return np.array(counts)


@contextlib.contextmanager
def profile() -> Iterator[dict[str, float]]:
    """On exit, the dictionary holds the seconds spent inside each op."""
    seconds: dict[str, float] = {}
    _library().jaxspec_start_profile()
    try:
        yield seconds
    finally:
        for line in _library().jaxspec_stop_profile().decode().splitlines():
            label, total = line.split("\t")
            seconds[label] = float(total)


@contextlib.contextmanager
def task_times() -> Iterator[list[np.ndarray]]:
    """Runs on one thread what was divided for many. On exit, the list has each job's tasks' seconds."""
    jobs: list[np.ndarray] = []
    _library().jaxspec_time_tasks(None)
    try:
        yield jobs
    finally:
        count = _library().jaxspec_time_tasks(ctypes.byref(start := POINTER(c_float)()))
        times = np.array(start[:count])
        jobs += [job[job >= 0] for job in np.split(times, np.flatnonzero(times < 0) + 1)[:-1]]
