"""A checkpoint's configuration, under config.json's key names whatever the format, with checked reads."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from jaxspec.checkpoints import Checkpoint
from jaxspec.errors import InputError
from jaxspec.models.config import MAX_SIZE, require_among
from jaxspec.models.gguf_table import GgufTable

OVERRIDES = "jaxspec overrides"  # In a checkpoint's configuration: the settings that the user has replaced.
# config.json's name for each GGUF key that families share. It follows `<architecture>.`
GGUF_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "expert_gating_func": "expert_gating_func",
    "num_nextn_predict_layers": "nextn_predict_layers",
    "rope_theta": "rope.freq_base",
    "rotary_dim": "rope.dimension_count",
}
GGUF_ROPE_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "attn_factor": "rope.scaling.attn_factor",
}


class Settings:
    """A table of settings from a file, which `source` names in errors."""

    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self.source = source

    @classmethod
    def of(cls, checkpoint: Checkpoint, table: GgufTable | None = None) -> "Settings":
        """`table` has what a family adds to the usual keys of a GGUF."""
        return cls._stated(checkpoint, table).updated(**checkpoint.config.get(OVERRIDES, {}))

    @classmethod
    def _stated(cls, checkpoint: Checkpoint, table: GgufTable | None) -> "Settings":
        if checkpoint.format == "gguf":
            settings = cls(_gguf_values(checkpoint, table or GgufTable("", {})), checkpoint.name)
            if not settings.get("num_nextn_predict_layers"):
                return settings
            # A GGUF counts these among its blocks.
            layers = settings.size("num_hidden_layers") - settings.size("num_nextn_predict_layers")
            return settings.updated(num_hidden_layers=layers)
        outer = cls(checkpoint.config, checkpoint.name)  # A model with vision nests the settings of its text part.
        tied = {key: value for key, value in outer.table.items() if key == "tie_word_embeddings"}
        encoders = ("scale_factor",) if "vision_config" in outer.table else ()  # SmolVLM's merging of patches.
        shared = {key: value for key, value in outer.table.items() if key not in encoders}
        return outer.section("text_config").over(shared).updated(**tied)

    @property
    def table(self) -> Mapping[str, Any]:
        return self._values

    def over(self, defaults: Mapping[str, Any]) -> "Settings":
        return Settings({**defaults, **self._values}, self.source)

    def updated(self, **changes: Any) -> "Settings":
        return Settings({**self._values, **changes}, self.source)

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def section(self, *keys: str) -> "Settings":
        """The first of these nested tables that is there, or an empty one."""
        table: Any = next((self._values[key] for key in keys if self._values.get(key)), {})
        if not isinstance(table, Mapping):
            raise self.invalid(keys[0], "a table of settings")
        return Settings(table, self.source)

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value <= MAX_SIZE:
            raise self.invalid(key, f"a whole number from 1 to {MAX_SIZE:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.invalid(key, "a positive number")
        return float(value)

    def items(self, key: str) -> list[Any]:
        if not isinstance(value := self.get(key, []), list):
            raise self.invalid(key, "a list")
        return value

    def require(self, key: str, *supported: Any) -> Any:
        """Refuses a setting that changes the arithmetic in a way that is not implemented. The first is the default."""
        value = self.get(key, supported[0])
        with blaming(self.source):
            require_among(key, value, *supported)
        return value

    def invalid(self, key: str, expected: str) -> InputError:
        found = f"is {self.get(key)!r:.80}" if key in self._values else "is missing"
        return InputError(
            f"The setting {key} of {self.source} {found}, but must be {expected}. Download or convert the model again."
        )


@contextlib.contextmanager
def blaming(source: str) -> Iterator[None]:
    """Adds the file's name to the errors of configurations and modules, which know of no file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _gguf_values(checkpoint: Checkpoint, table: GgufTable) -> dict[str, Any]:
    prefix = f"{checkpoint.config.get('general.architecture')}."
    stated = {key.removeprefix(prefix): value for key, value in checkpoint.config.items() if key.startswith(prefix)}
    keys = GGUF_KEYS | GGUF_ROPE_KEYS | dict(table.keys)
    values = dict(table.implied) | {ours: stated[theirs] for ours, theirs in keys.items() if theirs in stated}
    # Other keys keep their own names, for a configuration to refuse those that would change its arithmetic.
    others = stated.keys() - keys.values()
    values |= {key: stated[key] for key in others if not key.startswith("rope.") or key.endswith("multiplier")}

    scaling = {key: values.pop(key) for key in GGUF_ROPE_KEYS if key in values}
    values["rope_scaling"] = {key: value for key, value in scaling.items() if value or key == "truncate"}  # 0 is unset.
    embedding = checkpoint.tensors.get("token_embd.weight")
    values["vocab_size"] = embedding.rows if embedding else 1  # A missing tensor is reported by name later.
    values["tie_word_embeddings"] = "output.weight" not in checkpoint.tensors
    if isinstance(recurrent := stated.get("attention.recurrent_layers"), list):
        values["layer_types"] = ["linear_attention" if flag else "full_attention" for flag in recurrent]
    try:
        return values | table.read(values, checkpoint.tensors)
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        cause = f"lacks the setting {error}" if isinstance(error, KeyError) else "has a setting of the wrong kind"
        raise InputError(f"{checkpoint.name} {cause}. Download or convert the model again.") from None
