"""Grammar masks: which tokens a sequence may sample next, under its grammar, its token filter and `min_tokens`.

A grammar's next mask is requested as soon as a token is sampled, and is computed beside the next forward pass. A step
waits for it only briefly. If it is late, its sequence skips that step and the other sequences go on.
"""

import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from enum import IntEnum
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.shard.sampling.base import TokenMask
from text_generation_server.shard.sequence import SequenceState
from text_generation_server.shard.structured_output.sandbox.lanes import Lane
from text_generation_server.shard.structured_output.sandbox.messages import GrammarError, TokenBitmask
from text_generation_server.shard.structured_output.sandbox.session import GrammarSandbox, GrammarSession
from text_generation_server.shard.structured_output.token_filter import TokenFilter

# The total time that one step waits for its masks.
MASK_TIMEOUT_SECONDS = 0.01
# A step waits this many times as long if none of its sequences could sample in the meantime.
_WHOLE_BATCH_FACTOR = 10


class _MaskState(IntEnum):
    PENDING = 0
    READY = 1
    READY_AND_MAY_END = 2
    FAILED = 3


class TokenConstraint:
    """One sequence's grammar, filter and `min_tokens`. Only rank 0 has a `session`, and it broadcasts the masks."""

    def __init__(
        self, sequence: SequenceState, vocab_size: int, has_grammar: bool, session: GrammarSession | None
    ) -> None:
        self.session = session
        self._vocab_size = vocab_size
        self._has_grammar = has_grammar
        self._end_token_ids = list(sequence.params.end_token_ids)
        self._min_tokens = sequence.params.min_tokens
        self._filter = TokenFilter(sequence.params, vocab_size) if sequence.params.bans_tokens else None
        self._matcher_id = session.add_sequence() if session else 0
        # A sequence that returns after preemption already has some output.
        self._output = sequence.tokens[sequence.prompt_length :]
        # Steps that are already in flight run on past the end token.
        self._has_ended = any(token in self._end_token_ids for token in self._output)
        # The next mask in the form that is broadcast: a byte for its `_MaskState`, and then a bit for each token.
        self.packed: NDArray[np.uint8] = np.zeros(1 + (vocab_size + 7) // 8, np.uint8)
        self.future: Future[TokenBitmask] | None = None
        self._was_late = False
        self._error = ""
        self._request_mask()

    @property
    def is_ready(self) -> bool:
        return not self._has_grammar or self._has_ended or self.packed[0] != _MaskState.PENDING

    @property
    def is_expected_soon(self) -> bool:
        """True if the mask is likely to arrive within a step's timeout."""
        return not self._was_late and self.session is not None and self.session.lane < Lane.SLOW

    def poll(self) -> None:
        """Stores the requested mask, if it has arrived."""
        if not (self.future and self.future.done()):
            self._was_late = True
        elif error := self.future.exception():
            self.packed[0] = _MaskState.FAILED
            self._error = str(error)
        else:
            bits, may_end = self.future.result()
            # The tokenizer's vocabulary may be larger or smaller than the model's.
            mask_bytes = np.frombuffer(bits, np.uint8)[: len(self.packed) - 1]
            self.packed[0] = _MaskState.READY_AND_MAY_END if may_end else _MaskState.READY
            self.packed[1 : 1 + len(mask_bytes)] = mask_bytes

    def allowed_tokens(self) -> TokenMask | None:
        """Returns the mask once it `is_ready`, or None if every token is allowed. Raises `GrammarError` if none is."""
        is_long_enough = len(self._output) >= self._min_tokens
        may_end = True
        if not self._has_grammar:
            if is_long_enough and not self._filter:
                return None
            mask = np.ones(self._vocab_size, np.bool_)
        elif self._has_ended:
            mask = np.zeros(self._vocab_size, np.bool_)
        elif self.packed[0] == _MaskState.FAILED:
            raise GrammarError(self._error)
        else:
            mask = np.unpackbits(self.packed[1:], count=self._vocab_size, bitorder="little").view(np.bool_)
            may_end = self.packed[0] == _MaskState.READY_AND_MAY_END
        unbanned = self._filter.mask_after(self._output) if self._filter and not self._has_ended else np.True_
        mask[self._end_token_ids] = False
        mask &= unbanned
        # A grammar that can only end wins over `min_tokens`.
        mask[self._end_token_ids] = may_end and (is_long_enough or not mask.any())
        mask &= unbanned
        if not mask.any():
            raise GrammarError("it allows no next token")
        return mask

    def advance(self, token: int) -> None:
        self._output.append(token)
        self._has_ended |= token in self._end_token_ids
        self._request_mask()

    def close(self) -> None:
        if self.session:
            self.session.remove_sequence(self._matcher_id)

    def _request_mask(self) -> None:
        self.packed[0] = _MaskState.PENDING
        self._was_late = False
        if self.session and not self._has_ended:
            self.future = self.session.request_mask(self._matcher_id, self._output)


class MaskCollector:
    """Gathers one step's masks. Rank 0 decides which arrived in time, so that all ranks sample the same rows."""

    def __init__(self, ranks: Ranks, timeout: float) -> None:
        self._ranks = ranks
        self._seconds_left = timeout

    def collect(self, constraints: Sequence[TokenConstraint], is_whole_batch: bool = False) -> None:
        """Makes as many constraints ready as time allows. `is_whole_batch` says that the step has no other work."""
        pending = [constraint for constraint in constraints if not constraint.is_ready]
        if not pending:
            return
        if self._ranks.rank == 0:
            self._wait(pending, blocks_whole_batch=is_whole_batch and len(pending) == len(constraints))
            for constraint in pending:
                constraint.poll()
        if self._ranks.world_size > 1:
            masks = torch.from_numpy(np.stack([constraint.packed for constraint in pending]))
            for constraint, mask in zip(pending, self._ranks.broadcast(masks).numpy(), strict=True):
                constraint.packed[:] = mask

    def _wait(self, pending: Sequence[TokenConstraint], blocks_whole_batch: bool) -> None:
        if blocks_whole_batch:
            futures = [constraint.future for constraint in pending if constraint.future]
            wait(futures, _WHOLE_BATCH_FACTOR * self._seconds_left, FIRST_COMPLETED)
        # A grammar that is known to be slow costs the other sequences no wait at all.
        expected = [constraint.future for constraint in pending if constraint.future and constraint.is_expected_soon]
        started = time.monotonic()
        wait(expected, self._seconds_left)
        self._seconds_left = max(0, self._seconds_left - (time.monotonic() - started))


class StructuredOutputManager:
    """Keeps the token constraints of the running sequences, and the sandbox that computes their grammar masks."""

    def __init__(self, folder: Path, vocab_size: int, ranks: Ranks, mask_timeout: float = MASK_TIMEOUT_SECONDS) -> None:
        # The file is read now, since it may be gone when the first grammar comes. Without it, only grammars fail.
        tokenizer = folder / "tokenizer.json"
        self.sandbox = GrammarSandbox(tokenizer.read_bytes() if ranks.rank == 0 and tokenizer.is_file() else b"")
        self._vocab_size = vocab_size
        self._ranks = ranks
        self._mask_timeout = mask_timeout
        self._constraints: dict[SequenceState, TokenConstraint] = {}

    def add_sequence(self, sequence: SequenceState, sibling: SequenceState | None = None) -> None:
        """`sibling` is another sequence of the same request, whose grammar and grammar worker this one shares."""
        shared = self.constraint_of(sibling) if sibling else None
        has_grammar = bool(sequence.params.grammar or shared)
        if not (has_grammar or sequence.params.min_tokens or sequence.params.bans_tokens):
            return
        session = None
        if has_grammar and self._ranks.rank == 0:
            session = shared.session if shared else GrammarSession(self.sandbox, sequence.params.grammar)
        self._constraints[sequence] = TokenConstraint(sequence, self._vocab_size, has_grammar, session)

    def remove_sequence(self, sequence: SequenceState) -> None:
        if constraint := self._constraints.pop(sequence, None):
            constraint.close()

    def constraint_of(self, sequence: SequenceState) -> TokenConstraint | None:
        return self._constraints.get(sequence)

    def mask_collector(self) -> MaskCollector:
        """Returns a collector with one step's time to spend."""
        return MaskCollector(self._ranks, self._mask_timeout)
