"""Decides which files `quantize` may delete: those that are part of a checkpoint. All others are called foreign."""

import filecmp
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from text_generation_server.checkpoint.config import CONFIG_FILE, read_json
from text_generation_server.checkpoint.files import (
    TEMPLATES_FOLDER,
    TOKENIZER_CONFIG_FILE,
    has_standard_name,
    is_companion,
)
from text_generation_server.system.errors import StartupError

# Tells whether a regular file may be deleted, given its path relative to the folder.
IsDeletable = Callable[[str], bool]


class _Entry(NamedTuple):
    # The path relative to the folder that is being walked.
    name: str
    is_regular_file: bool


def is_checkpoint(folder: Path) -> bool:
    """Tells whether a folder holds a model. A config.json is not enough, because many other programs have one too."""
    config_file = folder / CONFIG_FILE
    if not config_file.exists():
        return False
    return "model_type" in _read_json_or_empty(config_file) or any(folder.glob("model*.safetensors"))


def checkpoint_file_filter(folder: Path, source: Path | None) -> IsDeletable:
    """Returns the filter for a folder that holds a finished checkpoint.

    It accepts standard file names, the Python files that the configs name, and unchanged copies of `source`'s
    companion files.
    """
    code_files = _auto_map_files(folder)

    def is_deletable(name: str) -> bool:
        if has_standard_name(name) or name in code_files:
            return True
        if source is None or not is_companion(name) or not (source / name).is_file():
            return False
        return filecmp.cmp(folder / name, source / name, shallow=False)

    return is_deletable


def is_staged_file(name: str) -> bool:
    """The filter for a staging folder. It goes by name alone.

    Contents cannot be compared, because a killed run may have had another source, or have left a copy half made.
    """
    return has_standard_name(name) or is_companion(name)


def foreign_files(folder: Path, is_deletable: IsDeletable) -> Iterator[str]:
    """Yields the relative path of everything that may not be deleted. That includes every link and empty subfolder."""
    for entry in _walk(folder):
        if not (entry.is_regular_file and is_deletable(entry.name)):
            yield entry.name


def delete_files(folder: Path, is_deletable: IsDeletable) -> None:
    """Empties a folder of all but its foreign files."""
    names = [entry.name for entry in _walk(folder) if entry.is_regular_file and is_deletable(entry.name)]
    # config.json goes first, so that a deletion which is cut short leaves nothing that looks like a model.
    if CONFIG_FILE in names:
        names.remove(CONFIG_FILE)
        names.insert(0, CONFIG_FILE)
    for name in names:
        (folder / name).unlink()
    templates = folder / TEMPLATES_FOLDER
    if templates.is_dir() and not templates.is_symlink() and not any(templates.iterdir()):
        templates.rmdir()


def _auto_map_files(folder: Path) -> set[str]:
    """Returns the Python files that the configs' `auto_map` names, in entries such as "modeling_x.XModel"."""
    auto_maps = [_read_json_or_empty(folder / name).get("auto_map") for name in (CONFIG_FILE, TOKENIZER_CONFIG_FILE)]
    # An entry may be a string or a list of them, so the maps are searched as text.
    modules = re.findall(r'"(\w+)\.\w+"', json.dumps(auto_maps))
    return {f"{module}.py" for module in modules}


def _read_json_or_empty(file: Path) -> dict[str, Any]:
    try:
        return read_json(file) if file.is_file() else {}
    except StartupError:
        return {}


def _walk(folder: Path, prefix: str = "") -> Iterator[_Entry]:
    """Yields the files, links and empty subfolders below a folder, in order. Links are not followed."""
    with os.scandir(folder / prefix) as scan:
        children = sorted(scan, key=lambda child: child.name)
    for child in children:
        name = prefix + child.name
        if not child.is_dir(follow_symlinks=False):
            yield _Entry(name, child.is_file(follow_symlinks=False))
        elif any((folder / name).iterdir()):
            yield from _walk(folder, f"{name}/")
        elif name != TEMPLATES_FOLDER:
            yield _Entry(name, is_regular_file=False)
