"""The flags that commands share."""

import argparse
import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from jaxspec.cli.llama_cpp_flags import add_llama_cpp_arguments, settle_llama_cpp_flags
from jaxspec.engine.options import (
    DEFAULT_MODEL,
    KV_TYPES,
    ModelOptions,
    Option,
    Request,
    Sampling,
    options_of,
    require_draft_tokens,
)
from jaxspec.errors import InputError, flag
from jaxspec.text.reply import REASONING_LEVELS

Holder = TypeVar("Holder")

# llama.cpp's values of --spec-type, and the --draft that each stands for; None where the drafter is a file.
_SPEC_TYPES = {"none": "none", "draft-mtp": "mtp"} | dict.fromkeys(
    ("draft-simple", "draft-eagle3", "draft-dflash", "draft-dspark")
)


def _draft_tokens(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def inverse(text: str) -> float | None:
    return 1 / float(text) if float(text) else None


def layer_ids(text: str) -> list[int] | str:
    ids = re.findall(r"[^][,;\s]+", text)
    return list(map(int, ids)) if ids and all(map(str.isdecimal, ids)) else text


class _LlamaCppForm(argparse.Action):
    """Under llama.cpp's names for a flag, which come last, the values in `const` stand for the default."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        is_theirs = option in (self.option_strings[1:] or self.option_strings) or (option, value) == ("--threads", -1)
        setattr(namespace, self.dest, None if is_theirs and value in self.const else value)


class _NamedModel(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        namespace.earlier_models = [*namespace.earlier_models, namespace.model] if namespace.is_model_named else []
        namespace.model, namespace.is_model_named = value, True


def reasoning_level(text: str) -> str | None:
    """llama.cpp has on and auto beside off."""
    if text.lower() not in (*REASONING_LEVELS, "on", "auto"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a level. Use one of: {', '.join(REASONING_LEVELS)}.")
    return {"on": "medium", "auto": None}.get(text.lower(), text.lower())


_READERS: dict[str, Callable[[str], Any]] = {"draft_layers": layer_ids, "reasoning": reasoning_level}


def add_flags(group: Any, holder: type, start: str | None = None, stop: str | None = None) -> None:
    """Gives a parser, or a group of one, the flags of a dataclass's options, from `start` up to before `stop`."""
    options = options_of(holder)
    names = list(options)
    for name in names[names.index(start) if start else 0 : names.index(stop) if stop else None]:
        option = options[name]
        parsing = {"dest": name, "help": option.help, **_parsing(name, option), **option.parsing}
        group.add_argument(
            flag(f"no_{name}" if parsing.get("action") == "store_false" else name), *option.flags, **parsing
        )
        if option.hidden_flags:
            group.add_argument(*option.hidden_flags, **parsing | {"help": argparse.SUPPRESS})


def _parsing(name: str, option: Option) -> dict[str, Any]:
    if option.kind is bool:
        return {"action": "store_false" if option.default else "store_true", "default": option.default}
    if option.choices and name not in _READERS:
        parsing: dict[str, Any] = {"type": str.lower, "choices": option.choices}
    else:
        parsing = {
            "type": option.kind if option.kind in (int, float) else _READERS.get(name),
            "metavar": option.metavar,
        }
    if option.unset:
        parsing |= {"action": _LlamaCppForm, "const": option.unset}
    if option.default not in (None, ()):
        parsing |= {"default": option.default, "help": f"{option.help} (default: {option.default})"}
    return parsing


def checked(holder: Callable[..., Holder], arguments: argparse.Namespace, **settled: Any) -> Holder:
    """The dataclass as the flags fill it. `settled` come before them."""
    given = {field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(holder)} | settled  # type: ignore[arg-type]
    return holder(**{name: value for name, value in given.items() if value is not None})


def add_model_arguments(parser: argparse.ArgumentParser, positional: bool = False) -> None:
    """With `positional`, the model may also be the command's first word."""
    if positional:
        parser.add_argument("first_word", nargs="?", metavar="MODEL", help="the same as --model")
    group = parser.add_argument_group("model")
    group.add_argument(
        *("--model", "-m", "-hf"),
        action=_NamedModel,
        default=DEFAULT_MODEL,
        metavar="M",
        help="a Hub id (owner/repo, or owner/repo:Q4_K_M), a folder or a .gguf file " + f"(default: {DEFAULT_MODEL})",
    )
    parser.set_defaults(is_model_named=False, earlier_models=[], first_word=None, after_parsing=_settle)
    add_flags(group, ModelOptions, stop="max_draft_tokens")
    group.add_argument(
        *("--draft", "-md", "--spec-draft-model"),
        action="append",
        metavar="D",
        help="auto (the default), best, none, ngram, mtp, a head or any smaller model; may be repeated",
    )
    group.add_argument("--spec-type", type=str.lower, action="append", metavar="TYPE", help="llama.cpp's way to say it")
    group.add_argument(
        "--draft-tokens", type=_draft_tokens, default="auto", metavar="auto|N", help="drafts a round (default: auto)"
    )
    add_flags(group, ModelOptions, "max_draft_tokens", "kv_rotation")
    group.add_argument("-ctv", dest="value_type", type=str.lower, choices=KV_TYPES, help="the same setting")
    add_flags(group, ModelOptions, "kv_rotation", "rope_scaling")
    group = parser.add_argument_group("a longer context", "These override the model's own RoPE settings.")
    add_flags(group, ModelOptions, "rope_scaling", "coordinator")
    group = parser.add_argument_group("several hosts", "Run the same command on each, with its own --process-id.")
    add_flags(group, ModelOptions, "coordinator")

    def other_names(*flags: str, dest: str, **options: Any) -> None:
        parser.add_argument(*flags, dest=dest, default=argparse.SUPPRESS, help=argparse.SUPPRESS, **options)

    other_names("-hfr", "--hf-repo", "-mu", "--model-url", dest="model", action=_NamedModel)
    other_names("--model-draft", "-hfd", "-hfrd", "--hf-repo-draft", "--spec-draft-hf", dest="draft", action="append")
    other_names("--cache-type-v", dest="value_type", type=str.lower, choices=KV_TYPES)
    other_names("--rope-freq-scale", dest="rope_scale", type=inverse)
    add_llama_cpp_arguments(parser)


def _settle(arguments: argparse.Namespace) -> None:
    if arguments.first_word is not None:
        if arguments.is_model_named:
            hint = " Give a first message with -p." if "first_message" in arguments else ""
            raise InputError(f"Both {arguments.first_word} and --model name a model. Use one of them.{hint}")
        arguments.model, arguments.is_model_named = arguments.first_word, True
    settle_llama_cpp_flags(arguments)
    require_draft_tokens(arguments.draft_tokens)
    if arguments.value_type and arguments.kv_type not in (ModelOptions.kv_type, arguments.value_type):
        raise InputError("-ctk and -ctv differ, and keys and values share one type. Give the same one to both.")
    arguments.kv_type = arguments.value_type or arguments.kv_type


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", "Defaults are the model's own where its files state them.")
    add_flags(group, Sampling)


def add_template_arguments(parser: argparse.ArgumentParser, reasoning_help: str) -> None:
    add = parser.add_argument
    add("--reasoning", type=reasoning_level, metavar="LEVEL", help=f"{', '.join(REASONING_LEVELS)}: {reasoning_help}")
    add("--chat-template-kwargs", metavar="JSON", help="variables for the chat template")


def add_system_arguments(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("--system", "-sys", "--system-prompt", metavar="TEXT", help=help)
    parser.add_argument("-sysf", "--system-prompt-file", help=argparse.SUPPRESS)


def add_answer_arguments(parser: argparse.ArgumentParser) -> None:
    """What `generate` and `chat` share."""
    add = parser.add_argument
    add_system_arguments(parser, "a system message")
    add("--raw", "-no-cnv", "--no-conversation", action="store_true", help="continue the text, with no chat template")
    add_template_arguments(parser, "how much to reason (default: the model's own)")
    add("--json-schema", "-j", metavar="SCHEMA", help="a JSON schema, or its file, that the answer must match")
    add("-jf", "--json-schema-file", dest="json_schema", help=argparse.SUPPRESS)
    add("--grammar", metavar="GBNF", help="a grammar in llama.cpp's form, or its file, that the answer must match")
    add("--grammar-file", dest="grammar", help=argparse.SUPPRESS)
    add("--regex", metavar="PATTERN", help="a regular expression that the whole answer must match")
    add("--choice", action="append", metavar="TEXT", help="one of the answers that are allowed; repeat it for each")
    add("--show-drafts", action="store_true", help="colour the drafts that were accepted")
    add("--no-stats", dest="stats", action="store_false", help="leave out the line of statistics after an answer")
    add("--json", action="store_true", help="print one JSON object for each answer")


def model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `jaxspec.load`, without the model and the draft."""
    return vars(checked(ModelOptions, arguments)) | {"draft_tokens": arguments.draft_tokens}


def named_drafts(arguments: argparse.Namespace) -> list[str]:
    """What --draft and --spec-type ask for; empty where neither was given."""
    files, drafts = arguments.draft or [], []
    for kind in (kind.strip() for kinds in arguments.spec_type or () for kind in kinds.split(",")):
        if not kind.startswith("ngram-") and kind not in _SPEC_TYPES:
            raise InputError(f"--spec-type is {kind!r}. Use one of: {', '.join(_SPEC_TYPES)}, ngram-*.")
        draft = _SPEC_TYPES.get(kind, "ngram")
        if draft is None and not files:
            raise InputError(f"--spec-type {kind} needs the drafter's file. Give it with -md.")
        if draft and not (draft == "mtp" and files):  # With -md, that head has a file of its own.
            drafts.append(draft)
    return drafts if drafts == ["none"] else drafts + files


def sampling_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `Engine.generate`."""
    return vars(checked(Sampling, arguments))


def request_of(arguments: argparse.Namespace) -> Request:
    """What the flags of `generate`, `chat` or `serve` ask with each prompt."""
    settled: dict[str, Any] = {}
    if arguments.chat_template_kwargs is not None:
        settled["template_variables"] = _json_object(arguments.chat_template_kwargs, "--chat-template-kwargs")
    if getattr(arguments, "system_prompt_file", None) is not None:
        settled["system"] = file_text(arguments.system_prompt_file)
    if getattr(arguments, "prediction", None) is not None:
        settled["prediction"] = file_text(arguments.prediction)
    if getattr(arguments, "image", None):
        from jaxspec.text.images import data_url

        settled["images"] = list(map(data_url, arguments.image))
    if getattr(arguments, "grammar", None) and "::=" not in arguments.grammar:
        settled["grammar"] = file_text(arguments.grammar)
        if not settled["grammar"]:  # To the engine, as in llama.cpp's requests, that means no grammar.
            raise InputError(f"{arguments.grammar} is empty. Write a grammar in it, with a rule named root.")
    if getattr(arguments, "json_schema", None) is not None:
        from jaxspec.text.grammars.constraint import Constraint

        schema = _json_object(arguments.json_schema, "--json-schema")
        settled["json_schema"] = Constraint.of(None, "none", True, schema).schema or {}
    return checked(Request, arguments, **settled)


def file_text(name: str) -> str:
    from jaxspec.text.prompt_files import read_text

    return read_text(Path(name).expanduser()).removesuffix("\n")


def _json_object(given: str, flag_name: str) -> dict[str, Any]:
    """`given` is the JSON itself, or the name of its file."""
    from jaxspec.text.prompt_files import without_fence

    is_inline = given.lstrip().startswith("{")
    source, text = (flag_name, given) if is_inline else (f"{flag_name} {given}", file_text(given))
    try:
        value = json.loads(without_fence(text))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON: {error}. Give an object, or the path of its file.") from None
    if not isinstance(value, dict):
        raise InputError(f"{source} does not hold a JSON object. Give one, in braces.")
    return value
