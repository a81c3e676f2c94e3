"""A model's image encoder in use. Its headers are read with the first image, and its weights when one is encoded."""

import collections
import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxspec.checkpoints import Checkpoint, fingerprint
from jaxspec.checkpoints.checkpoint import held_versions
from jaxspec.checkpoints.encoders import encoder_files, load_encoder, no_encoder
from jaxspec.engine.image_rows import ImageRows, Tile
from jaxspec.engine.prompt import digest
from jaxspec.models.modules import flatten
from jaxspec.models.vision.encoder import Cut
from jaxspec.ops.matrix import FLOAT_TYPES
from jaxspec.prepare import prepare
from jaxspec.text.images import MARK, Image

if TYPE_CHECKING:
    from jaxspec.engine.loading.model import OpenedModel

_KEPT_BYTES = 128 * 2**20  # Of embeddings. A prompt may resume inside an image, or have it after another start.


def open_vision(model: "OpenedModel", may_fetch: bool) -> "Vision":
    if not model.opened_vision:
        checkpoint = model.source.checkpoint
        if not (files := encoder_files(checkpoint, model.options.mmproj, may_fetch)):
            raise no_encoder(checkpoint)
        model.opened_vision.append(Vision(model, files))
    return model.opened_vision[0]


class Vision:
    def __init__(self, model: "OpenedModel", files: Checkpoint) -> None:
        checkpoint, target = model.source.checkpoint, model.target
        # Beside quantised text weights, eight bits lose little more, and are several times as fast.
        is_exact = not model.source.quantize and all(each.type in FLOAT_TYPES for each in checkpoint.tensors.values())
        loaded = load_encoder(files, checkpoint, target.width)
        self._prepared = prepare(loaded, target.ops, None if is_exact else "Q8_0")
        self._encoder, self._device = self._prepared.module, model.device
        self._cache_type = "f32" if model.options.kv_type == "f32" else "f16"
        self._identity = digest(held_versions(files.tensors.values()), fingerprint(files), self._encoder.config)
        self._placeholder = model.tokenizer.added_id(self._encoder.placeholder) or 0
        self._has_grid, self._sees_ahead = target.has_grid_positions, self._encoder.sees_ahead(target)
        self.trims_texts = self._encoder.trims_texts
        self._kept: collections.OrderedDict[bytes, np.ndarray] = collections.OrderedDict()
        self._last_resized: tuple[Any, Any] = None, None

    def spell(
        self, text: str, images: Mapping[str, Image], salt: str | bytes, encode: Callable[[str], list[int]]
    ) -> tuple[list[int], ImageRows]:
        """The ids of a prompt whose images are marks. `encode` is given each stretch of text, in order."""
        encoder, parts = self._encoder, list[Any]()
        mark = f"(?:{encoder.dropped_before})?{MARK}({'|'.join(images)}){MARK}"
        for number, piece in enumerate(re.split(mark, text)):
            spelt = encoder.layout(images[piece].size) if number % 2 else [piece]
            parts += [each if isinstance(each, str) else self._tile(images[piece], each, salt) for each in spelt]
        ids, tiles = list[int](), {}
        for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
            if is_text:
                ids += encode("".join(run))
            for tile in () if is_text else run:
                tiles[len(ids)] = tile
                ids += [self._placeholder] * tile.size
        return ids, ImageRows(tiles, self._has_grid, self._sees_ahead)

    def _tile(self, image: Image, cut: Cut, salt: str | bytes) -> Tile:
        (left, top, right, bottom), side = cut.box, self._encoder.config.token_side
        key = digest(self._identity, image.digest, cut)
        return Tile(key, (bottom - top) // side, (right - left) // side, lambda: self._embeddings(image, cut, salt))

    def _embeddings(self, image: Image, cut: Cut, salt: str | bytes) -> np.ndarray:
        """Kept by pixels, since screenshots have equal tiles, and by salt, since a quick answer tells what was seen."""
        pixels = np.asarray(self._resized(image, cut.sizes).crop(cut.box))
        key = digest(salt, pixels.shape, hashlib.sha256(pixels.tobytes()).digest())
        if key not in self._kept:
            self._kept[key] = self._encode(pixels)
        self._kept.move_to_end(key)
        while len(self._kept) > 1 and sum(each.nbytes for each in self._kept.values()) > _KEPT_BYTES:
            self._kept.popitem(last=False)
        return self._kept[key]

    def _resized(self, image: Image, sizes: tuple[tuple[int, int], ...]) -> Any:
        """An image's tiles come one after another, and share this."""
        import PIL.Image

        if self._last_resized[0] != (image.digest, sizes):
            larger = self._resized(image, sizes[:-1]) if len(sizes) > 1 else image.pixels()
            filter = PIL.Image.Resampling[self._encoder.resampling]
            self._last_resized = (image.digest, sizes), larger.resize(sizes[-1], filter)
        return self._last_resized[1]

    def _encode(self, pixels: np.ndarray) -> np.ndarray:
        patch, merge = self._encoder.config.patch_size, self._encoder.config.merge
        lines, columns = (size // patch // merge for size in pixels.shape[:2])
        by_token = pixels.reshape(lines, merge, patch, columns, merge, patch, 3).transpose(0, 3, 1, 4, 6, 2, 5)
        places = np.indices((lines * merge, columns * merge), np.int32).reshape(2, lines, merge, columns, merge)
        parts = (
            by_token.reshape(-1, 3 * patch**2) / np.float32(127.5) - 1,
            places.transpose(1, 3, 2, 4, 0).reshape(-1, 2),
        )
        tokens = lines * columns
        spare = -tokens % max(64, 1 << max(tokens.bit_length() - 2, 0)) * merge**2  # Each size is a program to compile.
        with jax.default_device(self._device):
            encoded = self._run(*(np.pad(part, ((0, spare), (0, 0))) for part in parts), np.int32(len(parts[0])))
        return np.array(np.asarray(encoded)[:tokens])

    @functools.cached_property
    def _run(self) -> Callable[..., jax.Array]:
        weights, with_weights = flatten(self._prepared.read())

        def encode(held: Any, patches: jax.Array, places: jax.Array, count: jax.Array) -> jax.Array:
            return with_weights(held)(patches, places, count, self._cache_type)

        return functools.partial(jax.jit(encode), weights)
