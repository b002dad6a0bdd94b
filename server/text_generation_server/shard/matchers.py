"""Compiling grammars with llguidance. It imports no torch, so that trials start quickly."""

import json
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

Mask = NDArray[np.bool_]

_LIMITS = LLParserLimits(verbose_errors=False)
# llguidance quotes the grammar in its errors, however long that is.
_LONGEST_REASON = 300


class GrammarError(Exception):
    """Fails one request. The message is for its sender."""


def load_tokenizer(file: Path) -> LLTokenizer:
    try:
        text = file.read_text(encoding="utf-8-sig")
        # llguidance needs an end token, and would take an ordinary one if no name looked right.
        special = (token["id"] for token in json.loads(text).get("added_tokens", ()) if token["special"])
        return LLTokenizer(text, eos_token=next(special, None))
    except (OSError, ValueError) as error:
        raise GrammarError(f"this model's tokenizer does not work with grammars: {error}") from None


def compile_grammar(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)
    # Much of the work is put off until the first mask.
    next_tokens(tokenizer, matcher, tokenizer.vocab_size)
    return matcher


def next_tokens(tokenizer: LLTokenizer, matcher: LLMatcher, vocab_size: int) -> Mask:
    """The tokens that may come next, leaving out any that would end the text."""
    bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    if matcher.is_error():
        raise GrammarError(_reason(matcher.get_error()))
    mask = np.unpackbits(bits, count=vocab_size, bitorder="little").view(np.bool_)
    mask[tokenizer.eos_token : tokenizer.eos_token + 1] = False
    return mask


def _reason(error: str) -> str:
    """Without the line number and the quoted line, which are of a text that the router wrote."""
    reason = " ".join(error.partition("\n   ")[0].split())
    if reason.startswith("at "):
        reason = reason.partition(": ")[2]
    causes = [line.removeprefix("error: ") for line in error.splitlines() if line.startswith("error: ")]
    return " ".join([reason[:_LONGEST_REASON], *causes[:1]])
