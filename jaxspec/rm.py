"""Delete a model from the Hub's cache, which other programs share."""

import argparse
import dataclasses
import sys
from typing import Any

from jaxspec.cli import run_as
from jaxspec.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="owner/repo for all its files, or owner/repo:Q4_K_M for one")
    parser.add_argument("--yes", "-y", action="store_true", help="do not ask")


def run(arguments: argparse.Namespace) -> None:
    from jaxspec.checkpoints.hub_names import parse_hub_name
    from jaxspec.checkpoints.local_models import scan_cache

    name, cache = parse_hub_name(arguments.model), scan_cache()
    repos = {repo.repo_id: repo for repo in (cache.repos if cache else ()) if repo.repo_type == "model"}
    if name is None or name.repo not in repos:
        raise InputError(f"{arguments.model} is not in the Hub's cache. jaxspec list shows the models that are.")
    repo = repos[name.repo]
    revisions = [each for each in repo.revisions if name.revision in (None, each.commit_hash, *each.refs)]
    if not revisions:
        raise InputError(f"The cache has no revision {name.revision} of {name.repo}. Leave it out for all of them.")
    files = {
        file: file.file_path.relative_to(each.snapshot_path).as_posix() for each in revisions for file in each.files
    }
    # A fork may have the same commits.
    plan = dataclasses.replace(cache, repos=frozenset([repo])).delete_revisions(
        *(each.commit_hash for each in revisions)
    )
    if name.tag:
        from jaxspec.checkpoints.choosing import choose_gguf
        from jaxspec.files import shard_names

        shards = shard_names(choose_gguf(name.repo, set(files.values()), name.tag))
        files = {file: path for file, path in files.items() if path in shards}
        plan = _only(plan, repo, set(files))
    print(f"This deletes {plan.expected_freed_size / 1e9:.2f} GB from {repo.repo_path}, which other programs may use:")
    print(*(f"  {path}" for path in sorted(set(files.values()))), sep="\n")
    if not arguments.yes:
        print("Delete it? [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise InputError("Nothing was deleted. Answer y, or give --yes.")
    plan.execute()


def _only(plan: Any, repo: Any, files: set[Any]) -> Any:
    """The plan for some files alone. Their links go as references do, before the data."""
    used = {file.blob_path for revision in repo.revisions for file in revision.files - files}
    blobs = {file.blob_path: file.size_on_disk for file in files if file.blob_path not in used}
    links = frozenset(file.file_path for file in files) - blobs.keys()
    nothing = {"repos": frozenset[Any](), "snapshots": frozenset[Any]()}
    return dataclasses.replace(
        plan, expected_freed_size=sum(blobs.values()), blobs=frozenset(blobs), refs=links, **nothing
    )


if __name__ == "__main__":
    run_as("rm")
