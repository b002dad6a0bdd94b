"""Builds the contents of a tokenizer.json from a GGUF file's vocabulary, for byte-level BPE and for SentencePiece."""

import math
from collections.abc import Iterable
from typing import Any

from gguf import TokenType

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.gguf.pre_tokenizers import PreTokenizer
from text_generation_server.checkpoint.gguf.vocabulary import ADDED_TYPES, PREFIX, Vocabulary, read_list

Json = dict[str, Any]

# SentencePiece writes a space as this character.
_SPACE = "▁"
# Finding a token's merges takes time that is quadratic in its length. This is SentencePiece's own limit.
_MAX_MERGED_CHARS = 512
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)


def tokenizer_json(keys: Config, vocabulary: Vocabulary) -> Json:
    for name in ("normalizer.lowercase", "normalizer.strip_accents"):
        if keys.flag(PREFIX + name):
            raise keys.refusal(PREFIX + name, "is not supported")
    pre_tokenizer = vocabulary.pre_tokenizer
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": _added_tokens(keys, vocabulary),
        "post_processor": _post_processor(vocabulary),
        **(_byte_level(keys, vocabulary, pre_tokenizer) if pre_tokenizer else _sentencepiece(keys, vocabulary)),
    }


def _added_tokens(keys: Config, vocabulary: Vocabulary) -> list[Json]:
    # Phi-3's markers swallow the white space after them. No key says so, and llama.cpp too goes by the model's name.
    name = str(keys.values.get("general.name", "")).lower()
    is_phi3 = vocabulary.pre_tokenizer is None and ("phi-3" in name or "phi3" in name)
    return [
        {
            "id": token_id,
            "content": token,
            "single_word": False,
            "lstrip": False,
            "rstrip": is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
            "normalized": False,
            "special": token_type in _SPECIAL_TYPES,
        }
        for token_id, (token, token_type) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True))
        if token_type in ADDED_TYPES
    ]


def _post_processor(vocabulary: Vocabulary) -> Json:
    """Returns the stage that adds BOS and EOS. transformers 5 goes by it alone, and not by `add_bos_token`."""
    before = [vocabulary.named_ids["bos"]] if vocabulary.add_bos else []
    after = [vocabulary.named_ids["eos"]] if vocabulary.add_eos else []
    tokens = {token_id: vocabulary.tokens[token_id] for token_id in before + after}

    def around(sequence: str, type_id: int) -> list[Json]:
        special = [{"SpecialToken": {"id": tokens[token_id], "type_id": type_id}} for token_id in before + after]
        return [*special[: len(before)], {"Sequence": {"id": sequence, "type_id": type_id}}, *special[len(before) :]]

    return {
        "type": "TemplateProcessing",
        "single": around("A", 0),
        "pair": around("A", 0) + around("B", 1),
        "special_tokens": {token: {"id": token, "ids": [index], "tokens": [token]} for index, token in tokens.items()},
    }


def _bpe(vocabulary: Vocabulary, merges: list[tuple[str, str]], **settings: object) -> Json:
    # Added tokens are listed here too. The library would otherwise number them itself, from the vocabulary's end.
    # An unused token leaves a gap in the ids, so no text gives it and it gives no text.
    tokens, types = vocabulary.tokens, vocabulary.types
    vocab = {token: token_id for token_id, token in enumerate(tokens) if types[token_id] != TokenType.UNUSED}
    merges = [(left, right) for left, right in merges if left in vocab and right in vocab and left + right in vocab]
    return {"type": "BPE", **settings, "vocab": vocab, "merges": merges}


def _byte_level(keys: Config, vocabulary: Vocabulary, pre_tokenizer: PreTokenizer) -> Json:
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre_tokenizer.splits
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "normalizer": {"type": "NFC"} if keys.flag(PREFIX + "normalizer.nfc", pre_tokenizer.nfc) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "decoder": to_bytes,
        "model": _bpe(vocabulary, _read_merges(keys, vocabulary), ignore_merges=pre_tokenizer.ignore_merges),
    }


def _read_merges(keys: Config, vocabulary: Vocabulary) -> list[tuple[str, str]]:
    # Kimi's tokenizer is tiktoken's, in which a token's id is also the rank of its merges.
    if keys.values[PREFIX + "pre"] == "kimi-k2" and not keys.values.get(PREFIX + "merges"):
        return _merges_in_order(keys, vocabulary, range(len(vocabulary.tokens)))
    known = set(vocabulary.tokens)
    merges = []
    for merge in read_list(keys, "merges", str):
        left, _, right = merge.partition(" ")
        if not (left in known and right in known and left + right in known):
            raise keys.refusal(PREFIX + "merges", f"has {merge!r:.60}, which is not two tokens that make a third")
        merges.append((left, right))
    return merges


def _merges_in_order(keys: Config, vocabulary: Vocabulary, token_ids: Iterable[int]) -> list[tuple[str, str]]:
    """Lists every pair of ordinary tokens that spells another, in the order of that token among `token_ids`."""
    tokens, types = vocabulary.tokens, vocabulary.types
    ordinary = {token for token, token_type in zip(tokens, types, strict=True) if token_type == TokenType.NORMAL}
    merges = []
    for token_id in token_ids:
        if (token := tokens[token_id]) not in ordinary:
            continue
        if len(token) > _MAX_MERGED_CHARS:
            raise keys.refusal(PREFIX + "tokens", f"has over {_MAX_MERGED_CHARS} characters in token {token_id}")
        # Of equal merges the leftmost should win, and preferring a long left half comes closest to that.
        pairs = ((token[:cut], token[cut:]) for cut in range(len(token) - 1, 0, -1))
        merges += [(left, right) for left, right in pairs if left in ordinary and right in ordinary]
    return merges


def _sentencepiece(keys: Config, vocabulary: Vocabulary) -> Json:
    scheme = keys.choice(PREFIX + "metaspace.prepend_scheme", ("always", "first", "never"), default="always")
    if not keys.flag(PREFIX + "add_space_prefix", default=True):
        scheme = "never"

    normalizers: list[Json] = [{"type": "NFC"}] if keys.flag(PREFIX + "normalizer.nfc") else []
    metaspace = None
    if scheme == "first":
        metaspace = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False}
    else:
        # Unlike Metaspace, this adds a space to a text that starts with one. It acts anew after each added token.
        normalizers += [{"type": "Prepend", "prepend": _SPACE}] if scheme == "always" else []
        normalizers.append({"type": "Replace", "pattern": {"String": " "}, "content": _SPACE})

    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if scheme != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})

    merges = _merges_in_order(keys, vocabulary, _ids_by_score(keys, vocabulary.tokens))
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": metaspace,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": _bpe(
            vocabulary, merges, unk_token=vocabulary.named_token("unknown"), fuse_unk=True, byte_fallback=True
        ),
    }


def _ids_by_score(keys: Config, tokens: list[str]) -> list[int]:
    """Orders the ids as SentencePiece merges their tokens: the highest score first.

    A file that was converted from a tokenizer.json has one score for all. Its ids are then in the order of training,
    but for the runs of spaces, which come last.
    """
    scores = read_list(keys, "scores", int | float, len(tokens)) if PREFIX + "scores" in keys else [0.0] * len(tokens)
    if any(map(math.isnan, scores)):
        raise keys.refusal(PREFIX + "scores", "has a NaN")

    def order(token_id: int) -> tuple[float, bool, int]:
        token = tokens[token_id]
        is_spaces = not token.strip(_SPACE)
        # Runs of spaces share a score. Merging the longest first grows each from its left, as SentencePiece does.
        return -scores[token_id], is_spaces, -len(token) if is_spaces else token_id

    return sorted(range(len(tokens)), key=order)
