"""The models that are on this machine: in a folder, or in the Hub's cache. This imports no JAX."""

import contextlib
import os
from pathlib import Path
from typing import Any

from jaxspec.checkpoints.checkpoint import names_a_head
from jaxspec.checkpoints.choosing import gguf_models, is_drafter_file
from jaxspec.checkpoints.hub_names import parse_hub_name
from jaxspec.checkpoints.safetensors_folder import has_safetensors
from jaxspec.errors import InputError
from jaxspec.files import read_json, shard_names


def _ggufs(names: list[str]) -> list[str]:
    return [name for name in gguf_models(names) if not is_drafter_file(name)]


def models_in(folder: str) -> list[str]:
    """The paths of its GGUF files, and of the models in the folders directly within it. Heads are left out."""
    root = Path(folder).expanduser()
    try:
        found = [root / name for name in _ggufs(os.listdir(root))]
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}. Check its path.") from None
    for inner in sorted(path for path in root.glob("[!.]*") if path.is_dir()):
        with contextlib.suppress(OSError, InputError):
            if not has_safetensors(names := os.listdir(inner)):
                found += [inner / name for name in _ggufs(names)]
            elif not names_a_head(read_json(inner / "config.json")):
                found.append(inner)
    return list(map(str, found))


def scan_cache() -> Any:
    """huggingface_hub's account of its cache, or None if there is no cache."""
    import huggingface_hub

    with contextlib.suppress(huggingface_hub.CacheNotFound):
        return huggingface_hub.scan_cache_dir()
    return None


def cached_models() -> list[str]:
    """The Hub's names for all that may be a model."""
    cache, found = scan_cache(), set()
    for repo in (repo for repo in (cache.repos if cache else ()) if repo.repo_type == "model"):
        for revision in repo.revisions:
            names = [file.file_path.relative_to(revision.snapshot_path).as_posix() for file in revision.files]
            found.update([repo.repo_id] if has_safetensors(names) else [])
            found.update(f"{repo.repo_id}:{name}" for name in _ggufs(names))
    return sorted(found)


def stored_bytes(source: str) -> int:
    """The size of a model's weights, or 0 if they are not here."""
    path: Path | None = Path(source).expanduser()
    if name := parse_hub_name(source):
        from jaxspec.checkpoints.hub import find_cached

        path = find_cached(name)[0]
    if path is None:
        return 0
    files = [*path.glob("*.safetensors"), *path.glob("*.gguf"), *map(path.parent.joinpath, shard_names(path.name))]
    return sum(file.stat().st_size for file in files if file.is_file())
