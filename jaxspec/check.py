"""Say whether a model and a drafter go together, and whether the drafter is worth it on this machine."""

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

from jaxspec.cli import run_as
from jaxspec.engine.options import ModelOptions, require_range
from jaxspec.options import add_model_arguments, model_options, named_drafts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompts", metavar="FILE", help="try the drafter on the first four of your own prompts")
    parser.add_argument("--max-tokens", type=int, default=48, metavar="N", help="of each answer (default: 48)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    require_range("max_tokens", arguments.max_tokens, 8, whole=True)
    options, drafts = model_options(arguments), [name for name in named_drafts(arguments) if name != "none"]
    del options["draft_tokens"]

    from jaxspec.engine.loading import outline_model
    from jaxspec.measuring import pairing

    requests = pairing.trial_requests(arguments.prompts)
    model = outline_model(arguments.model, ModelOptions(**options))
    report: dict[str, Any] = {"model": pairing.describe_model(model)}
    if drafts:
        report |= pairing.try_drafts(model, drafts, requests, arguments.max_tokens)
    else:
        report["drafts"] = pairing.known_drafts(model)
    if arguments.json:
        print(json.dumps(report))
    else:
        for label, *lines in _sections(report):
            for number, line in enumerate(lines):
                print(f"{'' if number else label:<13}{line}")
    if report.get("identical_text") is False:
        sys.exit(1)


def _sections(report: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    """Each is a label and its lines."""
    model = report["model"]
    yield "Model", "{name}: {architecture}, {layers} layers of width {width:,}, {vocabulary:,} tokens".format(**model)
    if "drafts" in report:
        yield "Memory", f"{_size(model['weight_bytes'])} of weights"
        yield "Drafters", *(f"--draft {name}  ({why})" for name, why in report["drafts"].items())
        return

    for drafter in report["drafters"]:
        yield "Drafter", ("{name}: {kind}" + " of width {width:,}" * ("width" in drafter)).format(**drafter)
        yield from ((key.title(), drafter[key]) for key in ("tokenizer", "layers") if key in drafter)
    memory, shares = report["memory"], [f"{share:.0%}" for share in report["acceptance_by_position"]]
    parts = ", ".join(f"{part} {_size(count)}" for part, count in memory.items())
    yield "Memory", f"{_size(sum(memory.values()))}: {parts}"
    yield "Acceptance", f"{', '.join(shares)} at positions 1 to {len(shares)}, over {report['rounds']} rounds"
    yield "Text", "identical to plain decoding" if report["identical_text"] else "DIFFERENT from plain decoding"
    yield "Best length", "{best_draft_tokens}, for an expected {expected_speedup:.2f} times the speed".format(**report)
    yield "Measured", f"{report['measured_speedup']:.2f} times the speed, with the length chosen for each round"
    yield "Also tried", *(f"{flags}: {share:.0%} at position 1" for flags, share in report["tried"].items())
    yield "Verdict", report["verdict"]


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


if __name__ == "__main__":
    run_as("check")
