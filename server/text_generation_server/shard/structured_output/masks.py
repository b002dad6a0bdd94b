"""Which tokens a sequence may sample next, under its grammar and its least length.

A grammar's next mask is asked for as soon as a token is sampled, and is computed beside the model's next pass. A step
waits only briefly for it. If it is late, its sequence skips that step, and the others go on.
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
from text_generation_server.shard import shard_pb2 as pb
from text_generation_server.shard.sampling.host import Mask
from text_generation_server.shard.structured_output.sandbox.lanes import Lane
from text_generation_server.shard.structured_output.sandbox.messages import GrammarError, NextTokens
from text_generation_server.shard.structured_output.sandbox.session import Grammars, Session

# How long a step waits for masks in all, and how much longer if no sequence of it could sample meanwhile.
PATIENCE_SECONDS = 0.01
_IDLE_FACTOR = 10


class _State(IntEnum):
    PENDING = 0
    READY = 1
    READY_AND_MAY_END = 2
    FAILED = 3


class Constraint:
    """Follows one sequence's output. Only rank 0 has a `session`, and the other ranks are given its masks."""

    def __init__(
        self,
        settings: pb.SamplingParams,
        vocab_size: int,
        output: Sequence[int],
        has_grammar: bool,
        session: Session | None,
    ) -> None:
        self._vocab_size, self._ends, self._min_tokens = vocab_size, list(settings.end_token_ids), settings.min_tokens
        self._has_grammar, self.session = has_grammar, session
        self._id = session.add_sequence() if session else 0
        self._output = list(output)
        # Steps that are in flight run on past the end.
        self._has_ended = any(token in self._ends for token in output)
        # The next mask as it is sent between ranks: its state, and then its bits.
        self.packed: NDArray[np.uint8] = np.zeros(1 + (vocab_size + 7) // 8, np.uint8)
        self.asked: Future[NextTokens] | None = None
        self.was_late = False
        self._error = ""
        self._ask()

    @property
    def is_ready(self) -> bool:
        return not self._has_grammar or self._has_ended or self.packed[0] != _State.PENDING

    @property
    def is_due(self) -> bool:
        """Whether the mask is likely to come within a step's patience."""
        return not self.was_late and self.session is not None and self.session.lane < Lane.SLOW

    def poll(self) -> None:
        """Takes the mask that was asked for, if it has come."""
        if not (self.asked and self.asked.done()):
            self.was_late = True
        elif error := self.asked.exception():
            self.packed[0], self._error = _State.FAILED, str(error)
        else:
            bits, may_end = self.asked.result()
            kept = np.frombuffer(bits, np.uint8)[: len(self.packed) - 1]
            self.packed[0] = _State.READY_AND_MAY_END if may_end else _State.READY
            self.packed[1 : 1 + len(kept)] = kept

    def allowed(self) -> Mask | None:
        """Once it `is_ready`. None if every token is allowed. Raises `GrammarError` if none is."""
        is_long_enough = len(self._output) >= self._min_tokens
        if not self._has_grammar and is_long_enough:
            return None
        if not self._has_grammar or self._has_ended:
            mask, may_end = np.full(self._vocab_size, not self._has_grammar), True
        elif self.packed[0] == _State.FAILED:
            raise GrammarError(self._error)
        else:
            mask = np.unpackbits(self.packed[1:], count=self._vocab_size, bitorder="little").view(np.bool_)
            may_end = self.packed[0] == _State.READY_AND_MAY_END
        mask[self._ends] = False
        # The grammar wins over the least length.
        mask[self._ends] = may_end and (is_long_enough or not mask.any())
        if not mask.any():
            raise GrammarError("it allows no next token")
        return mask

    def advance(self, token: int) -> None:
        self._output.append(token)
        self._has_ended |= token in self._ends
        self._ask()

    def close(self) -> None:
        if self.session:
            self.session.end(self._id)

    def _ask(self) -> None:
        self.packed[0], self.was_late = _State.PENDING, False
        if self.session and not self._has_ended:
            self.asked = self.session.ask(self._id, self._output)


class MaskCollector:
    """Gathers one step's masks. Rank 0 decides which are in time, so that all ranks sample the same rows."""

    def __init__(self, ranks: Ranks, patience: float) -> None:
        self._ranks, self._patience = ranks, patience

    def collect(self, constraints: Sequence[Constraint], is_idle: bool = False) -> None:
        """Makes as many of them ready as it can. `is_idle` says that the step has nothing else to deliver."""
        if not (pending := [constraint for constraint in constraints if not constraint.is_ready]):
            return
        if self._ranks.rank == 0:
            self._wait(pending, is_idle and len(pending) == len(constraints))
            for constraint in pending:
                constraint.poll()
        if self._ranks.world_size > 1:
            rows = torch.from_numpy(np.stack([constraint.packed for constraint in pending]))
            for constraint, row in zip(pending, self._ranks.broadcast(rows).numpy(), strict=True):
                constraint.packed[:] = row

    def _wait(self, pending: Sequence[Constraint], is_idle: bool) -> None:
        if is_idle:
            wait([one.asked for one in pending if one.asked], _IDLE_FACTOR * self._patience, FIRST_COMPLETED)
        # A grammar that is known to be slow costs the other sequences no wait at all.
        due = [one.asked for one in pending if one.asked and one.is_due]
        started = time.monotonic()
        wait(due, self._patience)
        self._patience = max(0, self._patience - (time.monotonic() - started))


class Constraints:
    def __init__(self, folder: Path, vocab_size: int, ranks: Ranks, patience: float = PATIENCE_SECONDS) -> None:
        # Read now, since the file may be gone when the first grammar comes. Without it, only grammars are refused.
        file = folder / "tokenizer.json"
        self.grammars = Grammars(file.read_bytes() if ranks.rank == 0 and file.is_file() else b"")
        self._vocab_size, self._ranks, self._patience = vocab_size, ranks, patience

    def start(
        self, settings: pb.SamplingParams, output: Sequence[int], sibling: Constraint | None = None
    ) -> Constraint | None:
        """`output` is what a sequence had generated before it was preempted. It has its `sibling`'s grammar."""
        has_grammar = bool(settings.grammar or sibling)
        if not has_grammar and not settings.min_tokens:
            return None
        session = None
        if has_grammar and self._ranks.rank == 0:
            session = sibling.session if sibling else Session(self.grammars, settings.grammar)
        return Constraint(settings, self._vocab_size, output, has_grammar, session)

    def collector(self) -> MaskCollector:
        return MaskCollector(self._ranks, self._patience)
