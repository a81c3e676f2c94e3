"""The options of loading and of sampling. Checking them needs no JAX and no model.

A field that is made with `option` is a keyword with its check, and a flag. In `Sampling` it is also a setting of the
chat's /set, and a field of every protocol.
"""
# ruff: noqa: RUF009

import dataclasses
import functools
import math
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from jaxspec.errors import INVALID_VALUE, InputError, named
from jaxspec.text.reply import REASONING_LEVELS

if TYPE_CHECKING:
    from jaxspec.text.grammars.constraint import Constraint

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_CONTEXT = 8192
MAX_DRAFT_TOKENS = 64
MAX_LOGPROBS = 20
KV_TYPES = ("f32", "f16", "q8_0", "q4_0")
DRAFT_OPTIONS = ("draft_precision", "draft_layers", "draft_rope_base", "max_draft_tokens")

# The last three are always off here, but llama.cpp's lists name them. Its `infill` is taken as greedy.
_SAMPLERS = {
    **{"e": "penalties", "d": "dry", "k": "top_k", "y": "typ_p", "p": "top_p", "m": "min_p", "x": "xtc"},
    **{"t": "temperature", "i": "infill", "s": "top_n_sigma", "f": "tfs_z", "a": "adaptive_p"},
}
_OTHER_SAMPLER_NAMES = {"temp": "temperature", "nucleus": "top_p"} | dict.fromkeys(
    ("typical_p", "typical", "typ"), "typ_p"
)

Location = str | os.PathLike[str]


class Option(NamedTuple):
    kind: Any  # The first type in the field's annotation.
    default: Any
    help: str  # Without it, the option has no flag of its own.
    metavar: str
    within: tuple[float, ...] = ()  # The least value, and the most if there is one.
    choices: Sequence[str] = ()
    flags: Sequence[str] = ()  # llama.cpp's names for the flag.
    hidden_flags: Sequence[str] = ()  # More of them, which --help leaves out.
    unset: Sequence[int] = ()  # What llama.cpp writes for the default.
    parsing: Mapping[str, Any] = {}  # More keywords for argparse.
    fields: Sequence[str] | None = ()  # Other servers' names. None where the protocols read it in a way of their own.


def option(help: str = "", metavar: str = "N", default: Any = None, **details: Any) -> Any:
    """A field of a dataclass. `details` are those of `Option`."""
    return dataclasses.field(default=default, metadata={"help": help, "metavar": metavar, **details})


@functools.cache
def options_of(holder: type) -> dict[str, Option]:
    return {
        field.name: Option((get_args(field.type) or [field.type])[0], field.default, **field.metadata)
        for field in dataclasses.fields(holder)
        if field.metadata
    }


def check_options(holder: Any) -> None:
    for name, each in options_of(holder.__class__).items():
        value = getattr(holder, name)
        if each.choices and value not in (each.default, *each.choices):
            raise bad_value(name, value, f"Use one of: {', '.join(each.choices)}.")
        if each.within:
            require_range(name, value, *each.within, whole=each.kind is int)


def bad_value(name: str, value: Any, remedy: str) -> InputError:
    return InputError(f"{named(name)} is {value!r:.200}. {remedy}", name, INVALID_VALUE)


def require_range(name: str, value: Any, low: float, high: float = math.inf, *, whole: bool = False) -> None:
    """None passes: it stands for the default."""
    kind = numbers.Integral if whole else numbers.Real
    if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high):  # type: ignore[operator]
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise bad_value(name, value, f"Give a {'whole number' if whole else 'number'} {span}.")


def require_draft_tokens(value: int | str) -> None:
    if value != "auto" and (not isinstance(value, numbers.Integral) or not 0 <= int(value) <= MAX_DRAFT_TOKENS):
        raise bad_value("draft_tokens", value, f"Give auto, or a whole number from 0 to {MAX_DRAFT_TOKENS}.")


def size_in_bytes(name: str, value: str | int) -> int:
    size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(value).strip().lower())
    count = size and int(float(size[1]) * (1024 if size[3] else 1000) ** " kmgt".index(size[2] or " "))
    if not count:
        raise bad_value(name, value, "Give a size such as 8GB or 512MiB.")
    return count


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    quantize: str = option("pack float weights at load", default="none", choices=("none", "q8_0", "q4_0"))
    lora: Location | None = option("a PEFT folder or a GGUF adapter, to merge into the model", "ADAPTER")
    mmproj: Location | None = option("the GGUF of an image encoder (default: beside the model)", "FILE", flags=["-mm"])
    chat_template: Location | None = option(
        "a Jinja file to use in place of the model's own", "FILE", flags=["--chat-template-file"]
    )
    max_draft_tokens: int | None = option(
        "an upper bound on that", within=(0,), flags=["--spec-draft-n-max"], hidden_flags=["--draft-max"]
    )
    draft_precision: str = option(
        "exact keeps a drafter's stored weights and whole vocabulary", default="auto", choices=("auto", "exact")
    )
    draft_layers: Sequence[int] | None = option("the layers whose inputs a head reads", "A,B,C")
    draft_rope_base: float | None = option("overrides a head's rope_theta", "B", within=(2, 1e12))
    context: int | None = option(
        "tokens of prompt and answer (default: 8192, or as needed)",
        within=(2,),
        flags=["-c", "--ctx-size"],
        unset=(0, -1),
    )
    parallel: int | str | None = None
    kv_type: str = option(
        "how the cache stores keys and values",
        default="f16",
        choices=KV_TYPES,
        flags=["-ctk"],
        hidden_flags=["--cache-type-k"],
    )
    kv_rotation: bool = option("quantise the cache without rotating it", default=True)
    backend: str = option("which kernels run the model", default="auto", choices=("auto", "native", "pallas", "xla"))
    device: str = option("where the model runs", default="auto", choices=("auto", "cpu", "gpu", "tpu"))
    devices: int | None = option("divide the model among so many devices (default: 1)", within=(1,))
    threads: int | None = option(
        "threads of the native kernels (default: the fastest count)", within=(1, 256), flags=["-t"], unset=(0, -1)
    )
    memory: str | int | None = option("plan for so much memory on each device (default: what is free)", "SIZE")
    expert_memory: str | int | None = option("keep so much of the experts, and read the rest as needed", "SIZE")
    cpu_moe: bool = option("keep the experts in host memory, on the CPU", default=False, flags=["-cmoe"])
    disk_cache: str | int | None = option(
        "keep prompts that were slow to read on disk (default: 10GB, or a tenth of the free space)", "SIZE|off"
    )

    rope_scaling: str | None = option("how positions are stretched", choices=("none", "linear", "yarn"))
    rope_scale: float | None = option("by what factor", within=(1, 1024))
    rope_freq_base: float | None = option("the base, rope_theta", "B", within=(2, 1e12), unset=(0, -1))
    yarn_orig_ctx: int | None = option("the context of its training", within=(1, 2**24), unset=(0, -1))
    yarn_beta_fast: float | None = option("YaRN's ramp (default: 32)", within=(0.001, 1e6), unset=(0, -1))
    yarn_beta_slow: float | None = option("its other end (default: 1)", within=(0.001, 1e6), unset=(0, -1))

    coordinator: str | None = option("where process 0 listens for the others", "HOST:PORT")
    processes: int | None = option("how many take part", within=(2,))
    process_id: int | None = option("this one's number, from 0", "I")
    join_timeout: int = option("seconds to wait for them", "S", default=300, within=(1, 86400))

    def __post_init__(self) -> None:
        check_options(self)
        if not isinstance(self.chat_template, str | os.PathLike | None):
            raise bad_value("chat_template", self.chat_template, "Give the path of a Jinja file.")
        if not isinstance(self.lora, str | os.PathLike | None):
            raise bad_value("lora", self.lora, "Give one adapter's folder, GGUF file or Hub id.")
        layers = self.draft_layers
        if layers is not None and not (isinstance(layers, list | tuple) and all(type(id) is int for id in layers)):
            raise bad_value("draft_layers", layers, "Give whole numbers, as in 2,15,27.")
        if self.disk_cache not in (None, "off"):
            size_in_bytes("disk_cache", self.disk_cache)
        if self.memory is not None:
            size_in_bytes("memory", self.memory)
        if self.parallel != "auto":
            require_range("parallel", self.parallel, 1, 256, whole=True)
        require_range("process_id", self.process_id, 0, (self.processes or 2**31) - 1, whole=True)
        if len({value is None for value in (self.coordinator, self.processes, self.process_id)}) > 1:
            together = f"{named('coordinator')}, {named('processes')} and {named('process_id')}"
            raise InputError(f"{together} go together. Give all three, or none.")
        if self.coordinator is not None and not re.fullmatch(r"\S+:\d{1,5}", self.coordinator):
            raise bad_value("coordinator", self.coordinator, "Give the first process's HOST:PORT.")
        if (self.expert_bytes or self.cpu_moe) and ((self.devices or 1) > 1 or self.coordinator):
            both = f"{named('expert_memory')} and {named('cpu_moe')}"
            raise InputError(f"{both} work with one device. Leave them out, or {named('devices')}.")

    @property
    def rope_changes(self) -> dict[str, Any]:
        """What overrides the model's RoPE, under config.json's names."""
        given = {
            "rope_type": self.rope_scaling,
            "factor": self.rope_scale,
            "rope_theta": self.rope_freq_base,
            "original_max_position_embeddings": self.yarn_orig_ctx,
            "beta_fast": self.yarn_beta_fast,
            "beta_slow": self.yarn_beta_slow,
        }
        return {key: value for key, value in given.items() if value is not None}

    @property
    def expert_bytes(self) -> int | None:
        return None if self.expert_memory is None else size_in_bytes("expert_memory", self.expert_memory)


@dataclasses.dataclass(frozen=True)
class Sampling:
    """None leaves a setting to the model's files, and then to `DEFAULT_SAMPLER`."""

    max_tokens: int | None = option(
        "stop after so many tokens", flags=["-n", "--n-predict", "--predict"], unset=(-1, -2), fields=None
    )
    temperature: float | None = option("0 always takes the likeliest token", "T", within=(0, 100), flags=["--temp"])
    top_k: int | None = option("keep the K likeliest tokens; 0 keeps all", "K", within=(0,), fields=None)
    top_p: float | None = option("keep the likeliest tokens up to this total probability", "P", within=(0, 1))
    min_p: float | None = option("drop tokens less likely than P times the likeliest", "P", within=(0, 1))
    repeat_penalty: float | None = option(
        "above 1, discourages tokens already in the text", "R", within=(0.01, 100), fields=["repetition_penalty"]
    )
    repeat_last_n: int | None = option("the penalties count only so many tokens (default: -1, all)", within=(-1,))
    presence_penalty: float | None = option("lowers tokens that the answer has used", "P", within=(-2, 2))
    frequency_penalty: float | None = option("the same, once for each use", "F", within=(-2, 2))
    typical_p: float | None = option(
        "keep the most typical tokens up to this probability", "P", within=(0, 1), flags=["--typical"], fields=["typ_p"]
    )
    xtc_probability: float | None = option("how often XTC drops the likeliest tokens", "P", within=(0, 1))
    xtc_threshold: float | None = option("those above this, but for one (default: 0.1)", "P", within=(0, 1))
    dry_multiplier: float | None = option("DRY's penalty on repeating a sequence", "M", within=(0, 100))
    dry_base: float | None = option("its growth with each token (default: 1.75)", "B", within=(0, 100))
    dry_allowed_length: int | None = option("the length at which it starts (default: 2)", within=(0,))
    dry_penalty_last_n: int | None = option("it looks at so many tokens (default: -1, all)", within=(-1,))
    dry_sequence_breakers: Sequence[str] | None = option(
        "ends a sequence; may be repeated, or none (default: a line break, colon, quote or star)",
        "TEXT",
        hidden_flags=["--dry-sequence-breaker"],
        parsing={"action": "append"},
        fields=None,
    )
    samplers: str | Sequence[str] | None = option(
        "which samplers run, in order, as in 'top_k;top_p;temperature'",
        "NAMES",
        hidden_flags=["--sampling-seq", "--sampler-seq"],
        fields=None,
    )
    seed: int | None = option(
        "one seed gives one text, with any drafter", "S", within=(0, 2**64 - 1), flags=["-s"], unset=(-1,), fields=None
    )
    stop: str | Sequence[str] | None = option(
        "stop before this text; may be repeated",
        "TEXT",
        flags=["-r", "--reverse-prompt"],
        parsing={"action": "append"},
        fields=None,
    )
    ignore_eos: bool = option("go on past the model's end token", default=False)
    reasoning_budget: int | None = option(
        "close the reasoning after so many tokens (default: -1, never)",
        within=(-1,),
        fields=["reasoning_budget_tokens", "thinking_budget_tokens", "thinking_budget", "thinking_token_budget"],
    )

    def __post_init__(self) -> None:
        is_scoring = getattr(self, "prompt_logprobs", None) is not None
        require_range("max_tokens", self.max_tokens, 0 if is_scoring else 1, whole=True)
        check_options(self)
        stops = self.stop if isinstance(self.stop, list | tuple) else [self.stop]
        if self.stop is not None and not all(isinstance(text, str) and text for text in stops):
            raise InputError(
                "A stop string is empty or not text. Give each at least one character.", "stop", INVALID_VALUE
            )
        _require_texts("dry_sequence_breakers", self.dry_sequence_breakers)
        sampler_order(self.samplers)


def _require_texts(name: str, texts: Any) -> None:
    if texts is not None and not (isinstance(texts, list | tuple) and all(isinstance(each, str) for each in texts)):
        raise bad_value(name, texts, "Give a list of strings.")


def sampler_order(samplers: str | Sequence[str] | None) -> list[str] | None:
    """From a list, from names between semicolons, or from llama.cpp's letters."""
    if samplers is None:
        return None
    if isinstance(samplers, str):
        are_letters = set(samplers) <= _SAMPLERS.keys()
        samplers = [_SAMPLERS[each] for each in samplers] if are_letters else re.findall(r"[^;,\s]+", samplers)
    _require_texts("samplers", samplers)
    names = [_OTHER_SAMPLER_NAMES.get(name := each.lower().replace("-", "_"), name) for each in samplers]
    if len(set(names)) < len(names) or not set(names) <= {*_SAMPLERS.values()}:
        raise bad_value("samplers", samplers, f"Name each at most once, from: {', '.join(_SAMPLERS.values())}.")
    return names


@dataclasses.dataclass(frozen=True)
class Request(Sampling):
    """All that may be asked with a prompt."""

    images: Sequence[Any] = ()  # Paths or Pillow images, which go before the last message's text.
    is_local: bool = True  # Whether an image may be a path, and its encoder be fetched.
    system: str | None = None
    raw: bool = False
    reasoning: str | None = option(choices=REASONING_LEVELS, fields=None)
    template_variables: Mapping[str, Any] | None = None
    continue_final_message: bool | None = None
    tools: Sequence[dict[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    json_schema: Mapping[str, Any] | None = None
    grammar: str | None = option(fields=None)
    regex: str | None = option(fields=None)
    choice: Sequence[str] | None = None
    prediction: str | None = None
    suffix: str | None = None  # What follows the gap that the answer fills.
    other_files: Sequence[Sequence[str]] = ()  # Each has a name and a text.
    n_indent: int | None = option(within=(0,), fields=None)
    t_max_predict_ms: int | None = option(within=(-1,), fields=None)
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = option(within=(0, MAX_LOGPROBS), fields=None)
    prompt_logprobs: int | None = option(within=(0, MAX_LOGPROBS), fields=None)
    max_draft_tokens: int | None = option(within=(0,), fields=["speculative.n_max"])
    cache_salt: str | None = option(fields=["extra_key"])
    cache_prompt: bool = option(default=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_texts("choice", self.choice)
        if not isinstance(self.images, list | tuple):
            raise bad_value("images", self.images, "Give a list of paths or Pillow images.")
        for name in ("cache_salt", "prediction", "grammar", "regex", "suffix"):
            if not isinstance(getattr(self, name), str | None):
                raise bad_value(name, getattr(self, name), "Give a string.")

    @functools.cached_property
    def constraint(self) -> "Constraint":
        from jaxspec.text.grammars.constraint import Constraint

        constraint = Constraint.of(self.tools, self.tool_choice, self.parallel_tool_calls, self.json_schema)
        return constraint.with_pattern(grammar=self.grammar or None, regex=self.regex or None, choice=self.choice)

    def sampler(self, model_defaults: dict[str, float], vocabulary_size: int, most_biases: int) -> dict[str, Any]:
        """The values that the sampler runs with."""
        from jaxspec.ops.sampler_settings import STEPS

        given = {name: getattr(self, name) for name in DEFAULT_SAMPLER if getattr(self, name) is not None}
        values: dict[str, Any] = DEFAULT_SAMPLER | model_defaults | given
        Sampling(**values)  # A model's own values can be out of range too.
        biases = self.logit_bias or {}
        are_valid = all(id in range(vocabulary_size) and -100 <= bias <= 100 for id, bias in biases.items())
        if len(biases) > most_biases or not are_valid:
            raise InputError(
                f"logit_bias takes up to {most_biases} token ids below {vocabulary_size:,}, "
                "each with a number from -100 to 100.",
                "logit_bias",
                INVALID_VALUE,
            )
        values |= {name: getattr(self, name) for name in _RARER_SETTINGS if getattr(self, name) is not None}
        if (order := sampler_order(self.samplers)) is not None:
            if "infill" in order:
                order, values["temperature"] = [*(each for each in order if each != "temperature"), "temperature"], 0
            values["samplers"] = [name for name in order if name in ("penalties", *STEPS)]
        return values | {"logit_bias": biases}


_RARER_SETTINGS = (
    *("typical_p", "xtc_probability", "xtc_threshold"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n"),
)
DEFAULT_SAMPLER: dict[str, Any] = {
    **{"temperature": 0.7, "top_k": 0, "top_p": 1.0, "min_p": 0.0},
    **{"repeat_penalty": 1.0, "repeat_last_n": -1, "presence_penalty": 0.0, "frequency_penalty": 0.0},
}
