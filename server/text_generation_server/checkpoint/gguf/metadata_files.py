"""Writes the Hugging Face metadata files that a GGUF header implies, for the programs that read only those."""

import json
from pathlib import Path

from text_generation_server.checkpoint.config import CONFIG_FILE
from text_generation_server.checkpoint.gguf.config import model_config
from text_generation_server.checkpoint.gguf.model import GgufModel
from text_generation_server.checkpoint.gguf.tokenizer import tokenizer_files


def write_metadata_files(gguf: GgufModel, folder: Path) -> None:
    """Writes the config, the tokenizer and the chat templates into `folder`, which is created if it is missing."""
    files = {CONFIG_FILE: json.dumps(model_config(gguf), indent=2) + "\n", **tokenizer_files(gguf)}
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
