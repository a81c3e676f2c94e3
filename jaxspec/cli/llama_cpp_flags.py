"""Those of llama.cpp's flags that are more than another name for one of ours. Commands from model cards have them."""

import argparse
import re
from typing import Any

from jaxspec.errors import InputError, notices

_SWITCH = ("on", "off", "auto", "enabled", "disabled", "true", "false", "1", "0")

# Flags that take a value end with =, and those that may take one of _SWITCH end with ?.
_NOT_NEEDED = """
    -fa? --flash-attn? -fit? --fit? -co? --color? --jinja --no-jinja --mlock --mmap --no-mmap -lm= --load-mode=
    -b= --batch-size= -ub= --ubatch-size= -tb= --threads-batch= --prio= --numa= --no-warmup --swa-full
    -cb --cont-batching -kvu --kv-unified --cache-reuse= -cram= --cache-ram= --no-context-shift --no-mmproj
    -cnv --conversation -i --interactive -if --interactive-first -mli --multiline-input -st --single-turn
    --no-display-prompt --simple-io --reasoning-format= --metrics --no-webui
    --spec-draft-n-min= --spec-draft-p-min= --draft-min= --draft-p-min=
    -ngld= --spec-draft-ngl= --gpu-layers-draft= --n-gpu-layers-draft= -cd= --ctx-size-draft= -ctkd= -ctvd=
    --no-escape --keep=
"""
_PLACING_LAYERS = """
    -sm= --split-mode= -ts= --tensor-split= -mg= --main-gpu= -ot= --override-tensor= -ncmoe= --n-cpu-moe=
    -nkvo --no-kv-offload
"""
_TUNING_ABSENT_SAMPLERS = "--mirostat-lr= --mirostat-ent= --dynatemp-exp="
_REASONS = {
    _NOT_NEEDED: "not needed here",
    _PLACING_LAYERS: "layers are not placed one by one; see --device, --devices and --cpu-moe",
    _TUNING_ABSENT_SAMPLERS: "that sampler is off",
}

_OUR_SAMPLERS = "--help lists the samplers that there are."
# Flags that would change the answer: the values at which they do nothing, and what to do instead.
_REFUSED: dict[str, tuple[tuple[float, ...], str]] = {
    "--tfs": ((1,), _OUR_SAMPLERS),
    "--top-nsigma --top-n-sigma": ((-1, 0), _OUR_SAMPLERS),
    "--mirostat --dynatemp-range": ((0,), _OUR_SAMPLERS),
    "--yarn-ext-factor --yarn-attn-factor": ((-1, 1), "YaRN runs with its usual factors."),
    "--context-shift": ((), "The context grows as the answer needs it."),
}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


def _note_ignored(arguments: argparse.Namespace, flag: str | None, reason: str) -> None:
    arguments.ignored_flags = arguments.ignored_flags | {flag: reason}


class _Ignored(argparse.Action):
    def __init__(self, *, reason: str, **options: Any) -> None:
        super().__init__(**options)
        self._reason = reason

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        _note_ignored(namespace, option, self._reason)


class _Refused(argparse.Action):
    def __init__(self, *, neutral: tuple[float, ...], remedy: str, **options: Any) -> None:
        super().__init__(type=float if neutral else str, nargs=None if neutral else "?", **options)
        self._neutral, self._remedy = neutral, remedy

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        if value not in self._neutral:
            cause = f"llama.cpp's {option} would change the answer, and is not supported."
            parser.exit(2, f"jaxspec: {cause} Leave it out. {self._remedy}\n")


class _GpuLayers(argparse.Action):
    """None of them means the CPU. Any other count leaves the choice to --device, which prefers a GPU."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        if value == "0":
            namespace.device = "cpu"
        else:
            _note_ignored(namespace, option, "the whole model runs on the GPU if JAX has one, and otherwise on the CPU")


def add_llama_cpp_arguments(parser: argparse.ArgumentParser) -> None:
    hidden: dict[str, Any] = {"help": argparse.SUPPRESS, "default": argparse.SUPPRESS}
    for flags, reason in _REASONS.items():
        for flag in flags.split():
            shapes: dict[str, dict[str, Any]] = {"=": {}, "?": {"nargs": "?", "choices": _SWITCH}}
            shape = shapes.get(flag[-1], {"nargs": 0})
            parser.add_argument(flag.rstrip("=?"), action=_Ignored, reason=reason, **shape, **hidden)
    for flags, (neutral, remedy) in _REFUSED.items():
        parser.add_argument(*flags.split(), action=_Refused, neutral=neutral, remedy=remedy, **hidden)
    parser.add_argument("-e", "--escape", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("-ngl", "--gpu-layers", "--n-gpu-layers", action=_GpuLayers, **hidden)
    parser.add_argument("-hff", "--hf-file", help=argparse.SUPPRESS)
    parser.set_defaults(ignored_flags={})


def _unescaped(value: Any) -> Any:
    if not isinstance(value, str):
        return value and list(map(_unescaped, value))
    return re.sub(r"""\\([nrt'"\\])""", lambda escape: _ESCAPES.get(escape[1], escape[1]), value)


def settle_llama_cpp_flags(arguments: argparse.Namespace) -> None:
    if arguments.escape:
        for name in {"prompt", "flagged_prompt", "first_message", "system", "stop"} & vars(arguments).keys():
            setattr(arguments, name, _unescaped(getattr(arguments, name)))
    if arguments.hf_file is not None:
        repo = (arguments.model or "").partition(":")[0]
        if repo.count("/") != 1 or not arguments.is_model_named:
            raise InputError("-hff names a file in a repository on the Hub. Give the repository with -hf owner/repo.")
        arguments.model = f"{repo}:{arguments.hf_file}"
    by_reason: dict[str, list[str]] = {}
    for flag, reason in arguments.ignored_flags.items():
        by_reason.setdefault(reason, []).append(flag)
    if by_reason:
        listed = "; ".join(f"{', '.join(flags)} ({reason})" for reason, flags in by_reason.items())
        notices.warning("Ignoring llama.cpp's %s.", listed)
