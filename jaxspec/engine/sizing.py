"""Chooses the size of an engine's state: its context, its slots and its KV cache. It goes by shapes alone."""

import contextlib
import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from jaxspec.engine.loading.drafters import DraftSource, abstract_speculator
from jaxspec.engine.loading.model import OpenedModel
from jaxspec.engine.options import DEFAULT_CONTEXT
from jaxspec.engine.programs.compiling import Signature
from jaxspec.engine.programs.state import Capacity, Speculator
from jaxspec.errors import OUT_OF_MEMORY, ContextLengthError, InputError, named, notices
from jaxspec.models.modules import byte_count, weight_bytes
from jaxspec.ops.interface import CacheFormat
from jaxspec.ops.matrix import FLOAT_TYPES

_LEAST_CONTEXT = 512  # A default context shrinks to fit memory, but no further.
_PARALLEL_CONTEXT = 32768  # With `parallel` the state cannot grow later, so its default is longer.
_NATIVE_SLOTS, _PADDED_SLOTS = 8, 4  # Only the native kernels skip an empty slot's rows.
_PREFIXES_PER_SLOT = 4

_POOL_SHARE = 0.7
_PACKED_BITS = {"q8_0": 8.5, "q4_0": 4.5}  # For each weight.
_FILE_BITS = {"Q6_K": 6.6, "Q4_K_M": 4.9, "Q3_K_M": 4.0, "Q2_K": 3.2}
_MOST_DEVICES, _UNEVENNESS = 64, 1.1


class Sizer:
    """The sizing policy of one engine. With `parallel` the state is sized once; otherwise it follows the requests."""

    def __init__(self, model: OpenedModel, signature: Signature, unread_bytes: int) -> None:
        """`unread_bytes` of weights are still to be read, and must fit beside the state."""
        options, limit = model.options, model.target.max_context
        if options.context and options.context > limit:
            message = (
                f"{named('context')} is {options.context:,}, and this model's limit is {limit:,}. Use that or less."
            )
            raise InputError(message, "context")
        self._model, self._signature = model, signature
        context = options.context or min(_PARALLEL_CONTEXT if options.parallel else DEFAULT_CONTEXT, limit)
        format = CacheFormat(options.kv_type, options.kv_rotation)
        # One slot keeps its last prompt, and that with the answer. A cache that cannot be rewound also needs the
        # last user turn.
        stop_count = len(model.tokenizer.stop_ids) or 1
        self._single = Capacity(context, format, stop_count, prefixes=2 if model.target.can_rewind else 3)
        least = options.context or min(_LEAST_CONTEXT, context)
        if options.parallel == "auto":
            self.initial = self._most_slots(context, least, unread_bytes)
        else:
            wanted = self._batched(context, int(options.parallel)) if options.parallel else self._single
            self.initial = self._fitting(wanted, least, unread_bytes)
        self.max_context = self.initial.context if options.parallel or options.context else limit

    def require_room(self, prompt: int, needed: int) -> None:
        """Refuses a prompt after which the longest context has no room for `needed` tokens."""
        if prompt + needed > self.max_context:
            raise self.refusal(prompt, needed)

    def refusal(self, prompt: int, needed: int, is_lower_bound: bool = False) -> ContextLengthError:
        limit = self._model.target.max_context
        remedy = f", or raise {named('context')} (up to {limit:,})" if prompt + needed <= limit else ""
        return ContextLengthError(prompt, self.max_context, f"Shorten the prompt{remedy}.", is_lower_bound)

    def resized(self, current: Capacity, prompt: int, needed: int, wanted: int, texts: int) -> Capacity:
        """A capacity for the prompt and `needed` more tokens; if memory allows, for `wanted` tokens and `texts`."""
        self.require_room(prompt, needed)
        if self._model.options.parallel:
            return current
        context, slots = current.context, self._slots_for(texts)
        if wanted > context:
            context = min(self.max_context, _power_of_two(wanted))
        if (context, slots) == (current.context, current.slots):
            return current
        if slots > 1:
            try:
                return self._fitting(self._batched(context, slots), context)
            except InputError:
                return self.resized(current, prompt, needed, wanted, 1)
        single = dataclasses.replace(self._single, context=current.context)
        if context == current.context:
            return single
        try:
            grown = self._fitting(dataclasses.replace(single, context=context), prompt + needed)
        except InputError as error:
            if prompt + needed > current.context:
                raise ContextLengthError(prompt, current.context, str(error)) from None
            return single
        return grown if grown.context > current.context else single

    def grown(self, current: Capacity) -> Capacity | None:
        """The next size for a text that has filled the context, if memory has room for it beside the present one."""
        longer = dataclasses.replace(current, context=min(self.max_context, _power_of_two(current.context + 1)))
        sizes, free = (dataclasses.replace(longer, pool_tokens=2 * current.pool_tokens), longer), self._free()
        return next((size for size in sizes if state_bytes(self._signature, size) <= free), None)

    def _most_slots(self, context: int, least: int, unread: int) -> Capacity:
        """Slots are given up before the context is, since each may hold large windows or recurrent states."""
        if self._model.target.ops.is_width_invariant:
            return self._with_slots_up_to(_NATIVE_SLOTS, context, least, unread, self._signature)
        # On padded backends the text depends on the number of slots, so no drafter may change that.
        alone = Signature(Speculator(self._model.target, []))
        slots = self._with_slots_up_to(_PADDED_SLOTS, context, least, self._model.unread_bytes, alone).slots
        return self._fitting(self._batched(context, slots), least, unread)

    def _with_slots_up_to(self, slots: int, context: int, least: int, unread: int, signature: Signature) -> Capacity:
        fitting = functools.partial(fitting_capacity, self._model, signature, unread=unread, free=self._free())
        with contextlib.suppress(InputError):
            return fitting(self._batched(context, slots), least=context)
        single = fitting(self._batched(context, 1), least=least)
        while slots > 1:
            with contextlib.suppress(InputError):
                return fitting(self._batched(single.context, slots), least=single.context)
            slots //= 2
        return single

    def _slots_for(self, texts: int) -> int:
        # On padded backends a row's rounding depends on the number of slots, so a batch could change a text.
        return min(_NATIVE_SLOTS, _power_of_two(texts)) if self._model.target.ops.is_width_invariant else 1

    def _batched(self, context: int, slots: int) -> Capacity:
        pool_tokens, prefixes = max(slots, 2) * context, _PREFIXES_PER_SLOT * slots
        return dataclasses.replace(
            self._single, context=context, slots=slots, pool_tokens=pool_tokens, prefixes=prefixes
        )

    def _fitting(self, capacity: Capacity, least: int, unread: int = 0) -> Capacity:
        model, signature = self._model, self._signature
        return fitting_capacity(model, signature, capacity, least=least, unread=unread, free=self._free())

    def _free(self) -> int:
        return int(self._model.placement.agreed(np.float32(self._model.free_bytes)))


class SizedDrafts(NamedTuple):
    """Drafters with their shapes, and the state that fits beside them."""

    drafts: list[DraftSource]
    abstract: Speculator
    signature: Signature
    sizer: Sizer


def _sized(model: OpenedModel, drafts: list[DraftSource]) -> SizedDrafts:
    signature = Signature(abstract := abstract_speculator(model, drafts, model.target))
    unread = sum(map(weight_bytes, abstract.drafters)) + model.unread_bytes
    return SizedDrafts(drafts, abstract, signature, Sizer(model, signature, unread))


def fitting_drafts(model: OpenedModel, drafts: list[DraftSource]) -> SizedDrafts:
    """One that the user did not name goes if it does not fit, or if it would make a short context shorter."""
    optional = next((draft for draft in drafts if draft.is_optional), None)
    if optional is None:
        return _sized(model, drafts)
    try:
        with_it = _sized(model, drafts)
    except InputError:
        with_it = None
    context = with_it.sizer.initial.context if with_it else 0
    if with_it and context >= (model.options.context or min(DEFAULT_CONTEXT, model.target.max_context)):
        return with_it
    without = _sized(model, [draft for draft in drafts if draft is not optional])
    if with_it and context >= without.sizer.initial.context:
        return with_it
    notices.warning("Going on without the drafter %s, since memory has no room for it.", optional.name)
    return without


def _power_of_two(least: int) -> int:
    """Sizes are rounded up, since each has its own compiled programs."""
    return 1 << (least - 1).bit_length()


def state_bytes(signature: Signature, capacity: Capacity) -> int:
    state, snapshot = signature.state_shapes(capacity)
    return byte_count(state) + capacity.prefixes * byte_count(snapshot)


def _smaller(capacity: Capacity, least: int) -> Capacity | None:
    """The shared pool shrinks first, and the longest text only then."""
    if capacity.pool_tokens > capacity.context:
        return dataclasses.replace(
            capacity, pool_tokens=capacity.pool_tokens // 2, prefixes=max(2, capacity.prefixes // 2)
        )
    if capacity.context > least:
        return dataclasses.replace(capacity, context=max(least, capacity.context // 2), pool_tokens=0)
    return None


def fitting_capacity(
    model: OpenedModel, signature: Signature, capacity: Capacity, *, least: int, unread: int, free: int
) -> Capacity:
    """The nearest to `capacity` that fits beside `unread` bytes of weights, with a context of at least `least`."""
    while True:
        state = state_bytes(signature, capacity)
        smaller = _smaller(capacity, least)
        is_spare = capacity.pool_tokens > capacity.context  # Room for several texts is not worth all that is free.
        if unread + state / (_POOL_SHARE if is_spare else 1) <= free:
            return capacity
        if smaller is None:
            fitting = remedies(model, unread, state, free)
            if unread > model.unread_bytes:
                fitting.append(named("draft", "ngram"))
            if capacity.slots > 1:
                fitting.append(f"a lower {named('parallel')}")
            raise InputError(
                f"{model.source.checkpoint.name} needs {(unread + state) / 1e9:.2f} GB with a context of "
                f"{capacity.context:,}, and {free / 1e9:.2f} GB is free. "
                f"Use {', or '.join(fitting) or 'a smaller model, as a GGUF or with ' + named('quantize')}. "
                f"If more can be had, say how much with {named('memory')}.",
                code=OUT_OF_MEMORY,
            )
        capacity = smaller


def remedies(model: OpenedModel, weights: int, state: int, free: int) -> list[str]:
    """Changes of which each, by an estimate, makes so many bytes of weights and of state fit one device."""
    tensors, target, count = model.source.checkpoint.tensors.values(), model.target, model.placement.count
    blocks, on_host = weight_bytes(target.blocks), model.device.platform == "cpu"
    mixtures = [weight_bytes(layer) for layer in target.expert_layers]
    parameters, file_bytes = (
        sum(math.prod(tensor.shape) for tensor in tensors),
        sum(tensor.nbytes for tensor in tensors),
    )
    is_float = sum(tensor.nbytes for tensor in tensors if tensor.type in FLOAT_TYPES) > file_bytes / 2
    bits = _PACKED_BITS.get(model.options.quantize) or 8 * file_bytes / parameters
    spare, found = free - weights - state, []

    smaller = {named("quantize", name): each for name, each in _PACKED_BITS.items() if is_float}
    smaller |= {f"a {name} GGUF": each for name, each in _FILE_BITS.items()}
    found += [name for name, each in smaller.items() if weights * (1 - each / bits) >= -spare][:1]
    if not on_host:
        counts = range(count + 1, _MOST_DEVICES + 1)
        found += [named("devices", n) for n in counts if (blocks + state) * (1 - _UNEVENNESS * count / n) >= -spare][:1]
    if count == 1 and weights and (room := sum(mixtures) + spare) > 0:
        if not on_host:
            found.append(named("cpu_moe"))
        elif _POOL_SHARE * room >= max(mixtures, default=math.inf):
            found.append(named("expert_memory", f"{math.ceil(_POOL_SHARE * room / 1e6)}MB"))
    if state > -spare:
        found.append(f"a shorter {named('context')}")
        if model.options.kv_type in ("f16", "f32") and 0.45 * state > -spare:
            found.append(named("kv_type", "q8_0"))
    return found
