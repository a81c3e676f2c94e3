"""Answer a prompt or a file of prompts. With neither, on a terminal, chat."""

import argparse
import contextlib
import dataclasses
import os
import shlex
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jaxspec
from jaxspec.cli import flags, run_as
from jaxspec.cli.printing import Printer, cut_notice, fills_the_context
from jaxspec.cli.recording_flags import add_recording_arguments, chosen_recording
from jaxspec.engine.options import Request
from jaxspec.errors import InputError, notices
from jaxspec.progress import PromptBar, stage

if TYPE_CHECKING:
    from jaxspec.engine.answer import Answer
    from jaxspec.engine.engine import Engine
    from jaxspec.engine.results import Result
    from jaxspec.text.prompt_files import PromptRecord

_LISTED_PROBLEMS = 10
_QUIET_SECONDS = 2


class _BatchRow(NamedTuple):
    prompt: "PromptRecord"
    request: Request
    choices: int


class _Prepared(NamedTuple):
    answer: "Answer"
    request: Request
    ids: dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="what is piped in is added to it")
    add("-p", "--prompt", dest="flagged_prompt", metavar="PROMPT", help="the same, as a flag")
    add("-f", "--file", metavar="FILE", help="a text file to add to the prompt")
    add("--image", action="append", metavar="FILE", help="an image to put before the prompt; may be repeated")
    add("--prediction", metavar="FILE", help="a text that the answer will mostly repeat, to draft from")
    add("--prompts", metavar="FILE", help="many prompts: JSON Lines, JSON, CSV or plain text")
    add("--out", metavar="FILE", help="write a line of JSON for each of them, going on where an earlier run stopped")
    add("--parallel", "-np", type=int, metavar="N", help="prompts at once (default: 8 on the native kernels, else 1)")
    flags.add_answer_arguments(parser)
    flags.add_model_arguments(parser)
    flags.add_sampling_arguments(parser)
    add_recording_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    loading, request = flags.model_options(arguments), flags.request_of(arguments)
    drafts, recording = flags.named_drafts(arguments), chosen_recording(arguments)
    given = [each for each in (arguments.prompt, arguments.flagged_prompt, arguments.file) if each is not None]
    if arguments.prompt and not arguments.is_model_named and _names_a_model(word := arguments.prompt):
        raise InputError(
            f"{word} could be a model or a prompt. For a model, type: jaxspec generate --model {shlex.quote(word)} "
            f"PROMPT. For a prompt, type: jaxspec generate -p {shlex.quote(word)}"
        )
    if given and arguments.prompts is not None:
        raise InputError("Both a prompt and --prompts were given. Use one of them.")
    if arguments.out is not None and arguments.prompts is None:
        raise InputError("--out holds the answers to a file of prompts. Give that with --prompts.")
    if not (given or arguments.image) and arguments.prompts is None and sys.stdin and sys.stdin.isatty():
        from jaxspec.cli.chat.loop import run_chat

        run_chat(arguments, recording)
        return

    # What can be read and checked without the model comes first.
    if arguments.prompts is not None:
        rows = _checked_rows(arguments.prompts, request)
        engine = jaxspec.load(arguments.model, drafts or "auto", **loading)
        prepared = _prepare_all(engine, rows, arguments.prompts)
        if arguments.out is not None:
            with recording(engine):
                return _write_batch(engine, rows, prepared, Path(arguments.out).expanduser())
    else:
        text = _prompt_text(arguments)
        engine = jaxspec.load(arguments.model, drafts or "auto", **loading)
        prepared = [_Prepared(answer, request, {}) for answer in engine.prepare(text, request)]

    printer = Printer(engine.tokenizer.decode, arguments.json, arguments.show_drafts, arguments.stats)
    with recording(engine), contextlib.closing(PromptBar()) as bar:
        prepared[0].answer.on_progress = lambda progress: bar.update(*progress)  # Later prompts are read amid text.
        finished = 0
        for chunk in engine.run([each.answer for each in prepared]):
            _, request, ids = prepared[finished]
            printer.show(chunk, ids)
            if chunk.result:
                finished += 1
                if fills_the_context(chunk.result, request.max_tokens):
                    _report_cut(chunk.result, loading["context"])


def _write_batch(engine: "Engine", rows: list[_BatchRow], prepared: list[_Prepared], path: Path) -> None:
    from jaxspec.cli.batch_file import BatchFile, line_start, model_digest

    model = model_digest(engine)
    starts = [line_start(*row[:2], choice, model) for row in rows for choice in range(row.choices)]
    with contextlib.closing(BatchFile(path, starts)) as file, stage("Answering") as show:
        if skipped := file.done:
            notices.info("%s has %s of the %s answers.", path, f"{skipped:,}", f"{len(starts):,}")
        for chunk in engine.run([each.answer for each in prepared[skipped:]]):
            if chunk.result:
                file.add(chunk.result)
                show((file.done - skipped) / (len(starts) - skipped), f"{file.done:,} of {len(starts):,}")


def _report_cut(result: "Result", context: int | None) -> None:
    if context:
        notices.warning("%s A larger --context, or a shorter prompt, leaves it more room.", cut_notice(result))
    else:
        notices.warning("%s The model or the memory allows no more, so shorten the prompt.", cut_notice(result))


def _names_a_model(word: str) -> bool:
    path = os.path.expanduser(word)
    if os.path.isdir(path):
        return any(Path(path).glob("*.gguf")) or os.path.exists(os.path.join(path, "config.json"))
    if word.lower().endswith(".gguf"):
        return os.path.exists(path) or len(word.split()) == 1
    from jaxspec.checkpoints.hub_names import parse_hub_name

    return "/" in word and parse_hub_name(word) is not None


def _prompt_text(arguments: argparse.Namespace) -> str:
    typed = [each for each in (arguments.prompt, arguments.flagged_prompt) if each is not None]
    parts = [each for each in typed if each != "-"]
    if len(parts) > 1:
        raise InputError("Both a prompt and -p were given. Use one of them.")
    if arguments.file is not None:
        parts.append(flags.file_text(arguments.file))
    if sys.stdin and ("-" in typed or not parts):
        parts.append(_read_stdin())
    elif sys.stdin and not sys.stdin.isatty():
        parts.append(_piped_beside_a_prompt())
    if not any(parts):
        raise InputError("The prompt is empty. Give it as an argument, on stdin, or with --prompts FILE.")
    return "\n\n".join(filter(None, parts))


def _piped_beside_a_prompt() -> str:
    """A caller may leave stdin open and never write to it, so a long wait is explained."""
    notice = "Waiting for the input on stdin to end. To use the prompt alone, add </dev/null to the command."
    timer = threading.Timer(_QUIET_SECONDS, notices.warning, [notice])
    timer.start()
    try:
        return _read_stdin()
    except OSError:  # nohup leaves a stdin that is open only for writing.
        return ""
    finally:
        timer.cancel()


def _read_stdin() -> str:
    from jaxspec.text.prompt_files import read_stream

    return read_stream(sys.stdin.buffer, "The input on stdin").removesuffix("\n")


def _checked_rows(path: str, request: Request) -> list[_BatchRow]:
    from jaxspec.text.prompt_files import read_prompts

    rows = []
    for prompt in read_prompts(path, problems := list[tuple[int, str]]()):
        try:
            rows.append(_row(prompt, request))
        except InputError as error:
            problems.append((prompt.line, str(error)))
    _refuse_lines(path, sorted(problems))
    return rows


def _row(prompt: "PromptRecord", request: Request) -> _BatchRow:
    """A row's own settings come before the flags."""
    from jaxspec.serving.rows import row_generation

    own = row_generation(prompt)
    if "logprobs" in own.options:
        raise InputError("The output has no place for logprobs. Leave that out, or send the row to jaxspec serve.")
    return _BatchRow(prompt, dataclasses.replace(request, **own.options), own.choices)


def _prepare_all(engine: "Engine", rows: list[_BatchRow], path: str) -> list[_Prepared]:
    prepared, problems = [], []
    for prompt, request, count in rows:
        try:
            prepared += [
                _Prepared(each, request, prompt.ids) for each in engine.prepare(prompt.messages, request, count)
            ]
        except InputError as error:
            problems.append((prompt.line, str(error)))
    _refuse_lines(path, problems)
    return prepared


def _refuse_lines(path: str, problems: list[tuple[int, str]]) -> None:
    """Names all that is wrong at once, so that a long file need not be run again for each fault."""
    lines = [f"{path}, line {line}: {problem}" for line, problem in problems[:_LISTED_PROBLEMS]]
    if others := [str(line) for line, _ in problems[_LISTED_PROBLEMS:]]:
        shown = ", ".join(others[:100] + (["..."] if len(others) > 100 else []))
        lines.append(f"{len(others):,} more cannot be used either, at lines {shown}.")
    if lines:
        raise InputError("\n".join(lines))


if __name__ == "__main__":
    run_as("generate")
