"""Gives the cost model its first guess, keeps what it has learned on disk, and makes hosts agree on it."""

import contextlib
import math
import os
import time
from typing import Any

import jax
import numpy as np

from jaxspec import cpu_kernels
from jaxspec.engine.control.costs import TYPICAL_ROWS, CostModel, Costs, DrafterTerms, TargetTerms, Vector
from jaxspec.engine.programs.compiling import Programs
from jaxspec.models.modules import byte_count, weight_bytes
from jaxspec.models.target import Target
from jaxspec.ops.interface import PAGE_TOKENS
from jaxspec.storage import recall, remember

_CALL_BYTES = 1e7  # A call takes about as long as reading so many bytes of weights,
_LOOKUP_BYTES = 3e6  # and so does what a round that can draft adds for each slot.
# A further row, where it is padding anyway, where one instruction multiplies bytes and sums them, and elsewhere.
_PADDED_ROW, _DOT_PRODUCT_ROW, _OTHER_ROW = 0.02, 0.1, 0.2
_FRESH_EXPERTS = 0.7  # Neighbouring rows add this share of the experts that rows routed at random would.
_CALLS_PER_AGREEMENT = 16
_SAVED_SAMPLES, _SAVE_SECONDS = 8, 60.0


def guess_costs(programs: Programs) -> Costs:
    """From sizes alone, as if a pass were bound by memory. It errs low, since only what is used gets measured."""
    speculator = programs.speculator
    weights, state = speculator.target.bytes_a_pass, programs.state_shapes
    positions = programs.capacity.pages * PAGE_TOKENS
    is_padded = not speculator.target.ops.skips_dead_rows
    row = _PADDED_ROW if is_padded else _DOT_PRODUCT_ROW if _has_dot_products() else _OTHER_ROW
    rows = [row + _further_experts(speculator.target, each) / weights for each in TYPICAL_ROWS]

    def per_position(cache: Any, window: int | None = None) -> float:
        held = min(positions, window * programs.capacity.slots) if window else positions
        return max(byte_count(cache) / held / weights, 1e-7)

    depth = per_position(state.cache)
    target = TargetTerms(
        passes=1,
        calls=min(_CALL_BYTES / weights, 0.5),
        drafting_rounds=0.01 if is_padded else min(_LOOKUP_BYTES / weights, 0.02) * programs.capacity.slots,
        wide_rounds=0.8,
        depth=depth,
        draft_depth=depth * (0.05 if is_padded else 0.4),
        row_2=rows[0],
        rows_to_4=rows[1],
        rows_to_8=rows[2],
        rows_to_16=rows[3],
        later_rows=rows[4],
    )
    drafters = []
    for drafter, cache in zip(speculator.drafters, state.drafters, strict=True):
        step, depth = max(weight_bytes(drafter) / weights, 0.02), per_position(cache, drafter.window)
        read = step * (0.02 if drafter.taps else 0.15)  # A head makes only the keys and values of what it missed.
        drafters.append(DrafterTerms(step / 4, step, step * row, depth, read, depth / 4))
    return Costs(target, tuple(drafters))


def _has_dot_products() -> bool:
    """Both NEON builds require the dot product extension."""
    return any(name in cpu_kernels.instruction_set() for name in ("vnni", "neon"))


def _further_experts(target: Target, row: float) -> float:
    """The bytes of the experts that this row of a pass is the first to choose."""
    shares = [(weight_bytes(each), each.routing.chosen / each.routing.experts) for each in target.expert_layers]
    return _FRESH_EXPERTS * sum(size * share * (1 - share) ** (row - 1) for size, share in shares)


class CostTracker:
    """An engine's present `costs`. `settings` are what they depend on besides the machine and the models' shapes."""

    def __init__(self, programs: Programs, settings: list[Any]) -> None:
        machine = [cpu_kernels.processor_identity(), os.cpu_count(), jax.__version__]
        shapes = [leaf.shape for leaf in programs.weights]
        drafters = [type(drafter).__name__ for drafter in programs.speculator.drafters]
        self._identity = [TargetTerms._fields, shapes, drafters, programs.capacity.slots, settings, machine]
        self.guess, self._placement = guess_costs(programs), programs.placement
        self._model = CostModel(self.guess, self._stored())
        self._calls, self._saved_at = 0, -math.inf
        self._publish()

    def observe(self, amounts: Vector, seconds: float | None) -> None:
        """Takes every call, with None for one that could not be timed."""
        if seconds:
            self._model.observe(amounts, seconds)
        self._calls += 1
        if not self._placement.spans_hosts or self._calls % _CALLS_PER_AGREEMENT == 0:
            self._publish()

    def save(self) -> None:
        """Keeps the costs as the next run's start, at most once a minute."""
        if self._model.samples >= _SAVED_SAMPLES and time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self._saved_at = time.monotonic()
            remember("costs", self._identity, {"passes": self._model.vector.tolist()})

    def _publish(self) -> None:
        # Each host reads its own clock, and all go by the first one's.
        shared = self._placement.agreed(np.append(self._model.vector, self._model.was_surprised).astype(np.float32))
        self.costs, self.was_surprised = Costs.of(shared[:-1]), bool(shared[-1])

    def _stored(self) -> Vector | None:
        with contextlib.suppress(TypeError, ValueError, KeyError):
            stored = np.array((recall("costs", self._identity) or {})["passes"], np.float64)
            if stored.shape == self.guess.vector.shape and np.isfinite(stored).all():
                return stored
        return None
