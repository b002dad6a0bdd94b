"""Which tokens a sequence may sample next, under its grammar and its least length."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from text_generation_server.shard import shard_pb2 as pb
from text_generation_server.shard.grammar_trial import Trials
from text_generation_server.shard.matchers import GrammarError, Mask, compile_grammar, load_tokenizer, next_tokens

# Twice the default number of concurrent requests, so that a grammar is still here when its request is admitted.
_KEPT_GRAMMARS = 256


class Constraint:
    """Follows one sequence's output."""

    def __init__(self, settings: pb.Sampling, vocab_size: int, grammar: tuple[LLTokenizer, LLMatcher] | None) -> None:
        self._vocab_size, self._grammar = vocab_size, grammar
        self._ends, self._still_owed = list(settings.end_token_ids), settings.min_tokens
        self._has_ended = False

    def allowed(self) -> Mask | None:
        """None if every token is. Raises `GrammarError` if none is."""
        if self._grammar is None and self._still_owed <= 0:
            return None
        if self._grammar is None:
            mask, may_end = np.ones(self._vocab_size, np.bool_), True
        elif self._has_ended:
            mask, may_end = np.zeros(self._vocab_size, np.bool_), True
        else:
            mask, may_end = next_tokens(*self._grammar, self._vocab_size), self._grammar[1].is_accepting()
        mask[self._ends] = False
        # The grammar wins over the least length.
        mask[self._ends] = may_end and (self._still_owed <= 0 or not mask.any())
        if not mask.any():
            raise GrammarError("it allows no next token")
        return mask

    def advance(self, token: int) -> None:
        self._still_owed -= 1
        # Steps that are in flight run on past the end.
        self._has_ended |= token in self._ends
        if self._grammar and not self._has_ended:
            self._grammar[1].consume_token(token)


class Constraints:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._trials = Trials(folder / "tokenizer.json")
        self._tokenizer: LLTokenizer | str
        try:
            # Now, as it holds the interpreter for up to a second.
            self._tokenizer = load_tokenizer(folder / "tokenizer.json")
        except GrammarError as error:
            self._tokenizer = str(error)
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)
        self._tried = lru_cache(_KEPT_GRAMMARS)(self._trials.check)

    def prepare(self, lark: str) -> None:
        """Readies a grammar for `start`, or raises `GrammarError`. Any thread may call it, and steps go on."""
        if not isinstance(self._tokenizer, str):
            self._tried(lark)
        self._compiled(lark)

    def start(self, settings: pb.Sampling, output: Sequence[int]) -> Constraint | None:
        """`output` is what a sequence had generated before it was preempted."""
        if not settings.grammar and not settings.min_tokens:
            return None
        grammar = None
        if settings.grammar:
            tokenizer, matcher = self._compiled(settings.grammar)
            grammar = tokenizer, matcher.deep_copy()
        constraint = Constraint(settings, self._vocab_size, grammar)
        for token in output:
            constraint.advance(token)
        return constraint

    def _compile(self, lark: str) -> tuple[LLTokenizer, LLMatcher]:
        if isinstance(self._tokenizer, str):
            raise GrammarError(self._tokenizer)
        return self._tokenizer, compile_grammar(self._tokenizer, lark)
