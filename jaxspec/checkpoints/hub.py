"""Turns a Hub id into local files: from the cache when they are all there, otherwise by downloading them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import huggingface_hub  # It imports its parts on first use. A cached model needs none of the slow ones.
from huggingface_hub import constants

from jaxspec.checkpoints.checkpoint import Checkpoint
from jaxspec.checkpoints.choosing import choose_gguf, drafter_beside, encoder_beside, gguf_models, is_variant
from jaxspec.checkpoints.hub_names import HubName
from jaxspec.checkpoints.preview import previewing
from jaxspec.checkpoints.safetensors_folder import INDEX_FILE, has_safetensors, read_config, weight_names
from jaxspec.checkpoints.torch_file import TORCH_FILE, is_pickled_head
from jaxspec.errors import InputError, notices
from jaxspec.files import require_shards, shard_names
from jaxspec.storage import recall, remember

_LISTING_TIMEOUT_S = 10
_SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX_FILE,
)
_OLDER_TOKENIZER_FILES = ("vocab.json", "merges.txt")
_OPTIONAL_FILES = (
    "added_tokens.json",
    "preprocessor_config.json",
    "processor_config.json",
)  # A cached model is whole without them.
_MAIN = "main"


class _Remote(NamedTuple):
    """A model whose small files are here, and whose weights may not be."""

    small_files: list[Path]
    shards: list[str]


def fetch(name: HubName, vet: Callable[[Checkpoint], None] | None = None) -> Path:
    """The local GGUF file or safetensors folder. `vet` sees the headers first, and may refuse the download."""
    cached, is_certain = find_cached(name)
    if cached and is_certain:
        return cached
    from huggingface_hub.errors import RevisionNotFoundError

    try:
        if cached and not name.may_have_moved:  # If another program fetched it, its own commit's listing may settle it.
            for commit in {folder.name for folder in _snapshots(name) if not _files_of(name, folder)[1]}:
                with contextlib.suppress(RevisionNotFoundError):
                    _list_files(dataclasses.replace(name, revision=commit))
            if (found := find_cached(name))[0] and found[1]:
                return found[0]
        return _download(name, vet)
    except InputError:
        raise
    except Exception as error:  # the client's transport errors have no base class that lasts across its versions
        if cached:
            return cached
        raise _explain(name, error) from error


@contextlib.contextmanager
def headers_of(name: HubName) -> Iterator[Checkpoint]:
    """The model without its weights, which read as zeros."""
    with contextlib.ExitStack() as stack:
        try:
            checkpoint = stack.enter_context(previewing(name, *_look_up(name)))
        except InputError:
            raise
        except Exception as error:
            raise _explain(name, error) from error
        yield checkpoint


def fetch_tokenizer(name: HubName) -> Path:
    """A local folder with the repository's small files, and perhaps without its weights."""
    cached, _ = find_cached(name)
    if cached and not name.may_have_moved:
        return cached
    return fetch_files(name, ["config.json", *_SMALL_FILES, *_OPTIONAL_FILES])


def fetch_files(name: HubName, files: list[str]) -> Path:
    """A local folder with those of the files that the repository has."""
    try:
        return Path(huggingface_hub.snapshot_download(name.repo, revision=name.revision, allow_patterns=files))
    except Exception as error:
        raise _explain(name, error) from error


def find_cached(name: HubName) -> tuple[Path | None, bool]:
    """A loadable cached copy, and whether the Hub is known to have no better one."""
    fallback = None
    for folder in _snapshots(name):
        with contextlib.suppress(OSError, ValueError):  # InputError is among these.
            path, is_certain = _in_snapshot(name, folder)
            if is_certain:
                return path, not name.may_have_moved
            fallback = fallback or path
    return fallback, False


def _in_snapshot(name: HubName, folder: Path) -> tuple[Path | None, bool]:
    cached, listed = _files_of(name, folder)
    if listed:
        with contextlib.suppress(InputError):
            return _among(name, folder, listed), True
    path = _among(name, folder, cached)
    if name.tag and is_variant(path.name, name.tag):
        return None, False
    is_whole = bool(name.tag) or (path == folder and ("tokenizer.json" in cached or is_pickled_head(folder, cached)))
    return path, is_whole and not listed


def _among(name: HubName, folder: Path, names: set[str]) -> Path:
    """The model that `name` chooses among these files. All its parts must be in the folder."""
    if not name.tag and has_safetensors(names):
        small_files = names.intersection(_SMALL_FILES)
        require_shards(folder, ["config.json", *small_files, *weight_names(folder, names)])
        return folder
    if not name.tag and not gguf_models(names) and is_pickled_head(folder, names):
        return require_shards(folder, [TORCH_FILE])[0].parent
    return require_shards(folder, shard_names(choose_gguf(name.repo, names, name.tag)))[0]


def _neighbours(name: HubName) -> tuple[Path, set[str]]:
    """The snapshot of a cached model, and the files of its commit."""
    parts = model.parts if (model := find_cached(name)[0]) else ()
    if not parts:
        return Path(), set()
    snapshot = _cache_of(name) / "snapshots" / parts[parts.index(_cache_of(name).name) + 2]
    cached, listed = _files_of(name, snapshot)
    return snapshot, listed or cached


def drafter_in_repository(name: HubName, model_file: str) -> HubName | None:
    """The drafter that is published beside a cached model, at the model's commit."""
    snapshot, names = _neighbours(name)
    file = drafter_beside(model_file, names, is_one_repository=True)
    return HubName(name.repo, file, snapshot.name) if file else None


def encoder_in_repository(name: HubName, model_file: str, may_fetch: bool) -> Path | None:
    """The same for an mmproj. One that is here comes first."""
    snapshot, names = _neighbours(name)
    if file := encoder_beside(model_file, [each for each in names if (snapshot / each).exists()], True):
        return snapshot / file
    if may_fetch and (file := encoder_beside(model_file, names, True)):
        notices.info("Fetching the image encoder %s from %s", file, name.repo)
        return fetch_files(HubName(name.repo, None, snapshot.name), [file]) / file
    return None


def _snapshots(name: HubName) -> Iterator[Path]:
    """The cache's folder for a revision, and then its earlier ones, newest first: any download moves a branch on."""
    # The client takes long to import, and lists snapshots only by a scan of the whole cache. Its layout is documented.
    cache, revision = _cache_of(name), name.revision or _MAIN
    with contextlib.suppress(OSError, ValueError):
        commit = revision if name.is_pinned else (cache / "refs" / revision).read_text("utf-8")
        if (folder := cache / "snapshots" / commit).is_dir():
            yield folder
    with contextlib.suppress(OSError, ValueError):
        named = {ref.read_text("utf-8") for ref in cache.glob("refs/**/*") if ref.is_file()}
        for folder in sorted(cache.glob("snapshots/*/"), key=_first_download, reverse=True):
            # Another branch may hold another model. What other programs fetched counts as main's, unless it has a ref.
            origin = recall("revisions", [name.repo, folder.name]) or {"name": None if folder.name in named else _MAIN}
            if origin["name"] == revision:
                yield folder


def _first_download(snapshot: Path) -> float:
    return min((path.lstat().st_mtime for path in snapshot.iterdir()), default=0)


def _cache_of(name: HubName) -> Path:
    root = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return root / f"models--{name.repo.replace('/', '--')}"


def _files_of(name: HubName, snapshot: Path) -> tuple[set[str], set[str] | None]:
    """The files that are here, and the repository's if they were ever listed."""
    cached = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
    listing = recall("listings", [name.repo, snapshot.name])
    return cached, set(listing["files"]) if listing else None


def _list_files(name: HubName) -> set[str]:
    listing = huggingface_hub.model_info(name.repo, revision=name.revision, timeout=_LISTING_TIMEOUT_S)
    names, revision = {file.rfilename for file in listing.siblings or ()}, name.revision or _MAIN
    remember("listings", [name.repo, listing.sha], {"files": sorted(names)})
    if revision == _MAIN or not (_cache_of(name) / "snapshots" / str(listing.sha)).exists():
        remember("revisions", [name.repo, listing.sha], {"name": revision})
    return names


def _look_up(name: HubName) -> _Remote:
    names = _list_files(name)
    remote = _choose_files(name, names)
    if missing := [shard for shard in remote.shards if shard not in names]:
        raise InputError(f"The shard {missing[0]} is missing from {name.repo}. Use another copy of the model.")
    return remote


def _choose_files(name: HubName, names: set[str]) -> _Remote:
    if not name.tag and has_safetensors(names):
        if "config.json" not in names:
            raise InputError(
                f"{name.repo} has no config.json. Give a whole model, not an adapter or a single component."
            )
        config = _download_file(name, "config.json")
        read_config(config.parent, name.repo)
        wanted = _SMALL_FILES if "tokenizer.json" in names else _SMALL_FILES + _OLDER_TOKENIZER_FILES
        small_files = [_download_file(name, file) for file in sorted(names.intersection(wanted + _OPTIONAL_FILES))]
        return _Remote([config, *small_files], weight_names(config.parent, names))
    if not name.tag and not gguf_models(names) and {TORCH_FILE, "config.json"} <= names:
        config = _download_file(name, "config.json")
        if is_pickled_head(config.parent, names):
            return _Remote([config], [TORCH_FILE])
    return _Remote([], shard_names(choose_gguf(name.repo, names, name.tag)))


def _download(name: HubName, vet: Callable[[Checkpoint], None] | None) -> Path:
    """Weights come last, so that an interrupted download never looks complete."""
    remote = _look_up(name)
    plan = [
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name.repo, shard, revision=name.revision))
        for shard in remote.shards
    ]
    missing_bytes = sum(
        file.size or 0
        for shard, file in zip(remote.shards, plan, strict=True)
        if not isinstance(huggingface_hub.try_to_load_from_cache(name.repo, shard, revision=file.commit_hash), str)
    )
    if missing_bytes and vet and remote.shards != [TORCH_FILE]:
        with previewing(name, *remote) as checkpoint:
            vet(checkpoint)
    if missing_bytes:
        what = remote.shards[0] if len(remote.shards) == 1 else f"{len(remote.shards)} shards"
        notices.info("Fetching %s (%s MB) from %s", what, f"{missing_bytes / 1e6:,.0f}", name.repo)
    first, *_ = [_download_file(name, shard) for shard in remote.shards]
    return first.parent if remote.small_files else first


def _download_file(name: HubName, file: str) -> Path:
    return Path(huggingface_hub.hf_hub_download(name.repo, file, revision=name.revision))


def _explain(name: HubName, error: Exception) -> InputError:
    from huggingface_hub import errors

    repo = name.repo
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{repo} has no revision {name.revision}. Give a branch, a tag or a commit, or leave it out.")
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login` "
            "or set HF_TOKEN."
        )
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 403, 404):
        return InputError(
            f"{repo} is neither a local path nor a model that the Hub will serve. Check the spelling; "
            "for a private model, run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, OSError) and error.strerror and not isinstance(error, ConnectionError | TimeoutError):
        return InputError(
            f"Cannot save {repo} in {constants.HF_HUB_CACHE}: {error.strerror}. "
            "Make room there, or set HF_HOME to a writable folder."
        )
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return InputError(
        f"Cannot download {repo}, and it is not fully cached ({cause}). Check the network connection and that "
        "HF_HUB_OFFLINE is unset, or give a local folder or .gguf file."
    )
