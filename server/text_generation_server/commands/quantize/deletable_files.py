"""Which files in a folder belong to a checkpoint. `quantize` deletes no others."""

import filecmp
import json
import os
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import Any

from text_generation_server.checkpoint.config import read_json
from text_generation_server.checkpoint.files import METADATA_FILES
from text_generation_server.system.errors import StartupError

# What is copied from the source. It lists what to take, since what to leave includes every tool's own notes.
COMPANIONS = (
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
    "additional_chat_templates/*",
    "LICENSE*",
    "NOTICE*",
    # Never run here, but other engines follow the configs' `auto_map` to it.
    "*.py",
)
_TOP, _TEMPLATES = PurePath(), PurePath("additional_chat_templates")
# Narrower than COMPANIONS, which would also take someone's train.py or tokenizer_notes.txt.
_STANDARD_NAMES = re.compile(
    "|".join(
        [
            *map(re.escape, METADATA_FILES),
            r"model(-\d+-of-\d+)?\.safetensors",
            r"added_tokens\.json|vocab\.(json|txt)|merges\.txt",
            r"(tokenizer|tiktoken|spiece)\.model(\.v\d+)?|\w+\.tiktoken",
            rf"{_TEMPLATES}/[^/]+\.jinja",
            r"(LICENSE|NOTICE)([-_][A-Z]+)?(\.md|\.txt)?",
        ]
    )
)

# Given a file's path within its folder.
IsOwn = Callable[[PurePath], bool]


def is_checkpoint(folder: Path) -> bool:
    """Many other programs have a config.json too."""
    return (folder / "config.json").exists() and (
        "model_type" in _settings(folder / "config.json") or any(folder.glob("model*.safetensors"))
    )


def of_checkpoint(folder: Path, source: Path | None) -> IsOwn:
    """Files with standard names, the code that the configs name, and unchanged copies from `source`."""
    classes = json.dumps(
        [_settings(folder / name).get("auto_map") for name in ("config.json", "tokenizer_config.json")]
    )
    code = {f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', classes)}

    def is_own(name: PurePath) -> bool:
        if _STANDARD_NAMES.fullmatch(str(name)) or str(name) in code:
            return True
        if source is None or not _is_companion(name) or not (source / name).is_file():
            return False
        return filecmp.cmp(folder / name, source / name, shallow=False)

    return is_own


def of_draft(name: PurePath) -> bool:
    """A killed run may have had another source, and may have left a copy half made."""
    return bool(_STANDARD_NAMES.fullmatch(str(name))) or _is_companion(name)


def strangers(folder: Path, is_own: IsOwn) -> Iterator[Path]:
    """All else that the folder holds. No link is a checkpoint's own, and none is followed."""
    return (folder / name for name, is_file in _entries(folder) if not (is_file and is_own(name)))


def delete(folder: Path, is_own: IsOwn) -> None:
    """Leaves the folder empty, but for `strangers`."""
    own = [name for name, is_file in _entries(folder) if is_file and is_own(name)]
    # config.json goes first, so that a deletion which is cut short leaves nothing that looks like a model.
    for name in sorted(own, key=lambda name: str(name) != "config.json"):
        (folder / name).unlink()
    templates = folder / _TEMPLATES
    if templates.is_dir() and not templates.is_symlink() and not any(templates.iterdir()):
        templates.rmdir()


def _settings(file: Path) -> dict[str, Any]:
    try:
        return read_json(file) if file.is_file() else {}
    except StartupError:
        return {}


def _is_companion(name: PurePath) -> bool:
    return any(
        len(name.parts) == len(PurePath(pattern).parts) and fnmatchcase(str(name), pattern) for pattern in COMPANIONS
    )


def _entries(folder: Path, within: PurePath = _TOP) -> Iterator[tuple[PurePath, bool]]:
    """Each path within the folder that has nothing below it, and whether it is a regular file."""
    with os.scandir(folder / within) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    if not entries and within not in (_TOP, _TEMPLATES):
        yield within, False
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from _entries(folder, within / entry.name)
        else:
            yield within / entry.name, entry.is_file(follow_symlinks=False)
