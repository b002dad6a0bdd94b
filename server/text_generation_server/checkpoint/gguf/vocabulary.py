"""A GGUF file's tokens, checked, with the roles that converters of different ages left unstated or misstated."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer

PREFIX = "tokenizer.ggml."
# Tokens of these types are plain text, and are matched before a text is cut up.
ADDED_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)

# The router has the same limit.
_MAX_TOKENS = 1 << 22
# Converters have written -1 for "no such token", as a signed and as an unsigned integer.
_NO_TOKEN = (-1, 0xFFFF_FFFF)
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_STOP_ROLES = ("eos", "eot", "eom")
# A checkpoint can list any number of EOS tokens, and converters keep one. These end an answer wherever they exist.
_END_TOKENS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<｜end▁of▁sentence｜>",
    "<end_of_turn>",
    "</s>",
    "[EOS]",
    "[EOT]",
)
_BARRED_NAME = re.compile(r"<[|｜][^|｜]+[|｜]>")
# Converters fill the embedding's spare rows with these. Old ones typed them as user-defined or unknown.
_PADDING_NAME = re.compile(r"\[PAD\d+\]|<dummy\d{5}>")


@dataclass(frozen=True)
class Vocabulary:
    """The tokens by id. No two have the same text."""

    # None stands for SentencePiece, which cuts no text up.
    pre_tokenizer: PreTokenizer | None
    tokens: list[str]
    types: list[int]
    # The keys are those that the file has of "bos", "eos", "eot", "eom", "unknown" and "padding".
    named_ids: Mapping[str, int]
    stop_ids: list[int]
    add_bos: bool
    add_eos: bool

    def named_token(self, role: str) -> str | None:
        """Returns the text of the token with this role, unless it is ordinary or unused, and must not be special."""
        token_id = self.named_ids.get(role)
        if token_id is None or self.types[token_id] not in ADDED_TYPES:
            return None
        return self.tokens[token_id]


def read_vocabulary(keys: Config, chat_templates: str) -> Vocabulary:
    """`keys` is a file's metadata, and `chat_templates` is the text of all its templates."""
    pre_tokenizer = _read_pre_tokenizer(keys)
    tokens = read_list(keys, "tokens", str)
    if not 0 < len(tokens) <= _MAX_TOKENS:
        raise keys.refusal(PREFIX + "tokens", f"must have from 1 to {_MAX_TOKENS:,} items")
    types = _read_types(keys, tokens)
    named_ids = _read_named_ids(keys, len(tokens), defaults={} if pre_tokenizer else _SENTENCEPIECE_IDS)

    _mark_padding(keys, tokens, types)
    _mark_control(tokens, types, named_ids, chat_templates)

    add_bos = _read_add_flag(keys, "bos", named_ids, default=pre_tokenizer.add_bos if pre_tokenizer else True)
    add_eos = _read_add_flag(keys, "eos", named_ids, default=False)
    return Vocabulary(pre_tokenizer, tokens, types, named_ids, _stop_ids(tokens, types, named_ids), add_bos, add_eos)


def read_list(keys: Config, name: str, item_type: Any, count: int | None = None) -> list[Any]:
    """Returns a copy of the list `tokenizer.ggml.NAME`, which must have `count` items, one for each token, if given."""
    items = keys.values.get(PREFIX + name)
    if items is None:
        raise keys.refusal(PREFIX + name, "is missing")
    if not isinstance(items, list) or not all(isinstance(item, item_type) for item in items):
        raise keys.refusal(PREFIX + name, f"must be a list of {'strings' if item_type is str else 'numbers'}")
    if count is not None and len(items) != count:
        raise keys.refusal(PREFIX + name, f"has {len(items):,} items, and there are {count:,} tokens")
    return list(items)


def _read_pre_tokenizer(keys: Config) -> PreTokenizer | None:
    if keys.choice(PREFIX + "model", ("gpt2", "llama")) == "llama":
        return None
    if keys.values.get(PREFIX + "pre", "default") in ("", "default"):
        state = "names no pre-tokenizer" if PREFIX + "pre" in keys else "is missing"
        raise keys.refusal(
            PREFIX + "pre",
            f"{state}, so the file does not say how text is split. Files from before May 2024 lack it: "
            "use a newer conversion of the model",
        )
    return PRE_TOKENIZERS[keys.choice(PREFIX + "pre", sorted(PRE_TOKENIZERS))]


def _read_types(keys: Config, tokens: list[str]) -> list[int]:
    if PREFIX + "token_type" not in keys:
        return [TokenType.NORMAL] * len(tokens)
    types = read_list(keys, "token_type", int, len(tokens))
    if unknown := set(types) - {0, *TokenType}:
        raise keys.refusal(PREFIX + "token_type", f"has the unknown type {min(unknown)}")
    # Type 0 is "undefined".
    return [token_type or TokenType.NORMAL for token_type in types]


def _read_named_ids(keys: Config, num_tokens: int, defaults: Mapping[str, int]) -> dict[str, int]:
    named_ids = {role: token_id for role, token_id in defaults.items() if token_id < num_tokens}
    for role in ("bos", *_STOP_ROLES, "unknown", "padding"):
        key = f"{PREFIX}{role}_token_id"
        if key not in keys or keys.values[key] in _NO_TOKEN:
            continue
        token_id = keys.integer(key, minimum=0, maximum=1 << 64)
        if token_id < num_tokens:
            named_ids[role] = token_id
        # Many fine-tunes name a padding token that they never added, and serving does not pad.
        elif role != "padding":
            raise keys.refusal(key, f"is not the id of one of the {num_tokens:,} tokens")
    return named_ids


def _read_add_flag(keys: Config, role: str, named_ids: Mapping[str, int], default: bool) -> bool:
    key = f"{PREFIX}add_{role}_token"
    is_added = keys.flag(key, default and role in named_ids)
    if is_added and role not in named_ids:
        raise keys.refusal(key, f"needs {PREFIX}{role}_token_id, which is missing")
    return is_added


def _mark_padding(keys: Config, tokens: list[str], types: list[int]) -> None:
    """Types as unused every token that no text should give, and gives each of those a text of its own."""
    first_ids: dict[str, int] = {}
    for token_id, token in enumerate(tokens):
        # Strings that are not UTF-8 were read with replacement characters, so different ones may now be equal.
        is_unreadable = not token or (token in first_ids and "\ufffd" in token)
        is_unused = types[token_id] == TokenType.UNUSED
        if is_unreadable or (is_unused and token in first_ids):
            tokens[token_id] = token = f"[PAD{token_id}]"
        if is_unreadable or (types[token_id] != TokenType.CONTROL and _PADDING_NAME.fullmatch(token)):
            types[token_id] = TokenType.UNUSED
        if (first_id := first_ids.setdefault(token, token_id)) != token_id:
            raise keys.refusal(PREFIX + "tokens", f"has {token!r:.60} twice, as ids {first_id} and {token_id}")


def _mark_control(tokens: list[str], types: list[int], named_ids: Mapping[str, int], chat_templates: str) -> None:
    """Types as control the markers that old converters did not, which would be cut up in a prompt or shown as text."""
    for role, token_id in named_ids.items():
        # A role is sometimes given to whatever has id 0, such as "!".
        if role in ("bos", *_STOP_ROLES) and len(tokens[token_id]) > 1 and types[token_id] != TokenType.BYTE:
            types[token_id] = TokenType.CONTROL
    # Qwen has "</s>" as an ordinary token, so only a name with bars proves that such a token is a marker.
    markers = {*_BARRED_NAME.findall(chat_templates), *filter(_BARRED_NAME.fullmatch, _END_TOKENS)}
    for token_id, token in enumerate(tokens):
        is_untyped_marker = types[token_id] == TokenType.NORMAL and token in markers
        if is_untyped_marker or (types[token_id] == TokenType.USER_DEFINED and token in _END_TOKENS):
            types[token_id] = TokenType.CONTROL


def _stop_ids(tokens: list[str], types: list[int], named_ids: Mapping[str, int]) -> list[int]:
    control = ((token, index) for index, token in enumerate(tokens) if types[index] == TokenType.CONTROL)
    ends = {token: index for token, index in control if token in _END_TOKENS}
    # In the Harmony format, this token ends one message of an answer that goes on.
    if "<|return|>" in ends:
        ends.pop("<|end|>", None)
    return list(dict.fromkeys([*(named_ids[role] for role in _STOP_ROLES if role in named_ids), *ends.values()]))
