"""Fetch a model from the Hub, with its best drafter and its image encoder."""

import argparse

from jaxspec.cli import run_as
from jaxspec.engine.options import ModelOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="owner/repo, or owner/repo:Q4_K_M")
    parser.add_argument("--draft", action="append", metavar="D", help="fetch this drafter instead, or none")


def run(arguments: argparse.Namespace) -> None:
    from jaxspec.checkpoints.encoders import encoder_files
    from jaxspec.engine.loading.drafters import open_drafts
    from jaxspec.engine.loading.model import open_target

    model = open_target(arguments.model, ModelOptions())
    encoder_files(model.source.checkpoint)
    drafters = " and ".join(draft.name for draft in open_drafts(model, arguments.draft or "best", "auto"))
    print(f"{arguments.model} is here" + (f", with {drafters} to draft." if drafters else "."))


if __name__ == "__main__":
    run_as("pull")
