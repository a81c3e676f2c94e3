"""Picks a model's weights out of a list of file names, from a folder or from the Hub."""

import re
from collections.abc import Collection

from jaxspec.errors import InputError
from jaxspec.files import SHARD_SUFFIX, shard_names

_DEFAULT_TAGS = ("Q4_K_M", "Q8_0", "Q4_0")
_DRAFTER_PREFIXES = ("mtp-", "eagle3-", "dspark-", "dflash-")  # In the order in which `--draft auto` prefers them.
_DRAFTER_TAGS = ("Q8_0", "Q4_K_M", "Q4_0")
_TYPE_SUFFIX = re.compile(r"[-._](UD-)?([IT]?Q\d\w*|B?F16|F32|(MX|NV)FP4\w*)$", re.IGNORECASE)
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def gguf_models(names: Collection[str]) -> list[str]:
    """One name per GGUF model: a split one's first shard. Drafters count only where there is nothing else."""
    ggufs = _ggufs(names)
    return [name for name in ggufs if not is_drafter_file(name)] or ggufs


def is_drafter_file(name: str) -> bool:
    return _file_stem(name).startswith(_DRAFTER_PREFIXES)


def choose_gguf(repo: str, names: Collection[str], tag: str | None) -> str:
    """The GGUF that `tag` names or ends; without a tag, the only one or that of a common type."""
    models = gguf_models(names)
    if not models:
        if tag:
            raise InputError(f"{repo} has no GGUF files, so :{tag} selects nothing. Give it without the tag.")
        raise no_weights(repo, names)
    if not tag and len(models) == 1:
        return models[0]
    if tag and (exact := _named(_ggufs(names), tag)):
        return exact
    for wanted in [tag] if tag else _DEFAULT_TAGS:
        matches = _tagged(models, wanted)
        if len(matches) == 1:
            return matches[0]
    cause = f"no single GGUF that matches {tag}" if tag else "several GGUF files"
    raise InputError(
        f"{repo} has {cause}. Give {repo}:TAG, where TAG is the end of one of these names: "
        + ", ".join(_stem(model) for model in models)
    )


def is_variant(name: str, tag: str | None) -> bool:
    """Whether the file only stands in for the one that `tag` means, as UD-Q4_K_M does for Q4_K_M."""
    return "ud-" in _file_stem(name) and "ud-" not in (tag or "").lower()


def drafter_beside(model: str, names: Collection[str], is_one_repository: bool = False) -> str | None:
    """The drafter among these files that is named after the model, as mtp-NAME-Q8_0 is after NAME-Q4_K_M.

    A repository's files belong together, so there any drafter will do that is not named after another model.
    """
    base, ggufs, others = _base(model), _ggufs(names), set(map(_base, gguf_models(names)))
    # One of the model's own type comes first: Gemma's Q4_0 files are of its QAT models, and the others are not.
    tags = (*filter(None, [_file_stem(model)[len(base) + 1 :]]), *_DRAFTER_TAGS)
    groups = [[name for name in ggufs if _base(name) == prefix + base] for prefix in _DRAFTER_PREFIXES]
    if is_one_repository and not is_drafter_file(model):
        unclaimed = [name for name in ggufs if _base(name).partition("-")[2] not in others]
        groups += [[name for name in unclaimed if _base(name).startswith(prefix)] for prefix in _DRAFTER_PREFIXES]
    own = next(filter(None, groups), None)
    return next((match for tag in tags for match in _tagged(own, tag)), own[0]) if own else None


def encoder_beside(model: str, names: Collection[str], is_one_repository: bool = False) -> str | None:
    """The mmproj that is named after the model. Where all models are one, any will do."""
    found = sorted(name for name in names if "mmproj" in name.lower() and name.lower().endswith(".gguf"))
    own = [name for name in found if _base(re.sub(r"mmproj[-._]|[-._]mmproj", "", name.lower())) == _base(model)]
    if not own and (is_one_repository or len(set(map(_base, gguf_models(names)))) == 1):
        own = [name for name in found if is_one_repository or _base(name) in ("mmproj", "mmproj-model")]
    return next((match for tag in ("Q8_0", "F16", "BF16") for match in _tagged(own, tag)), own[0]) if own else None


def no_weights(name: str, names: Collection[str]) -> InputError:
    if any(file.endswith(_PICKLE_SUFFIXES) for file in names):
        return InputError(
            f"{name} has only pickle weights, which can run code when loaded. Use a safetensors or GGUF copy of it."
        )
    return InputError(f"{name} has no .safetensors or .gguf weights. Give a model that has one of the two.")


def _ggufs(names: Collection[str]) -> list[str]:
    """Vision projectors and hidden files are left out."""
    ggufs = {shard_names(name)[0] for name in names if name.lower().endswith(".gguf") and name[0] != "."}
    return sorted(name for name in ggufs if "mmproj" not in name.lower())


def _stem(name: str) -> str:
    return re.sub(r"\.gguf$", "", SHARD_SUFFIX.sub("", name), flags=re.IGNORECASE)


def _file_stem(name: str) -> str:
    return _stem(name).rpartition("/")[2].lower()


def _base(name: str) -> str:
    return _TYPE_SUFFIX.sub("", _file_stem(name))


def _named(ggufs: list[str], tag: str) -> str | None:
    """The file with that very path, or else with that name."""
    for spelling in (_stem, _file_stem):
        matches = {_stem(name): name for name in ggufs if spelling(name).lower() == _stem(tag).lower()}
        if len(matches) == 1:
            return next(iter(matches.values()))
    return None


def _tagged(models: list[str], tag: str) -> list[str]:
    ending = re.escape(_stem(tag)) + "$"
    # A plain Q4_K_M comes before the variant UD-Q4_K_M; a model published both whole and split counts once.
    for boundary in (r"(^|(?<!UD)[-._/])", r"[-._/]"):
        matches = {_stem(name): name for name in models if re.search(boundary + ending, _stem(name), re.IGNORECASE)}
        if matches:
            break
    return list(matches.values())
