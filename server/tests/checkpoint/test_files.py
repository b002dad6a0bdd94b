"""The lists of a checkpoint's files, and their agreement with what the router reads."""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from text_generation_server.checkpoint.files import METADATA_FILES, Checkpoint, is_companion

ROUTER_SOURCE = Path(__file__).parents[3] / "router/src"
# A string literal that is the relative path of a file, of a type that models come with.
FILE_LITERAL = re.compile(r'"([\w{][\w{}/.-]*\.(?:json|jinja|txt|model|tiktoken))"')


def files_named_by_the_router() -> set[str]:
    """Returns a glob for each file name in the router's code, apart from its tests and the files that it embeds."""
    names = set()
    for file in ROUTER_SOURCE.rglob("*.rs"):
        # The routes read no files, and a request's field may look like one: `structured_outputs.json`.
        if {"tests", "api"} & set(file.relative_to(ROUTER_SOURCE).with_suffix("").parts):
            continue
        code, _, _ = file.read_text().partition("#[cfg(test)]\nmod tests {")
        names.update(FILE_LITERAL.findall(re.sub(r"include_\w+!\(.*?\)", "", code)))
    # A placeholder of `format!` can stand for anything.
    return {re.sub(r"\{\w*\}", "*", name) for name in names}


def test_every_file_that_the_router_reads_is_downloaded_and_is_copied_by_quantize():
    globs = files_named_by_the_router()
    assert {"config.json", "tokenizer.json"} <= globs, "the search no longer finds the router's files"
    for glob in globs:
        listed = [name for name in METADATA_FILES if fnmatchcase(name, glob) or fnmatchcase(Path(name).name, glob)]
        assert listed, f"the router reads {glob}, which checkpoint/files.py does not list"
        # `quantize` writes a config.json of its own.
        assert glob == "config.json" or any(map(is_companion, listed))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("modeling.py", True), ("additional_chat_templates/rag.jinja", True), ("inference/model.py", False)],
)
def test_a_companion_glob_matches_only_at_its_own_depth(name, expected):
    assert is_companion(name) == expected


@pytest.mark.parametrize(
    ("model_type", "can_chat"), [("deepseek_v3", False), ("deepseek_v32", True), ("deepseek_v4", True)]
)
def test_which_models_chat_without_a_template(tmp_path, model_type, can_chat):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert Checkpoint("m", tmp_path, {}).can_chat() == can_chat
