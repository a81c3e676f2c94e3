"""What `Ops.sample` is told about each slot, as words that every backend's sampler reads."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Array, UInt32

from jaxspec.errors import INVALID_VALUE, InputError, named

MAX_BIASES, MAX_SUPPRESSED = 512, 256  # A request's own; and the tokens that a model's files rule out.
BIAS_WORDS = MAX_BIASES + MAX_SUPPRESSED
BREAKER_WORDS, LONGEST_DRY_MATCH = 8200, 256
STEPS_WORD, BREAKERS_START = 13, 24
SAMPLER_WORDS = BREAKERS_START + BREAKER_WORDS + 2 * BIAS_WORDS
SamplerSettings = UInt32[Array, "slots sampler_words"]
Allowed = UInt32[Array, "rows mask_words"]  # Bit t % 32 of word t // 32 is set where token t may be sampled.

# The draw applies its own filters, in the usual order. Anything else is a step before it, and has this number plus 1.
STEPS = ("dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature")
_USUAL_ORDER = ("penalties", "dry", "temperature", "top_k", "top_p", "min_p")
_LLAMA_CPP_ORDER = ("penalties", *STEPS)


def sampler_row(
    *,
    temperature: float = 0,
    top_p: float = 1,
    min_p: float = 0,
    repeat_penalty: float = 1,
    repeat_last_n: int = -1,
    top_k: int = 0,
    seed: int = 0,
    choice: int = 0,
    presence_penalty: float = 0,
    frequency_penalty: float = 0,
    answer_start: int = 0,
    logit_bias: Mapping[int, float] | None = None,
    typical_p: float = 1,
    xtc_probability: float = 0,
    xtc_threshold: float = 0.1,
    dry_multiplier: float = 0,
    dry_base: float = 1.75,
    dry_allowed_length: int = 2,
    dry_penalty_last_n: int = -1,
    dry_breakers: Sequence[int] = (),
    samplers: Sequence[str] | None = None,
) -> UInt32[np.ndarray, " sampler_words"]:
    """One slot's sampler settings, with floats by their bits. The defaults are greedy."""
    is_on = {
        "penalties": repeat_last_n != 0 and (repeat_penalty, presence_penalty, frequency_penalty) != (1, 0, 0),
        "dry": dry_multiplier > 0 and dry_base >= 1 and dry_penalty_last_n != 0,
        "xtc": xtc_probability > 0 and xtc_threshold <= 0.5,
        **{"top_k": top_k > 0, "typ_p": typical_p < 1, "top_p": top_p < 1, "min_p": min_p > 0},
        "temperature": temperature != 1,
    }
    if samplers is None:
        samplers = _LLAMA_CPP_ORDER if is_on["xtc"] or is_on["typ_p"] else _USUAL_ORDER
    order = [name for name in samplers if is_on[name]]
    if "temperature" not in order:
        temperature = 1
    elif temperature == 0:  # One token is left.
        order = order[: order.index("temperature")]
    if "penalties" in order[1:]:
        message = f"{named('samplers')} has the penalties after {order[0]}. Put them first."
        raise InputError(message, "samplers", INVALID_VALUE)
    if "penalties" not in order:
        repeat_penalty, presence_penalty, frequency_penalty = 1, 0, 0
    is_usual = order == [name for name in _USUAL_ORDER if name in order]
    steps = [name for name in order if name == "dry" or (name in STEPS and not is_usual)]
    in_draw, top_k = set(order) - set(steps), min(top_k, 2**31 - 1)

    row, biases = np.zeros(SAMPLER_WORDS, np.uint32), logit_bias or {}
    floats = row.view(np.float32)
    floats[:4] = temperature, top_p if "top_p" in in_draw else 1, min_p if "min_p" in in_draw else 0, repeat_penalty
    row[4:8] = top_k if "top_k" in in_draw else 0, seed % 2**32, seed >> 32, choice
    floats[8:10], row[10:13] = (
        (presence_penalty, frequency_penalty),
        (answer_start, len(biases), _window(repeat_last_n)),
    )
    row[STEPS_WORD] = sum((STEPS.index(name) + 1) << 4 * place for place, name in enumerate(steps))
    floats[14:21] = top_p, min_p, typical_p, xtc_probability, xtc_threshold, dry_multiplier, dry_base
    row[21:24] = top_k, min(dry_allowed_length, 2**31 - 1), _window(dry_penalty_last_n)
    breakers = np.array([token for token in dry_breakers if token < 32 * BREAKER_WORDS], np.uint32)
    np.bitwise_or.at(row, BREAKERS_START + breakers // 32, np.uint32(1) << breakers % 32)
    row[-2 * BIAS_WORDS :][: len(biases)], floats[-BIAS_WORDS:][: len(biases)] = list(biases), list(biases.values())
    return row


def _window(last_n: int) -> int:
    """0 is the whole text."""
    return min(max(last_n, 0), 2**31 - 1)
