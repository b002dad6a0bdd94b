"""GGUF headers that hold only a tokenizer, and the files and tokenizers that Benthic makes of them."""

import json
from pathlib import Path

from gguf import TokenType
from tokenizers import Tokenizer, pre_tokenizers

from text_generation_server.checkpoint.gguf.model import GgufModel
from text_generation_server.checkpoint.gguf.tokenizer import tokenizer_files

ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())


def header(other=None, **keys):
    """`keys` are those under `tokenizer.ggml.`, where None leaves one out, and `other` has keys by their full names."""
    metadata = {f"tokenizer.ggml.{name}": value for name, value in keys.items() if value is not None}
    return GgufModel((Path("model.gguf"),), metadata | (other or {}), {})


def byte_level_header(extra=None, other=None, **keys):
    """The ids are those of <s>, <end>, each byte and "ab", and then of `extra`, which gives types by token."""
    types = dict.fromkeys(["<s>", "<end>"], TokenType.CONTROL) | dict.fromkeys([*ALPHABET, "ab"], TokenType.NORMAL)
    types |= extra or {}
    defaults = {"model": "gpt2", "pre": "deepseek-v3", "merges": ["a b"], "bos_token_id": 0, "eos_token_id": 1}
    return header(other, **defaults | {"tokens": list(types), "token_type": list(types.values())} | keys)


def converted_header(tokenizer_file, pre, other=None, **keys):
    """Describes a byte-level tokenizer.json, as a converter does."""
    source = json.loads(Path(tokenizer_file).read_text())
    ids = Tokenizer.from_file(str(tokenizer_file)).get_vocab()
    tokens = sorted(ids, key=ids.get)
    added = {
        token["content"]: TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        for token in source["added_tokens"]
    }
    types = [added.get(token, TokenType.NORMAL) for token in tokens]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in source["model"]["merges"]]
    return header(other, model="gpt2", pre=pre, tokens=tokens, token_type=types, merges=merges, **keys)


def load_tokenizer(gguf):
    return Tokenizer.from_str(tokenizer_files(gguf)["tokenizer.json"])


def write_tokenizer_files(gguf, folder):
    for name, text in tokenizer_files(gguf).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder
