"""Finds a checkpoint's tensors by transformers' names, checks their shapes and types, and accounts for every one."""

import dataclasses
import functools
import re
from collections.abc import Collection, Mapping

import numpy as np

from jaxspec.checkpoints import Checkpoint, StoredTensor
from jaxspec.checkpoints.read_ahead import take_packed
from jaxspec.checkpoints.safetensors_folder import weight_schemes
from jaxspec.checkpoints.settings import Settings
from jaxspec.checkpoints.stored import fp8_matrix, mxfp4_matrix, plain_matrix
from jaxspec.errors import InputError
from jaxspec.models.gguf_table import GgufTable
from jaxspec.ops.matrix import FLOAT_TYPES, Matrix, decode, not_finite
from jaxspec.ops.portable.dequantize import DECODERS
from jaxspec.ops.tensor_types import row_bytes

# No kernel runs these, but the gguf package decodes them.
REPACKED_TYPES = ("NVFP4",)
_GGUF_TYPES = (*FLOAT_TYPES, *DECODERS, *REPACKED_TYPES)
_FP8 = "F8_E4M3"
_BUFFERS = re.compile(r"\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)$")
# These are for engines that round activations, or the cache, to the weights' own few bits.
_ACTIVATION_SCALES = re.compile(r"\.(input_scale|activation_scale|self_attn\.(\w+\.)?(q|k|v|kv|prob)_scale)$")


class TensorReader:
    def __init__(self, checkpoint: Checkpoint, gguf: GgufTable, spellings: Mapping[str, str] | None = None) -> None:
        """`spellings` maps parts of names to other spellings, each of which is used if the file has it anywhere."""
        self.checkpoint, self.gguf, self.from_gguf = checkpoint, gguf, checkpoint.format == "gguf"
        self.fp8_values = 0  # How many weights are read as F16, at twice their size.
        self._spellings = {
            ours: theirs
            for ours, theirs in (spellings or {}).items()
            if any(theirs in name for name in checkpoint.tensors)
        }
        self._used: set[str] = set()

    def has(self, name: str) -> bool:
        return self._stored_name(name) in self.checkpoint.tensors

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(name).shape

    def skip(self, *names: str) -> None:
        """Accounts for tensors that may be there and are not needed."""
        self._used.update(map(self._stored_name, names))

    def skip_starting(self, *prefixes: str) -> None:
        """Accounts for all tensors whose names, as the file spells them, start so."""
        self._used.update(name for name in self.checkpoint.tensors if name.startswith(prefixes))

    def skip_other_modalities(self) -> None:
        """Where the text model has a prefix of its own, all else is for images and sound."""
        for prefix in "language_model.", "text_model.":
            if any(prefix in name for name in self.checkpoint.tensors):
                self._used.update(name for name in self.checkpoint.tensors if prefix not in name)

    def matrix(self, name: str, *shape: int) -> Matrix:
        """The tensor, unread, in its own type, with leading axes as rows. FP8 comes as F16, `name_blocks` as MXFP4."""
        if not self.from_gguf and not self.has(name) and self.has(f"{name}_blocks"):
            groups = (*shape[:-1], row_bytes("MXFP4", shape[-1]) // 17)
            blocks = self._take(f"{name}_blocks", (*groups, 16), ("U8",))
            return mxfp4_matrix(blocks, self._take(f"{name}_scales", groups, ("U8",)))
        if not self.from_gguf and len(shape) == 2 and self._find(name).type == _FP8:
            return self._fp8(name, *shape)
        tensor = self._take(name, shape)
        scale = tensor.name.removesuffix("weight") + "scale"
        if self.from_gguf and scale in self.checkpoint.tensors and not self.gguf.names_a_parameter(scale):
            return self._scaled(tensor)
        packed_ahead = functools.partial(take_packed, self.checkpoint, tensor.name)
        return dataclasses.replace(plain_matrix(tensor), packed_ahead=packed_ahead)

    def values(self, name: str, *shape: int) -> np.ndarray:
        """A small tensor, read now, as float32."""
        tensor = self._take(name, shape)
        values = decode(tensor.type, tensor.read()).reshape(shape)
        if np.isnan(values).any():
            raise not_finite(f"The tensor {tensor.name} of {self.checkpoint.name}")
        return values

    def integers(self, name: str, count: int) -> np.ndarray:
        """A vector of whole numbers, read now, as int64."""
        tensor = self._take(name, (count,), ("I64", "I32"))
        return tensor.read().view(np.int64 if tensor.type == "I64" else np.int32)[0].astype(np.int64)

    def require_all_used(self) -> None:
        """Refuses a file with tensors that nothing asked for."""
        names = {tensor.name for tensor in self.checkpoint.tensors.values()} - self._used
        unused = sorted(name for name in names if not _BUFFERS.search(name) and not _ACTIVATION_SCALES.search(name))
        if unused:
            raise InputError(
                f"{self.checkpoint.name} has tensors that its architecture does not explain: {', '.join(unused[:4])}"
                f"{f' and {len(unused) - 4} more' if len(unused) > 4 else ''}. Running without them would give wrong "
                "text. Use a file of the unmodified architecture."
            )

    def _scaled(self, tensor: StoredTensor) -> Matrix:
        """An NVFP4 matrix has one more factor, or one for each expert."""
        stem, count = tensor.name.removesuffix("weight"), tensor.shape[0] if len(tensor.shape) == 3 else 1
        factors = self.values(f"{stem}scale", count)

        def scale(start: int, rows: np.ndarray) -> np.ndarray:
            return rows * factors[np.arange(start, start + len(rows)) // (tensor.rows // count), None]

        return plain_matrix(tensor).edited(scale)

    def _fp8(self, name: str, rows: int, columns: int) -> Matrix:
        """Its scale is a factor under either name."""
        codes = self._take(name, (rows, columns), (_FP8,))
        scale_name = f"{name}_scale" if self.has(f"{name}_scale") else f"{name}_scale_inv"
        grid = self.shape(scale_name)
        blocks = {(1,) * len(grid): (rows, columns), (rows,): (1, columns), (rows, 1): (1, columns)}
        blocks |= {(-(-rows // height), -(-columns // width)): (height, width) for height, width in self._fp8_blocks}
        if grid not in blocks:
            raise InputError(
                f"The tensor {scale_name} of {self.checkpoint.name} has shape {grid}, which is not one scale for the "
                "matrix, for each row, or for each block that its settings name. Use a GGUF of the model."
            )
        self.fp8_values += rows * columns
        return fp8_matrix(codes, self._take(scale_name, grid, FLOAT_TYPES), blocks[grid])

    @functools.cached_property
    def _fp8_blocks(self) -> list[list[int]]:
        """The heights and widths that the settings name."""
        method = Settings(self.checkpoint.config, self.checkpoint.name).section("quantization_config")
        stated = [method.get("weight_block_size")]
        for scheme in weight_schemes(method.table):
            stated += [
                scheme.get("block_structure"),
                scheme.get("strategy") == "group" and [1, scheme.get("group_size")],
            ]
        for block in filter(None, stated):
            if not isinstance(block, list) or [type(size) is int and 0 < size < 2**31 for size in block] != [True] * 2:
                raise method.updated(weight_block_size=block).invalid("weight_block_size", "two positive whole numbers")
        return list(filter(None, stated))

    def _stored_name(self, name: str) -> str:
        if self.from_gguf:
            return self.gguf.name_of(name)
        for ours, theirs in self._spellings.items():
            name = name.replace(ours, theirs)
        # GPT-2 is published with and without its prefix, and a model with vision nests its text part.
        nested = (name.replace("model.", f"model.{part}.", 1) for part in ("language_model", "text_model"))
        spellings = (name, name.removeprefix("transformer."), *nested, f"language_model.{name}")
        return next((spelling for spelling in spellings if spelling in self.checkpoint.tensors), spellings[1])

    def _find(self, name: str) -> StoredTensor:
        name = self._stored_name(name)
        if name not in self.checkpoint.tensors:
            raise InputError(f"{self.checkpoint.name} lacks the tensor {name}. Download or convert the model again.")
        return self.checkpoint.tensors[name]

    def _take(self, name: str, shape: tuple[int, ...], types: Collection[str] = _GGUF_TYPES) -> StoredTensor:
        tensor, source = self._find(name), self.checkpoint.name
        if tensor.shape != shape:
            raise InputError(
                f"The tensor {tensor.name} of {source} has shape {tensor.shape}, but its settings call for {shape}. "
                "Download or convert the model again."
            )
        if tensor.type not in types:
            raise InputError(
                f"The tensor {tensor.name} of {source} has type {tensor.type}, and must be one of {', '.join(types)}. "
                "Use another file, such as a Q4_K_M or Q8_0 GGUF."
            )
        self._used.add(tensor.name)
        return tensor
