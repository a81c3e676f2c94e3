"""The rows of a prompt that hold images, and what a pass over some of them is given."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxspec.models.cache import CacheKind


class Tile(NamedTuple):
    """What the encoder reads at once: an image, or a part of one."""

    key: bytes  # It stands for the pixels and for the encoder.
    lines: int
    columns: int
    embeddings: Callable[[], Float[np.ndarray, "tokens width"]]

    @property
    def size(self) -> int:
        return self.lines * self.columns


@dataclasses.dataclass(frozen=True)
class ImageRows:
    tiles: Mapping[int, Tile]  # By their first position, in order.
    has_grid: bool
    sees_ahead: tuple[CacheKind, ...]

    @property
    def shift(self) -> int:
        """What RoPE adds to the positions after the last image. On a grid, a tile takes only its longer side."""
        return sum(max(each.lines, each.columns) - each.size for each in self.tiles.values()) if self.has_grid else 0

    def chunk(self, start: int, end: int) -> tuple[int, tuple[CacheKind, ...]]:
        """Where a pass from `start` ends, and which of its layers see ahead. Such a pass has the rest of one tile."""
        for first, tile in self.tiles.items() if self.sees_ahead else ():
            if start < first + tile.size:
                return (first + tile.size, self.sees_ahead) if start >= first else (min(end, first), ())
        return end, ()

    def inputs(
        self, start: int, end: int, shape: tuple[int, int]
    ) -> tuple[Float[np.ndarray, "rows width"], np.ndarray, Int[np.ndarray, "rows 3"]]:
        """The embeddings, the rows that have one, and each row's time, line and column."""
        embeddings, is_image = np.zeros(shape, np.float32), np.zeros(shape[0], bool)
        positions = start + np.arange(shape[0], dtype=np.int32)
        places, shift = np.repeat(positions[:, None], 3, axis=1), 0
        for first, tile in self.tiles.items():
            within = (positions >= first) & (positions < min(first + tile.size, end))
            if len(own := positions[within] - first):
                embeddings[within], is_image[within] = tile.embeddings()[own], True
                places[within] = first + shift + np.stack([0 * own, *np.divmod(own, tile.columns)], axis=1)
            shift += (step := max(tile.lines, tile.columns) - tile.size)
            places[positions >= first + tile.size] += step
        return embeddings, is_image, places
