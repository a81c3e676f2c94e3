"""The flags that commands share."""

import argparse
import dataclasses
from typing import Any

from jaxspec.engine.options import CHOICES, DEFAULT_MODEL, ModelOptions, Sampling, flag, require_draft_tokens


def _draft_tokens(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")

    def choice(name: str, help: str) -> None:
        default = getattr(ModelOptions, name)
        group.add_argument(
            flag(name), type=str.lower, choices=CHOICES[name], default=default, help=f"{help} (default: {default})"
        )

    group.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        metavar="M",
        help="a Hub id (owner/repo, or owner/repo:Q4_K_M), a folder or a .gguf file (default: %(default)s)",
    )
    choice("quantize", "pack float weights at load")
    group.add_argument(
        "--draft",
        action="append",
        metavar="D",
        help="auto (the default), none, ngram, mtp, or a smaller model; may be repeated",
    )
    group.add_argument(
        "--draft-tokens", type=_draft_tokens, default="auto", metavar="auto|N", help="drafts a round (default: auto)"
    )
    choice("draft_precision", "exact keeps a drafter's stored weights")
    group.add_argument(
        "--context", type=int, metavar="N", help="tokens of prompt and answer (default: 8192, or as needed)"
    )
    choice("kv_type", "how the cache stores keys and values")
    group.add_argument(
        "--no-kv-rotation", dest="kv_rotation", action="store_false", help="quantise the cache without rotating it"
    )
    choice("backend", "which kernels run the model")
    choice("device", "where the model runs")
    group.add_argument("--devices", type=int, default=1, metavar="N", help="how many devices (only 1 is supported)")
    group.add_argument(
        "--threads", type=int, metavar="N", help="threads of the native kernels (default: the usable cores)"
    )


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", "Defaults are the model's own where its files state them.")
    group.add_argument("--max-tokens", type=int, metavar="N", help="stop after so many tokens")
    group.add_argument("--temperature", type=float, metavar="T", help="0 always takes the likeliest token")
    group.add_argument("--top-k", type=int, metavar="K", help="keep the K likeliest tokens; 0 keeps all")
    group.add_argument(
        "--top-p", type=float, metavar="P", help="keep the likeliest tokens up to this total probability"
    )
    group.add_argument("--min-p", type=float, metavar="P", help="drop tokens less likely than P times the likeliest")
    group.add_argument(
        "--repeat-penalty", type=float, metavar="R", help="above 1, discourages tokens already in the text"
    )
    group.add_argument("--seed", type=int, metavar="S", help="one seed gives one text, with any drafter")
    group.add_argument("--stop", action="append", metavar="TEXT", help="stop before this text; may be repeated")
    group.add_argument("--ignore-eos", action="store_true", help="go on past the model's end token")


def _checked(kind: type, arguments: argparse.Namespace) -> dict[str, Any]:
    return dataclasses.asdict(
        kind(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(kind)})
    )


def model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `jaxspec.load`, without the model and the draft."""
    require_draft_tokens(arguments.draft_tokens)
    return _checked(ModelOptions, arguments) | {"draft_tokens": arguments.draft_tokens}


def sampling_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `Engine.generate`."""
    return _checked(Sampling, arguments)
