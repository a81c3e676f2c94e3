"""Moves GGUF's blocks into planes, on the host.

Blocks are held as [bytes, blocks, outputs], so that NumPy's inner loops run along the outputs, and are long.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jaxtyping import UInt8

from jaxspec import cpu_kernels
from jaxspec.pallas_kernels.layout import STEP, Layout, Plane

Parts = dict[str, np.ndarray]  # Unsigned integers [count in a block, blocks, outputs], by the layout's names.


def _fields(bytes: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Splits bytes into fields. Each `run` bytes give all their lowest fields first, then the next lowest."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8).reshape(-1, 1, 1, 1)
    return (bytes.reshape(-1, 1, run, *bytes.shape[1:]) >> shifts & 2**bits - 1).reshape(-1, *bytes.shape[1:])


def _half(block: np.ndarray, at: int) -> np.ndarray:
    return (block[at] | block[at + 1].astype(np.uint16) << 8)[None]


def _small(block: np.ndarray, has_offset: bool = False) -> Parts:
    """Blocks of 32 that end in their nibbles. Any bytes between those and the floats are fifth bits."""
    parts = {"factor": _half(block, 0), "low": _fields(block[-16:], 4, 16)}
    if has_offset:
        parts["offset"] = _half(block, 2)
    if len(fifth := block[2 + 2 * has_offset : -16]):
        parts["high"] = _fields(fifth, 1, 1)
    return parts


def _subtracted(block: np.ndarray, at: int) -> Parts:
    """The K types subtract their minima, so the offset changes sign."""
    return {"factor": _half(block, at), "offset": _half(block, at + 2) ^ 0x8000}


def _q2_k(block: np.ndarray) -> Parts:
    return _subtracted(block, 80) | {
        "scale": block[:16] & 15,
        "minimum": block[:16] >> 4,
        "low": _fields(block[16:80], 2, 32),
    }


def _q3_k(block: np.ndarray) -> Parts:
    scales = _fields(block[96:104], 4, 8) | _fields(block[104:108], 2, 4) << 4
    return {
        "factor": _half(block, 108),
        "scale": scales,
        "low": _fields(block[32:96], 2, 32),
        "high": _fields(block[:32], 1, 32),
    }


def _q4_k(block: np.ndarray) -> Parts:
    first, second, last = block[4:8], block[8:12], block[12:16]
    scales = np.concatenate([first & 63, last & 15 | first >> 6 << 4])
    minima = np.concatenate([second & 63, last >> 4 | second >> 6 << 4])
    return _subtracted(block, 0) | {"scale": scales, "minimum": minima, "low": _fields(block[-128:], 4, 32)}


def _q6_k(block: np.ndarray) -> Parts:
    codes = {"low": _fields(block[:128], 4, 64), "high": _fields(block[128:192], 2, 32)}
    return codes | {"factor": _half(block, 208), "scale": block[192:208] ^ 128}


def _iq4_xs(block: np.ndarray) -> Parts:
    scales = _fields(block[4:8], 4, 1) | _fields(block[2:4], 2, 1) << 4
    return {"factor": _half(block, 0), "scale": scales, "low": _fields(block[8:], 4, 16)}


_PARSERS: dict[str, Callable[[np.ndarray], Parts]] = {
    "Q8_0": lambda block: {"factor": _half(block, 0), "low": block[2:] ^ 128},
    "Q4_0": _small,
    "Q4_1": lambda block: _small(block, has_offset=True),
    "Q5_0": _small,
    "Q5_1": lambda block: _small(block, has_offset=True),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": lambda block: _q4_k(block) | {"high": _fields(block[16:48], 1, 32)},
    "Q6_K": _q6_k,
    "IQ4_NL": _small,
    "IQ4_XS": _iq4_xs,
    "MXFP4": lambda block: {"factor": block[:1], "low": _fields(block[1:], 4, 16)},
}


def _fill(layout: Layout, plane: Plane, parts: Parts, out: np.ndarray) -> None:
    """ORs a plane's fields into `out`, which is unsigned."""
    names = {name for name, _ in plane.places}
    in_order = {name: parts[name].swapaxes(0, 1).reshape(-1, *out.shape[1:]) for name in names}
    for (name, group), place in plane.places.items():
        each_step = layout.groups if (name, 1) in plane.places else 1
        values = in_order[name][group::each_step].astype(out.dtype)
        values <<= place.shift
        out[place.word :: plane.words][: len(values)] |= values


def pack(
    layout: Layout, outputs: int, pieces: Iterable[tuple[int, UInt8[np.ndarray, "rows bytes"]]]
) -> list[np.ndarray]:
    """The planes of a matrix whose stored rows come in pieces, each with the number of its first row."""
    arrays = [np.zeros(layout.shape_of(plane, outputs), plane.dtype) for plane in layout.planes]
    blocks = layout.inputs // (STEP if layout.format.scale_bits else 32)

    def add(piece: tuple[int, np.ndarray]) -> None:
        first, stored = piece
        parts = _PARSERS[layout.type](np.ascontiguousarray(stored.reshape(len(stored), blocks, -1).T))
        for plane, array in zip(layout.planes, arrays, strict=True):
            words = np.zeros((len(array), plane.lanes, len(stored)), f"uint{plane.word_bits}")
            _fill(layout, plane, parts, words)
            array.swapaxes(plane.output_axis, 2)[..., first : first + len(stored)] = words.view(plane.dtype)

    with ThreadPoolExecutor(cpu_kernels.usable_cores()) as pool:
        list(pool.map(add, pieces))
    return arrays
