"""List the models on this machine that jaxspec can run."""

import argparse
import collections
import contextlib
import json
import logging
import os
from typing import Any

from jaxspec.cli import run_as
from jaxspec.errors import InputError, notices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models-dir", metavar="DIR", help="also list the models in this folder")
    parser.add_argument("--json", action="store_true", help="print one JSON list")


def run(arguments: argparse.Namespace) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    from jaxspec.checkpoints.local_models import cached_models, models_in

    names, rows = cached_models() + (models_in(arguments.models_dir) if arguments.models_dir else []), []
    notices.setLevel(logging.ERROR)  # They would speak of fetching.
    for name in names:
        with contextlib.suppress(InputError):  # The cache also holds other programs' models, and heads.
            rows.append(_described(name))
    if arguments.json:
        return print(json.dumps(rows))
    if not rows:
        return print("No model is here yet. Fetch one with: jaxspec pull HuggingFaceTB/SmolLM2-360M-Instruct")
    table = [("MODEL", "SIZE", "TYPE", "DRAFTER")]
    table += [(row["model"], f"{row['bytes'] / 1e9:.2f} GB", row["type"], row["drafter"]) for row in rows]
    name_width, size_width, type_width, _ = (max(map(len, column)) for column in zip(*table, strict=True))
    for name, size, type, drafter in table:
        print(f"{name:{name_width}}  {size:>{size_width}}  {type:{type_width}}  {drafter}")


def _described(name: str) -> dict[str, Any]:
    import gguf

    from jaxspec.checkpoints import open_checkpoint
    from jaxspec.engine.loading.draft_choice import DraftChoice
    from jaxspec.engine.loading.model import open_target
    from jaxspec.engine.options import ModelOptions

    checkpoint = open_checkpoint(name)
    model, sizes = open_target(checkpoint, ModelOptions()), collections.Counter[str]()
    for tensor in checkpoint.tensors.values():
        sizes[tensor.type] += tensor.nbytes
    mixes = {each.value: each.name.partition("_")[2] for each in gguf.LlamaFileType}
    type = mixes.get(checkpoint.config.get("general.file_type", -1)) or sizes.most_common()[0][0]
    return {
        "model": name,
        "bytes": sizes.total(),
        "type": type,
        "drafter": next(DraftChoice(model).automatic(), "ngram"),
    }


if __name__ == "__main__":
    run_as("list")
