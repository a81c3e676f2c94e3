"""`jaxspec COMMAND`, and what all commands share: how they start and how they end."""

import argparse
import atexit
import gc
import importlib
import importlib.util
import logging
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from jaxspec.errors import InputError, StuckError, naming_flags, notices, restoring_interrupts

# Each is a module of this package, with `add_arguments(parser)` and `run(arguments)`.
COMMANDS = ("generate", "chat", "bench", "train", "serve", "convert", "check", "list", "pull", "rm")


class _Parser(argparse.ArgumentParser):
    # A private method: argparse's one public switch, allow_abbrev, would take all abbreviations away.
    def _get_option_tuples(self, word: str) -> Any:
        """argparse asks this which flags an unknown word might stand for. The answers are llama.cpp's."""
        if re.fullmatch(r"-[a-z]{2}[a-z-]*", word):  # -mg is not -m g.
            return []
        name, equals, value = word.partition("=")
        if name.startswith("--"):  # --top_k is --top-k.
            name = name.replace("_", "-")
        found = super()._get_option_tuples(name + equals + value)
        # An abbreviation stands for one of the flags that --help shows.
        return [each for each in found if each[1] == name] or [
            each for each in found if each[0].help != argparse.SUPPRESS
        ]


@naming_flags()
def main(argv: Sequence[str] | None = None) -> NoReturn:
    parser = _Parser(prog="jaxspec", description="Exact speculative decoding for local language models.")
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    argv = sys.argv[1:] if argv is None else argv
    names = [name for name in argv[:1] if name in COMMANDS] or COMMANDS  # The others would only slow its start.
    modules = {name: importlib.import_module(f"jaxspec.{name}") for name in names}
    for name, module in modules.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    if arguments.version:
        from importlib.metadata import version

        print("jaxspec", version("jaxspec-llm"))
        parser.exit()
    if arguments.command is None:
        parser.exit(2, parser.format_help())

    # Start-up makes a million long-lived objects, and looking through them for cycles took a sixth of its time.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)  # Python would look through them again as it exits.
    notices.handlers = [logging.StreamHandler()]
    notices.setLevel(logging.INFO)
    notices.propagate = False
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        if "after_parsing" in arguments:
            arguments.after_parsing(arguments)
        with restoring_interrupts():
            modules[arguments.command].run(arguments)
        sys.stdout.flush()
    except InputError as error:
        print(f"jaxspec: {error}", file=sys.stderr, flush=True)
        (os._exit if isinstance(error, StuckError) else sys.exit)(2)
    except BrokenPipeError:
        _discard_output()
    except OSError as error:  # Such as a full disk.
        print(f"jaxspec: {error}", file=sys.stderr, flush=True)
        _discard_output()
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0)


def _discard_output() -> None:
    """Points stdout and stderr at nothing, because Python flushes them at exit and would fail a second time."""
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise InputError(f"This needs {', '.join(missing)}. In jaxspec's folder, run: pip install '.[{extra}]'")


def run_as(command: str) -> NoReturn:
    """For `python -m jaxspec.COMMAND`."""
    main([command, *sys.argv[1:]])
