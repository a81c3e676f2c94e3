"""A model as the user gave it: first opened, which checks it by its headers alone, and then loaded."""

import dataclasses
import functools
import hashlib
import os
import secrets
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax

from jaxspec import cpu_kernels
from jaxspec.checkpoints import Checkpoint, fingerprint, open_checkpoint
from jaxspec.checkpoints.checkpoint import held_versions
from jaxspec.checkpoints.floats import as_checkpoint
from jaxspec.checkpoints.loading import load_target
from jaxspec.checkpoints.parameters import Loaded
from jaxspec.checkpoints.read_ahead import bytes_read_ahead
from jaxspec.checkpoints.rope_changes import with_rope_changes
from jaxspec.checkpoints.sources import open_tokenizer_files, require_runnable, require_target
from jaxspec.engine.loading import devices
from jaxspec.engine.options import ModelOptions, size_in_bytes
from jaxspec.engine.programs.placement import Placement
from jaxspec.engine.programs.program_store import sources_digest
from jaxspec.errors import INVALID_VALUE, InputError, named, notices
from jaxspec.models.modules import weight_bytes
from jaxspec.models.target import Target
from jaxspec.ops.expert_store import ExpertStore
from jaxspec.ops.interface import CacheFormat, Ops
from jaxspec.ops.selection import choose_ops, why_not_native
from jaxspec.prepare import OnRead, Prepared, prepare
from jaxspec.prepare.sharding import WHOLE, Shard
from jaxspec.text.tokens.tokenizer import Tokenizer, load_tokenizer
from jaxspec.text.tokens.vocabulary import Vocabulary

if TYPE_CHECKING:
    from jaxspec.checkpoints.lora import Adapter
    from jaxspec.engine.loading.vision import Vision

ModelName = str | os.PathLike[str] | Target
TokenizerName = str | os.PathLike[str] | Tokenizer

_MOST_PADDING, _PADDING_SHARE = 256, 0.02  # An embedding may have so many rows that no token uses, or this share.


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """A model's files, or the parameters of a module in memory, with what the user changes about them."""

    checkpoint: Checkpoint
    quantize: str | None = None
    load_module: Callable[[], Loaded[Target]] | None = None  # For one in memory.
    adapter: "Adapter | None" = None
    context: int | None = None  # The most positions that a text will have, if the user has set that.

    @functools.cached_property
    def identity(self) -> str:
        """Tells these weights and settings from any others. For files, it is the same in a later process."""
        checkpoint, adapter = self.checkpoint, self.adapter and self.adapter.identity
        if not (versions := held_versions(checkpoint.tensors.values())):
            return secrets.token_hex()
        settings = {key: value for key, value in checkpoint.config.items() if not key.startswith("tokenizer.")}
        described = versions, fingerprint(checkpoint), settings, self.quantize, adapter
        return hashlib.sha256(repr(described).encode()).hexdigest()

    @property
    def file_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.checkpoint.tensors.values())

    def load(self) -> Loaded[Target]:
        loaded = self.load_module() if self.load_module else load_target(self.checkpoint)
        if self.context:
            loaded.module.limit_context(self.context)
        return self.adapter.merged(loaded, self.checkpoint) if self.adapter else loaded

    def prepare(self, ops: Ops, shard: Shard = WHOLE, store: ExpertStore | None = None) -> Prepared[Target]:
        """This finds a bad file before anything large is read."""
        return prepare(self.load(), ops, self.quantize, shard, store)

    def shapes(self, ops: Ops, shard: Shard = WHOLE) -> Target:
        return self.prepare(ops, shard).module

    def read(self, ops: Ops, on_read: OnRead = lambda count: None) -> Target:
        return self.prepare(ops).read(on_read)


@dataclasses.dataclass(frozen=True)
class OpenedModel:
    """A target with its tokenizer and its devices. The target has one device's shapes, and no weights."""

    source: ModelSource
    prepared: Prepared[Target]
    tokenizer: Tokenizer
    options: ModelOptions
    placement: Placement
    store: ExpertStore | None = None
    described: set[tuple[str, str]] = dataclasses.field(default_factory=set)  # Heads that the user was told of.
    opened_vision: list["Vision"] = dataclasses.field(default_factory=list)  # Empty until an image comes.

    @property
    def target(self) -> Target:
        return self.prepared.module

    @property
    def device(self) -> jax.Device:
        return self.placement.device

    @property
    def shard(self) -> Shard:
        return Shard(0, self.placement.count)

    @functools.cached_property
    def weight_bytes(self) -> int:
        """The bytes of the weights on one device."""
        return weight_bytes(self.target) + (self.host_bytes if self.device.platform == "cpu" else 0)

    @property
    def unread_bytes(self) -> int:
        """Those of them that have yet to take up memory."""
        return self.weight_bytes - (bytes_read_ahead(self.source.checkpoint) if self.device.platform == "cpu" else 0)

    @property
    def host_bytes(self) -> int:
        """The bytes of the experts that are kept apart, in host memory."""
        return self.store.budget or sum(self.store.layer_bytes) if self.store else 0

    @property
    def free_bytes(self) -> int:
        """Of one device's memory, now."""
        if self.options.memory is None:
            return devices.free_memory(self.device)
        held = devices.held_memory(self.device)
        return max(size_in_bytes("memory", self.options.memory) - held, 0)

    @property
    def kernels(self) -> str:
        return cpu_kernels.instruction_set() if self.target.ops.name == "native" else self.device.device_kind

    @functools.cached_property
    def identity(self) -> str:
        """All that the keys and values of a text depend on, beside the text."""
        options, ops = self.options, self.target.ops
        # Phi chooses its RoPE by the context.
        ropes = dict.fromkeys(getattr(block.mixer, "rope", None) for block in self.target.blocks)
        arithmetic = sources_digest(), ops.name, self.kernels, self.placement.count, bool(self.store), list(ropes)
        return repr((self.source.identity, arithmetic, options.kv_type, options.kv_rotation))

    def shapes_for(self, ops: Ops) -> Target:
        return self.source.prepare(ops, self.shard, self.store and ExpertStore(self.store.budget)).module

    def read(self, on_read: OnRead) -> "LoadedModel":
        store = self.store and ExpertStore(self.store.budget)  # A new one, since it will hold weights.

        def read_part(shard: Shard) -> Target:
            is_prepared = shard == self.shard and not store
            return (self.prepared if is_prepared else self.source.prepare(self.target.ops, shard, store)).read(on_read)

        _ = self.source.identity  # It samples the files, which the user is free to overwrite after this.
        target = Prepared(self.placement.build(read_part))
        if store:
            store.open(on_read)
        return LoadedModel(
            self.source, target, self.tokenizer, self.options, self.placement, store, self.described, self.opened_vision
        )


@dataclasses.dataclass(frozen=True)
class LoadedModel(OpenedModel):
    """One whose target has its weights, on all its devices. Engines with different drafters share it."""

    store_lock: Any = dataclasses.field(default_factory=threading.RLock)  # A store serves one pass at a time.

    @property
    def unread_bytes(self) -> int:
        return 0

    def read(self, on_read: OnRead) -> "LoadedModel":
        return self


def open_model(
    model: ModelName | Checkpoint, quantize: str, vet: Callable[[Checkpoint], None] = require_runnable
) -> ModelSource:
    """`vet` may refuse a model on the Hub by its headers, before it is downloaded."""
    type = None if quantize == "none" else quantize.upper()
    if isinstance(model, Checkpoint):
        return ModelSource(model, type)
    if isinstance(model, Target):
        checkpoint, load = as_checkpoint(model)
        return ModelSource(checkpoint, type, load)
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"The model is {model!r:.80}. Give a .gguf file, a folder, owner/repo, or one of jaxspec's model modules."
        )
    return ModelSource(open_checkpoint(model, vet), type)


def open_adapted_model(model: ModelName | Checkpoint, quantize: str, lora: str | os.PathLike[str]) -> ModelSource:
    from jaxspec.checkpoints.lora import open_adapter

    adapter = open_adapter(lora)

    def vet(checkpoint: Checkpoint) -> None:
        adapter.merged(load_target(checkpoint), checkpoint)

    return dataclasses.replace(open_model(model, quantize, vet), adapter=adapter)


def open_target(
    model: ModelName | Checkpoint, options: ModelOptions, tokenizer: TokenizerName | None = None
) -> OpenedModel:
    """`tokenizer` takes the place of the model's own."""
    if options.rope_changes:
        model = with_rope_changes(open_model(model, "none", require_target).checkpoint, options.rope_changes)
    if options.lora:
        source = open_adapted_model(model, options.quantize, options.lora)
    else:
        source = open_model(model, options.quantize, require_target)
    opened = _placed(dataclasses.replace(source, context=options.context), options, tokenizer)
    if options.mmproj is not None:  # A wrong file is refused now.
        from jaxspec.engine.loading.vision import open_vision

        open_vision(opened, may_fetch=True)
    return opened


def _placed(source: ModelSource, options: ModelOptions, tokenizer: TokenizerName | None) -> OpenedModel:
    placement = devices.place(options, source.checkpoint)
    ops, shard = choose_ops(options.backend, placement.device.platform), Shard(0, placement.count)
    store = ExpertStore(options.expert_bytes) if options.expert_memory or options.cpu_moe else None
    prepared = source.prepare(ops, shard, store)
    if devices.is_on_trial(placement.device):
        from jaxspec.engine.loading import device_trial

        try:
            ops = device_trial.proven_ops(
                prepared.module, CacheFormat(options.kv_type, options.kv_rotation), placement.device
            )
        except device_trial.UnfitDevice as error:
            if options.device != "auto" or options.backend != "auto" or placement.count > 1:
                raise
            notices.warning("Using the CPU. %s", error.cause)
            return _placed(source, dataclasses.replace(options, device="cpu"), tokenizer)
        if ops != prepared.module.ops:
            store = store and ExpertStore(store.budget)
            prepared = source.prepare(ops, shard, store)
    if store:
        _require_usable(store, source.checkpoint.name)
        if store.budget and store.budget >= sum(store.layer_bytes):
            store.budget = None
        if store.budget is None and ops.name == "native":  # They are all in host memory anyway.
            store, prepared = None, source.prepare(ops, shard)
    source, opened = _with_tokenizer(source, prepared.module, tokenizer)
    if options.chat_template is not None:
        opened = opened.with_chat_template(options.chat_template)
    return OpenedModel(source, prepared, opened, options, placement, store)


def _with_tokenizer(source: ModelSource, target: Target, given: TokenizerName | None) -> tuple[ModelSource, Tokenizer]:
    """A module also takes the sampler settings that are stated beside the given tokenizer."""
    checkpoint, size = source.checkpoint, target.vocabulary_size
    if given is None and (checkpoint.format == "gguf" or checkpoint.folder):
        return source, load_tokenizer(checkpoint)
    if given is None:  # It takes token ids only.
        return source, Tokenizer(Vocabulary(None, size, None, frozenset()), checkpoint.name)
    if isinstance(given, Tokenizer):
        tokenizer = given
    else:
        files = open_tokenizer_files(given)
        tokenizer = load_tokenizer(files)
        defaults = checkpoint.sampling_defaults or files.sampling_defaults
        suppressed = checkpoint.suppressed_tokens or files.suppressed_tokens
        checkpoint = dataclasses.replace(checkpoint, sampling_defaults=defaults, suppressed_tokens=suppressed)
        source = dataclasses.replace(source, checkpoint=checkpoint)
    require_same_vocabulary(tokenizer, size, checkpoint.name)
    return source, tokenizer


def require_same_vocabulary(tokenizer: Tokenizer, size: int, name: str) -> None:
    if not tokenizer.size <= size <= tokenizer.size + max(_MOST_PADDING, _PADDING_SHARE * size):
        raise InputError(
            f"The tokenizer has {tokenizer.size:,} tokens, and the vocabulary of {name} has {size:,}. "
            f"Give the tokenizer that the model was made for, or build the model with vocab_size={tokenizer.size}.",
            "tokenizer",
            INVALID_VALUE,
        )


def _require_usable(store: ExpertStore, name: str) -> None:
    if not store.layer_bytes:
        raise InputError(
            f"{named('expert_memory')} and {named('cpu_moe')} are for a mixture of experts, and {name} is dense. "
            "Leave them out."
        )
    if obstacle := why_not_native("cpu"):
        raise InputError(f"Experts in host memory cannot run: {obstacle}.")
    if store.budget is not None and store.budget < (least := max(store.layer_bytes)):
        raise InputError(
            f"{named('expert_memory')} is {store.budget / 1e6:,.1f} MB, and a prompt needs all experts of one layer at "
            f"once. Give at least {-(-least // 10**5) / 10:.1f}MB."
        )
