"""The calls into llguidance."""

import json
import time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from text_generation_server.shard.structured_output.sandbox.messages import GrammarError, NextTokens

# The default fuel for a mask lasts 15 ms, and fails ordinary regexes. This lasts about as long as a worker may take.
_LIMITS = LLParserLimits(step_lexer_fuel=20_000_000, verbose_errors=False)
# A long answer is replayed this many tokens at a time.
_SLICE_TOKENS = 32
# llguidance quotes the grammar in its errors, however long that is.
_LONGEST_REASON = 300


def load_tokenizer(file_bytes: bytes) -> LLTokenizer:
    try:
        text = file_bytes.decode("utf-8-sig")
        # llguidance needs an end token, and would take an ordinary one if no name looked right.
        special = (token["id"] for token in json.loads(text).get("added_tokens", ()) if token["special"])
        return LLTokenizer(text, eos_token=next(special, None))
    except ValueError as error:
        raise GrammarError(f"this model's tokenizer does not work with grammars: {error}") from None


def compile_grammar(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    """Much of the work is put off until the first mask, and so are the errors."""
    return LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)


def catch_up(matcher: LLMatcher, tokens: list[int], deadline: float) -> int:
    """Consumes tokens until the processor's time passes `deadline`, and returns how many."""
    for start in range(0, len(tokens), _SLICE_TOKENS):
        if time.process_time() > deadline:
            return start
        # Only a mask renews the lexer's fuel. Without that, a replay would fail where the first pass did not.
        if len(tokens) > 1:
            matcher.compute_bitmask()
        matcher.consume_tokens(tokens[start : start + _SLICE_TOKENS])
    return len(tokens)


def next_tokens(tokenizer: LLTokenizer, matcher: LLMatcher) -> NextTokens:
    bits = bytearray(matcher.compute_bitmask())
    if matcher.is_error():
        raise GrammarError(_reason(matcher.get_error()))
    byte, bit = divmod(tokenizer.eos_token, 8)
    bits[byte] &= ~(1 << bit)
    return NextTokens(bytes(bits), matcher.is_accepting())


def _reason(error: str) -> str:
    """Without the line number and the quoted line, which are of a text that the router wrote."""
    reason = " ".join(error.partition("\n   ")[0].split())
    if reason.startswith("at "):
        reason = reason.partition(": ")[2]
    causes = [line.removeprefix("error: ") for line in error.splitlines() if line.startswith("error: ")]
    return " ".join([reason[:_LONGEST_REASON], *(cause[:_LONGEST_REASON] for cause in causes[:1])])
