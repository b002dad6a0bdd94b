"""Chooses one model among the GGUF files of a folder or a Hub repository, by their names alone."""

import re
from collections.abc import Iterable, Sequence

from text_generation_server.checkpoint.gguf.names import SplitName, has_gguf_name, whole_name
from text_generation_server.system.errors import StartupError

# llama.cpp tries these tags, in order, for a repository that is given none.
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
# Repositories keep projectors and draft models beside a model. The case matters: "-MTP-" marks a whole model.
_COMPANION_MARKS = ("mmproj", "mtp-", "dspark-", "dflash-", "eagle3-")
_MAX_LISTED_MODELS = 50


def list_models(files: Iterable[str]) -> list[str]:
    """Returns the first file of each GGUF model among `files`, which are relative paths."""
    # Hidden files are left out, because macOS copies a file's attributes to other file systems as "._<name>".
    visible = (file for file in files if all(part and not part.startswith(".") for part in file.split("/")))
    by_model: dict[str, str] = {}
    # A file sorts before its pieces, so they count only until they have been joined.
    for file in sorted(filter(has_gguf_name, visible)):
        by_model.setdefault(whole_name(_first_part(file)), _first_part(file))
    found = list(by_model.values())
    return [file for file in found if not any(mark in _base_name(file) for mark in _COMPANION_MARKS)] or found


def select_by_tag(name: str, models: Sequence[str], tag: str) -> str:
    """Returns the one of `models` that `tag` names. Errors call their folder or repository `name`."""
    if not models:
        raise StartupError(f"{name} has no GGUF files, and a tag such as {tag!r} chooses among those: drop the tag")
    matches = _find_tag(models, _first_part(tag))
    if not matches:
        raise StartupError(f"{name} has no GGUF model with the tag {tag!r}. {_tag_advice(name, models)}")
    return _only_match(name, matches, tag)


def select_default(name: str, models: Sequence[str]) -> str:
    """Returns the model that a repository's name means with no tag."""
    models = _without_imatrix(models)
    for tag in _DEFAULT_TAGS:
        if matches := _find_tag(models, tag):
            return _only_match(name, matches, tag)
    return models[0]


def select_only(name: str, models: Sequence[str]) -> str:
    """Returns the model of a folder, which must hold just one."""
    models = _without_imatrix(models)
    if len(models) > 1:
        raise StartupError(f"{name} is ambiguous: it holds {len(models)} GGUF models. {_tag_advice(name, models)}")
    return models[0]


def _find_tag(models: Sequence[str], tag: str) -> Sequence[str]:
    # A whole name wins, so that every model has a tag even if its name is a part of another's.
    if named := [file for file in models if tag in (file, _stem(file), _base_name(file), _base_name(_stem(file)))]:
        return named
    pattern = re.compile(rf"(^|[-./]){re.escape(tag)}([-./]|$)", re.IGNORECASE)
    return _without_imatrix([file for file in models if pattern.search(file)])


def _only_match(name: str, matches: Sequence[str], tag: str) -> str:
    # Qwen publishes some models both whole and as a split, under one name.
    whole = {_stem(file) for file in matches if not SplitName.parse(file)}
    matches = [file for file in matches if not (SplitName.parse(file) and _stem(file) in whole)]
    if len(matches) > 1:
        raise StartupError(
            f"The tag {tag!r} is ambiguous: it fits {len(matches)} GGUF models of {name}. {_tag_advice(name, matches)}"
        )
    return matches[0]


def _without_imatrix(models: Sequence[str]) -> Sequence[str]:
    """Passes over importance matrices. Models that were made with one may be named so too, and are the last resort."""
    return [file for file in models if "imatrix" not in _base_name(file)] or models


def _tag_advice(name: str, models: Sequence[str]) -> str:
    return f"Give {name}:TAG, where TAG is one of these names, or a part that only one has: {_listing(models)}"


def _listing(models: Sequence[str]) -> str:
    num_unlisted = len(models) - _MAX_LISTED_MODELS
    listed = ", ".join(file if file.isprintable() else repr(file) for file in models[:_MAX_LISTED_MODELS])
    return f"{listed} and {num_unlisted} more" if num_unlisted > 0 else listed


def _base_name(file: str) -> str:
    return file.rpartition("/")[2]


def _first_part(file: str) -> str:
    split = SplitName.parse(file)
    return split.part(1) if split else file


def _stem(file: str) -> str:
    split = SplitName.parse(file)
    return split.prefix if split else file.rpartition(".")[0]
