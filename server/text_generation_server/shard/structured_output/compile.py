"""Compiling grammars and computing their masks with llguidance. Only the sandbox's processes call this."""

import json
import time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from text_generation_server.shard.structured_output.sandbox.messages import GrammarError, TokenBitmask

# llguidance's default fuel for one mask fails ordinary regexes. This much lasts about as long as a job may take.
_LIMITS = LLParserLimits(step_lexer_fuel=20_000_000, verbose_errors=False)
# A long answer is replayed this many tokens at a time.
_SLICE_TOKENS = 32
# llguidance quotes the grammar in its errors, however long that is.
_MAX_REASON_LENGTH = 300


def load_tokenizer(file_bytes: bytes) -> LLTokenizer:
    try:
        # Given bytes, `json` honours a byte-order mark.
        tokenizer = json.loads(file_bytes)
        # llguidance needs an end token, and would take an ordinary one if no name looked right.
        special = (token["id"] for token in tokenizer.get("added_tokens", ()) if token["special"])
        return LLTokenizer(json.dumps(tokenizer, ensure_ascii=False), eos_token=next(special, None))
    except ValueError as error:
        raise GrammarError(f"this model's tokenizer does not work with grammars: {error}") from None


def compile_grammar(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    """Returns the grammar's matcher. llguidance defers much of the work, and its errors, to the first mask."""
    return LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)


def catch_up(matcher: LLMatcher, tokens: list[int], deadline: float) -> int:
    """Consumes tokens until the process's CPU time passes `deadline`, and returns how many it consumed."""
    for start in range(0, len(tokens), _SLICE_TOKENS):
        if time.process_time() > deadline:
            return start
        # Only a mask renews the lexer's fuel. Without that, a replay would fail where the first pass did not.
        if len(tokens) > 1:
            matcher.compute_bitmask()
        matcher.consume_tokens(tokens[start : start + _SLICE_TOKENS])
    return len(tokens)


def next_tokens(tokenizer: LLTokenizer, matcher: LLMatcher) -> TokenBitmask:
    bits = bytearray(matcher.compute_bitmask())
    if matcher.is_error():
        raise GrammarError(_reason(matcher.get_error()))
    byte, bit = divmod(tokenizer.eos_token, 8)
    bits[byte] &= ~(1 << bit)
    return TokenBitmask(bytes(bits), matcher.is_accepting())


def _reason(error: str) -> str:
    """Returns llguidance's error without its line number and quotation, which refer to text that the router wrote."""
    reason = " ".join(error.partition("\n   ")[0].split())
    if reason.startswith("at "):
        reason = reason.partition(": ")[2]
    causes = [line.removeprefix("error: ") for line in error.splitlines() if line.startswith("error: ")]
    return " ".join([reason[:_MAX_REASON_LENGTH], *(cause[:_MAX_REASON_LENGTH] for cause in causes[:1])])
