"""Runs each request's jobs on its worker, so that no request waits long for another's.

A job goes to the lane that suits its expected time. One that needs more is tried again in a slower lane. Requests take
turns in a lane, however many sequences they have.
"""

import hashlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from text_generation_server.shard.structured_output.sandbox.lanes import Lane, start_lanes
from text_generation_server.shard.structured_output.sandbox.messages import GrammarError, NextTokens
from text_generation_server.shard.structured_output.sandbox.pool import Verdicts, WorkerPool
from text_generation_server.shard.structured_output.sandbox.processes import ForkServer, Worker, WorkerLostError


class Grammars:
    """What all requests share. Any thread may call it."""

    def __init__(self, tokenizer_bytes: bytes) -> None:
        self.server, self.pool, self.verdicts = ForkServer(tokenizer_bytes), WorkerPool(), Verdicts()
        self.lanes, self.sequence_ids = start_lanes(), count()

    def check(self, lark: str, on_leaving: Callable[[Callable[[], None]], object] | None = None) -> None:
        """Raises `GrammarError` if the grammar is refused. `on_leaving` is given a function that cancels the check."""
        session = Session(self, lark)
        if self.verdicts.seconds_to_compile(session.digest) is not None:
            return
        sequence = session.add_sequence()
        try:
            first_mask = session.ask(sequence, ())
            if on_leaving:
                on_leaving(lambda: session.end(sequence))
            first_mask.result()
        finally:
            session.end(sequence)


class _Ask(NamedTuple):
    sequence: int
    tokens: Sequence[int]
    answer: Future[NextTokens]


class Session:
    """One request's grammar. Each of its sequences has a matcher of its own in the worker.

    The matchers share a lexer, whose states pile up until llguidance gives up. So a job that fails is tried again on a
    new worker, and only that failure counts: a sequence's fate depends on its own tokens alone.
    """

    def __init__(self, grammars: Grammars, lark: str) -> None:
        self._grammars, self._lark = grammars, lark
        self.digest = hashlib.sha256(lark.encode()).digest()
        self._live: set[int] = set()
        self._asks: deque[_Ask] = deque()
        self._is_in_a_lane = False
        self._lock = threading.Lock()
        # For the next job.
        self.lane = Lane.QUICK
        # The last ask that has had a failure, and the last for which a worker was started.
        self._retried: _Ask | None = None
        self._started_for: _Ask | None = None

    def add_sequence(self) -> int:
        with self._lock:
            self._live.add(sequence := next(self._grammars.sequence_ids))
        return sequence

    def ask(self, sequence: int, tokens: Sequence[int]) -> Future[NextTokens]:
        """`tokens` is the sequence's whole output, which must not change until the answer has come."""
        answer: Future[NextTokens] = Future()
        with self._lock:
            self._asks.append(_Ask(sequence, tokens, answer))
            self._enter_lane()
        return answer

    def end(self, sequence: int) -> None:
        with self._lock:
            self._live.discard(sequence)
            for ask in self._asks:
                if ask.sequence == sequence:
                    ask.answer.cancel()
            # Letting go of a worker can take a while, so a lane does that too.
            self._enter_lane()

    def _enter_lane(self) -> None:
        if not self._is_in_a_lane:
            self._is_in_a_lane = True
            self._grammars.lanes[self.lane if self._live else Lane.QUICK].submit(self._take_turn)

    def _take_turn(self) -> None:
        with self._lock:
            while self._asks and self._asks[0].answer.done():
                self._asks.popleft()
            ask, live = next(iter(self._asks), None), set(self._live)
        if ask:
            self._answer(ask, live)
        elif not live:
            self._grammars.pool.disown(self, self.digest)
        with self._lock:
            self._is_in_a_lane = False
            if any(not ask.answer.done() for ask in self._asks) or (live and not self._live):
                self._enter_lane()

    def _answer(self, ask: _Ask, live: set[int]) -> None:
        # It may be cancelled at any moment.
        with suppress(InvalidStateError):
            try:
                if next_tokens := self._try(ask, live):
                    ask.answer.set_result(next_tokens)
            except Exception as error:
                ask.answer.set_exception(error)

    def _try(self, ask: _Ask, live: set[int]) -> NextTokens | None:
        """None if the ask needs another turn."""
        grammars, is_retry = self._grammars, self._retried is ask
        # This raises if another request has had the grammar refused meanwhile.
        lane_to_compile = Lane.for_job(grammars.verdicts.seconds_to_compile(self.digest))
        if not (worker := grammars.pool.take(self, None if is_retry else self.digest)):
            if self.lane < lane_to_compile:
                self.lane = lane_to_compile
                return None
            self._started_for = ask
        is_new = self._started_for is ask
        try:
            worker = worker or Worker(grammars.server, self._lark)
            reply = worker.run(ask.sequence, ask.tokens, live, self.lane.most_seconds)
        except WorkerLostError:
            if is_retry:
                raise
            self._retried = ask
            return None
        except GrammarError as error:
            if self.lane is Lane.SLOWEST and is_new:
                raise self._refuse(ask, error) from None
            self.lane, self._retried = self.lane.slower, ask
            return None
        if isinstance(reply.outcome, GrammarError):
            worker.close()
            if is_new:
                raise self._refuse(ask, reply.outcome)
            self._retried = ask
            return None
        if reply.outcome:
            self.lane = Lane.for_job(reply.mask_seconds)
            grammars.verdicts.record(self.digest, reply.seconds)
        else:
            self.lane = max(self.lane, Lane.TRIAL)
        grammars.pool.put_back(self, worker)
        return reply.outcome

    def _refuse(self, ask: _Ask, error: GrammarError) -> GrammarError:
        # A failure after some tokens says nothing of the answers that other requests will give.
        if not ask.tokens:
            self._grammars.verdicts.record(self.digest, str(error))
        return error
