"""Hands a checkpoint's tensors to the modules that ask for them, and accounts for every one."""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.models.checkpoints import Checkpoint, StoredTensor
from jaxspec.models.errors import InputError
from jaxspec.models.matrix import FLOAT_TYPES, Matrix, decode
from jaxspec.models.ops.interface import Ops
from jaxspec.models.ops.portable.dequantize import DECODERS

_BUFFERS = re.compile(r"\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)$")


class Weights:
    """Modules ask by transformers' names, which `gguf_names` translates, with `{}` for a layer's number.

    Without `on_read`, which is told of the bytes as they are read, tensors have shapes and no data.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        gguf_names: Mapping[str, str],
        ops: Ops,
        quantize: str | None = None,
        on_read: Callable[[int], None] | None = None,
    ) -> None:
        self.ops = ops
        self.from_gguf = checkpoint.format == "gguf"
        self._checkpoint = checkpoint
        self._gguf_names = gguf_names
        self._quantize = quantize
        self._on_read = on_read
        self._prefix = ""
        self._used: set[str] = set()

    def under(self, name: str) -> "Weights":
        """The same weights, with `name.` put before each name."""
        scoped = copy.copy(self)
        scoped._prefix = f"{self._prefix}{name}."
        return scoped

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self._checkpoint.tensors

    def skip(self, name: str) -> None:
        """Accounts for a tensor that may be there and is not needed."""
        self._used.add(self._stored_name(name))

    def matrix(self, name: str, rows: int, columns: int, transposed: bool = False) -> Matrix:
        """`transposed` says that the file holds [columns, rows]."""
        tensor = self._take(name, (columns, rows) if transposed else (rows, columns))
        reader = (lambda start, stop: self._read(tensor, start, stop)) if self._on_read else None
        matrix = Matrix(tensor.type, tensor.rows, tensor.columns, reader)
        if transposed:
            matrix = matrix.transposed()
        packs = self._quantize and matrix.type in FLOAT_TYPES and columns % 32 == 0
        return matrix.quantized(self._quantize) if self._quantize and packs else matrix

    def values(self, name: str, *shape: int) -> np.ndarray:
        """A small tensor as float32 on the host. It is read even where the others have no data."""
        tensor = self._take(name, shape)
        return decode(tensor.type, self._read(tensor, 0, tensor.rows)).reshape(shape)

    def array(self, values: np.ndarray) -> Any:
        """Host values on the device, or their shape where tensors have no data."""
        return jax.device_put(values) if self._on_read else jax.ShapeDtypeStruct(values.shape, jnp.float32)

    def require_all_used(self) -> None:
        unused = sorted(name for name in self._checkpoint.tensors.keys() - self._used if not _BUFFERS.search(name))
        if unused:
            raise InputError(
                f"{self._checkpoint.name} has tensors that its architecture does not explain: {', '.join(unused[:4])}"
                f"{f' and {len(unused) - 4} more' if len(unused) > 4 else ''}. Running without them would give wrong "
                "text. Use a file of the unmodified architecture."
            )

    def _stored_name(self, name: str) -> str:
        name = self._prefix + name
        if not self.from_gguf:  # GPT-2 is published both with and without this prefix.
            return name if name in self._checkpoint.tensors else name.removeprefix("transformer.")
        stem, suffix = re.fullmatch(r"(.*?)(\.weight|\.bias|)", name).groups()  # type: ignore[union-attr]
        layer = re.findall(r"\.(\d+)\.", stem)
        return self._gguf_names.get(re.sub(r"\.\d+\.", ".{}.", stem), stem).format(*layer) + suffix

    def _take(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        name, source = self._stored_name(name), self._checkpoint.name
        tensor = self._checkpoint.tensors.get(name)
        if tensor is None:
            raise InputError(f"{source} lacks the tensor {name}. Download or convert the model again.")
        if tensor.shape != shape:
            raise InputError(
                f"The tensor {name} of {source} has shape {tensor.shape}, but its settings call for {shape}. "
                "Download or convert the model again."
            )
        if tensor.type not in FLOAT_TYPES and tensor.type not in DECODERS:
            raise InputError(
                f"The tensor {name} of {source} has type {tensor.type}. Use a file whose tensors are "
                f"{', '.join((*FLOAT_TYPES, *DECODERS))}, such as a Q4_K_M or Q8_0 GGUF."
            )
        self._used.add(name)
        return tensor

    def _read(self, tensor: StoredTensor, start: int, stop: int) -> np.ndarray:
        stored = tensor.read(start, stop)
        if self._on_read:
            self._on_read(stored.nbytes)
        return stored
