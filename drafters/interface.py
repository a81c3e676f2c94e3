"""What the fused step gives a drafter and expects from it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxspec.models.cache import Cache
from jaxspec.models.target import Target
from jaxspec.ops.interface import CacheFormat, Rows
from jaxspec.ops.sampler_settings import SamplerSettings
from jaxspec.ops.scatter import set_integers

CONFIDENCE_BINS = 16

# A pytree of the drafter's own making. Outside a `Cache`, each array has the slots on its first axis.
DrafterState = Any


class Texts(NamedTuple):
    """Each slot's tokens. The target has read all but the last of them."""

    tokens: Int[Array, "slots capacity"]
    length: Int[Array, " slots"]
    end: Int[Array, " slots"]  # The length at which the slot is finished.
    stop_ids: Int[Array, "slots n"]  # Padded with -1.
    sampler: SamplerSettings

    @property
    def slots(self) -> Int[Array, " slots"]:
        return jnp.arange(len(self.length))

    def read(self, rows: Rows) -> Int[Array, "spans width"]:
        return self.tokens.at[rows.slot[:, None], rows.positions].get(mode="clip")

    def write(self, rows: Rows, tokens: Int[Array, "spans width"]) -> "Texts":
        """Sets the tokens at the live rows. Lengths stay as they are."""
        return self._replace(tokens=set_integers(self.tokens, (rows.slot[:, None], rows.positions), tokens, rows.live))


class Draft(NamedTuple):
    tokens: Int[Array, "slots k"]
    count: Int[Array, " slots"]  # type: ignore[assignment]  # How many of them are live.
    # From 0 to 1, higher where a token is likelier to be accepted, given that those before it are.
    # Only the order matters: the controller learns what each level is worth.
    confidence: Float[Array, "slots k"]


def confidence_bin(confidence: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
    return jnp.clip((confidence * CONFIDENCE_BINS).astype(jnp.int32), 0, CONFIDENCE_BINS - 1)


class Budget(NamedTuple):
    """How far drafting pays in this round. Prices are in tokens: time multiplied by the present rate."""

    limit: Int[Array, " slots"]  # The most tokens to propose; 0 rests the drafter.
    odds: Float[Array, " bins"]  # The measured acceptance at each level of confidence.
    thresholds: Float[Array, " k"]  # Token i is worth drafting if the earlier ones survive with more than this chance.

    def chance(self, confidence: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return self.odds[confidence_bin(confidence)]


class Pass(NamedTuple):
    """What the target has just read and kept."""

    rows: Rows  # Only the kept rows are live.
    taps: tuple[Float[Array, "rows width"], ...]  # The residual stream at the drafter's `taps`.
    is_prompt: bool  # A prompt replaces whatever the slot held from its first row on.
    logits: Float[Array, "spans vocabulary"] | None = None  # Those that gave each text's newest token; NaN if none did.


class OwnPrompt(NamedTuple):
    """A slot's prompt, on the host, for a drafter that has a text of its own."""

    number: int  # Each new prompt has another.
    epoch: int  # Nothing that was read in an earlier one may be reused.
    length: int  # In the target's tokens.
    ids: Sequence[int] | None  # The chat in the drafter's own template and tokens, if it has them.


class Drafter(nnx.Module):
    """A pure module: state in, state out, all on the device."""

    # Whether a proposal takes time worth measuring. Free drafters are asked first, in every round.
    costly: ClassVar[bool] = True
    # Whether its positions are not the target's. Its state then has no part in shared pages or in snapshots.
    has_own_text: ClassVar[bool] = False

    @property
    def taps(self) -> tuple[int, ...]:
        """The target's block boundaries whose residual stream `observe` needs."""
        return ()

    @property
    def window(self) -> int | None:
        """About how many of a text's last tokens it reads, if not all. The controller prices its reading by this."""
        return None

    def new_state(self, slots: int, context: int, format: CacheFormat) -> DrafterState:
        return ()

    def with_prompts(
        self, state: DrafterState, prompts: Mapping[int, OwnPrompt], put: Callable[[Any], Any]
    ) -> DrafterState:
        """Called on the host when the slots' texts have changed. `put` moves arrays to the devices."""
        return state

    def propose(
        self, target: Target, state: DrafterState, texts: Texts, budget: Budget, k: int
    ) -> tuple[Draft, DrafterState]:
        """Up to `k` tokens to follow each text. A drafter that has rested catches up first.

        The target is there to borrow from: its ops, its embedding, its output layer.
        """
        raise NotImplementedError

    def propose_from(
        self, target: Target, cache: Cache, state: DrafterState, texts: Texts, budget: Budget, k: int
    ) -> tuple[Draft, DrafterState]:
        """What the step calls. A drafter that reads the target's cache defines this in place of `propose`."""
        return self.propose(target, state, texts, budget, k)

    def observe(self, target: Target, state: DrafterState, texts: Texts, seen: Pass) -> DrafterState:
        """Called after every target pass, with `texts` already extended."""
        return state
