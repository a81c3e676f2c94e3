"""The options of a training run, with their limits. Checking them needs no JAX and no model."""

import dataclasses
import os
from collections.abc import Sequence

from jaxspec.engine.options import flag, require_range
from jaxspec.errors import InputError
from jaxspec.text.reply import REASONING_LEVELS

DEFAULT_MINUTES = 10.0
CHOICES = {
    "kind": ("eagle3", "dspark", "model"),
    "loss": ("auto", "acceptance", "kl"),
    "optimizer": ("muon", "adamw"),
    "fusion_norm": ("whole", "each", "none"),
}
_FOR_HEADS = (
    *("llama_cpp", "fusion_norm", "norm_output", "mlp_width", "draft_vocabulary", "window"),
    *("unroll", "loss", "optimizer"),
)

Location = str | os.PathLike[str]


def _listed(places: Location | Sequence[Location] | None) -> list[str]:
    return [os.fspath(each) for each in ([places] if isinstance(places, str | os.PathLike) else places or ())]


@dataclasses.dataclass(frozen=True)
class TrainingOptions:
    """docs/training.md explains each. None leaves the choice to the trainer."""

    prompts: Sequence[Location] = ()
    keep_answers: bool = False
    capture_only: bool = False
    from_capture: Location | Sequence[Location] | None = None
    minutes: float | None = None
    steps: int | None = None
    samples: int | None = None
    seed: int = 0
    temperature: float = 0.6
    answer_tokens: int = 160
    max_length: int = 1024
    reasoning: str | None = None

    kind: str = "eagle3"
    init: Location | bool | None = None  # True stands for the last head that was trained for the model.
    llama_cpp: bool = False
    fusion_norm: str = "whole"
    norm_output: bool = True
    mlp_width: int | None = None
    draft_vocabulary: int | None = None
    window: int | None = None

    unroll: int | None = None
    loss: str = "auto"
    optimizer: str = "muon"
    learning_rate: float | None = None
    batch_tokens: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "prompts", _listed(self.prompts))
        if self.reasoning not in (None, *REASONING_LEVELS):
            raise InputError(f"--reasoning is {self.reasoning!r}. Use one of: {', '.join(REASONING_LEVELS)}.")
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{flag(name)} is {getattr(self, name)!r}. Use one of: {', '.join(choices)}.")
        require_range("minutes", self.minutes, 0.1, 1e6)
        require_range("temperature", self.temperature, 0, 100)
        require_range("learning_rate", self.learning_rate, 1e-9, 1e30)
        require_range("seed", self.seed, 0, 2**32 - 1, whole=True)
        require_range("unroll", self.unroll, 3 if self.kind == "dspark" else 1, 16, whole=True)
        require_range("max_length", self.max_length, 32, 32768, whole=True)
        for name, least in (("steps", 1), ("samples", 2), ("answer_tokens", 4), ("batch_tokens", 32)):
            require_range(name, getattr(self, name), least, whole=True)
        for name in ("mlp_width", "draft_vocabulary"):
            require_range(name, getattr(self, name), 32, 2**20, whole=True)
        if self.window != 0:
            require_range("window", self.window, 16, 32768, whole=True)
        for_heads = [flag(name) for name in _FOR_HEADS if getattr(self, name) != getattr(TrainingOptions, name)]
        conflicts = {
            "Both --minutes and --steps were given. Use one of them.": self.minutes and self.steps,
            "--keep-answers needs conversations. Give them with --prompts.": self.keep_answers and not self.prompts,
            "--from-capture trains on data that exists. Leave out --capture-only, --prompts and --samples.": (
                self.from_capture and (self.capture_only or self.prompts or self.samples)
            ),
            "--init cannot go on from a DSpark head. Leave it out, or --kind.": self.init and self.kind == "dspark",
            f"--kind model takes no {', '.join(for_heads)}. Leave that out, or train a head.": (
                self.kind == "model" and for_heads
            ),
            "llama.cpp's format has no window for a head. Leave out --window.": self.llama_cpp and self.window,
            "llama.cpp's format has no norm for each state. Use --fusion-norm whole.": (
                self.llama_cpp and self.fusion_norm == "each"
            ),
        }
        for message, holds in conflicts.items():
            if holds:
                raise InputError(message)

    @property
    def capture_folders(self) -> list[str]:
        return _listed(self.from_capture)

    @property
    def trained_drafts(self) -> int:
        return self.unroll or {"eagle3": 2, "dspark": 3}[self.kind]

    @property
    def seconds(self) -> float | None:
        """The whole budget; None where a count decides."""
        is_counted = self.steps or (self.capture_only and self.samples and not self.minutes)
        return None if is_counted else 60 * (self.minutes or DEFAULT_MINUTES)
