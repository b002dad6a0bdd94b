"""Compiling grammars and computing their masks with llguidance. Only the sandbox's processes call this."""

import json
import re
import time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import GrammarParser, resolve

from text_generation_server.shard.structured_output.sandbox.messages import GrammarError, TokenBitmask

# llguidance's default fuel fails ordinary regexes and large schemas. This much lasts about as long as a job may take.
# Any key of an object may come next, and each is a parser item, so wide objects and unions need more of those too.
_LIMITS = LLParserLimits(
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=20_000_000,
    max_items_in_row=100_000,
    step_max_items=5_000_000,
    verbose_errors=False,
)
# A long answer is replayed this many tokens at a time.
_SLICE_TOKENS = 32
# llguidance quotes the grammar in its errors, however long that is.
_MAX_REASON_LENGTH = 300
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
# llguidance's converter spoils a `\u` escape that starts with a zero. An escaped backslash starts no escape.
_SHORT_ESCAPE = re.compile(r"\\\\|\\u(0[0-9a-fA-F]{3})")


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
    main, has_user_grammar, user_grammar = lark.partition("\0")
    grammars = [{"lark_grammar": main}]
    if has_user_grammar:
        grammars.append({"name": "user", "lark_grammar": _as_lark(user_grammar)})
    return LLMatcher(tokenizer, json.dumps({"grammars": grammars}), log_level=0, limits=_LIMITS)


def _as_lark(grammar: str) -> str:
    """Converts a grammar that is in GBNF, and returns any other as it is."""
    if not _GBNF_RULE.search(grammar):
        return grammar
    try:
        rules = GrammarParser().parse(_SHORT_ESCAPE.sub(_spell_out, grammar))
        resolve(rules)
        start = rules["start"]
        # Each terminal takes all the text that it can, which GBNF's rules do not. Within one terminal they backtrack.
        if start.alternatives.is_terminal():
            start.name = "WHOLE__TEXT"
            return "\n".join([f"start: {start.name}", *map(str, rules.values())])
        return "\n".join(map(str, rules.values()))
    # The converter raises plain exceptions.
    except Exception as error:
        raise GrammarError(f"invalid GBNF: {str(error)[:_MAX_REASON_LENGTH]}") from None


def _spell_out(escape: re.Match[str]) -> str:
    if not escape[1]:
        return escape[0]
    return f"\\x{escape[1][2:]}" if escape[1].startswith("00") else chr(int(escape[1], 16))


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
    if error.startswith("NoExtension"):
        return "it allows no next token"
    reason = " ".join(error.partition("\n   ")[0].split())
    if reason.startswith("at "):
        reason = reason.partition(": ")[2]
    causes = [line.removeprefix("error: ") for line in error.splitlines() if line.startswith("error: ")]
    return " ".join([reason[:_MAX_REASON_LENGTH], *(cause[:_MAX_REASON_LENGTH] for cause in causes[:1])])
