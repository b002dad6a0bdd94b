"""Grammar sessions, which run each request's jobs on its grammar worker, so that none waits long for another.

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
from text_generation_server.shard.structured_output.sandbox.messages import GrammarError, TokenBitmask
from text_generation_server.shard.structured_output.sandbox.pool import CompileResultCache, GrammarWorkerPool
from text_generation_server.shard.structured_output.sandbox.processes import ForkServer, GrammarWorker, WorkerLostError


class GrammarSandbox:
    """The processes, lanes and caches that all grammars share. Any thread may call it."""

    def __init__(self, tokenizer_bytes: bytes) -> None:
        self.server = ForkServer(tokenizer_bytes)
        self.pool = GrammarWorkerPool()
        self.compile_results = CompileResultCache()
        self.lanes = start_lanes()
        self.sequence_ids = count()

    def check(self, lark: str, on_disconnect: Callable[[Callable[[], None]], object] | None = None) -> None:
        """Raises `GrammarError` if the grammar is refused. `on_disconnect` is given a function that cancels this."""
        session = GrammarSession(self, lark)
        if self.compile_results.seconds_to_compile(session.digest) is not None:
            return
        sequence = session.add_sequence()
        try:
            first_mask = session.request_mask(sequence, ())
            if on_disconnect:
                on_disconnect(lambda: session.remove_sequence(sequence))
            first_mask.result()
        finally:
            session.remove_sequence(sequence)


class _MaskRequest(NamedTuple):
    sequence: int
    tokens: Sequence[int]
    future: Future[TokenBitmask]


class GrammarSession:
    """One request's grammar, and its queue of mask requests. Each sequence has its own matcher in the worker.

    The matchers share a lexer, whose states pile up until llguidance gives up. So a job that fails is tried again on a
    new worker, and only that failure counts: whether a sequence fails depends on its own tokens alone.
    """

    def __init__(self, sandbox: GrammarSandbox, lark: str) -> None:
        self._sandbox = sandbox
        self._lark = lark
        self.digest = hashlib.sha256(lark.encode()).digest()
        self._live: set[int] = set()
        self._requests: deque[_MaskRequest] = deque()
        self._is_in_a_lane = False
        self._lock = threading.Lock()
        # The lane in which the next job will run.
        self.lane = Lane.QUICK
        # The last mask request that had a failure, and the last one for which a worker was started.
        self._retried: _MaskRequest | None = None
        self._started_for: _MaskRequest | None = None

    def add_sequence(self) -> int:
        with self._lock:
            self._live.add(sequence := next(self._sandbox.sequence_ids))
        return sequence

    def request_mask(self, sequence: int, tokens: Sequence[int]) -> Future[TokenBitmask]:
        """Queues a job for the next mask. `tokens` is the whole output, and must not change until the job is done."""
        future: Future[TokenBitmask] = Future()
        with self._lock:
            self._requests.append(_MaskRequest(sequence, tokens, future))
            self._enter_lane()
        return future

    def remove_sequence(self, sequence: int) -> None:
        with self._lock:
            self._live.discard(sequence)
            for request in self._requests:
                if request.sequence == sequence:
                    request.future.cancel()
            # Letting go of a worker can take a while, so a lane does that too.
            self._enter_lane()

    def _enter_lane(self) -> None:
        """Queues this session's next turn, unless it has one queued or running. The caller holds the lock."""
        if not self._is_in_a_lane:
            self._is_in_a_lane = True
            self._sandbox.lanes[self.lane if self._live else Lane.QUICK].submit(self._take_turn)

    def _take_turn(self) -> None:
        """Runs one job on a lane's thread, and goes to the back of a lane if there is more to do."""
        with self._lock:
            while self._requests and self._requests[0].future.done():
                self._requests.popleft()
            request = next(iter(self._requests), None)
            live = set(self._live)
        if request:
            self._serve(request, live)
        elif not live:
            self._sandbox.pool.release(self, self.digest)
        with self._lock:
            self._is_in_a_lane = False
            if any(not request.future.done() for request in self._requests) or (live and not self._live):
                self._enter_lane()

    def _serve(self, request: _MaskRequest, live: set[int]) -> None:
        # The future may be cancelled at any moment.
        with suppress(InvalidStateError):
            try:
                if mask := self._attempt(request, live):
                    request.future.set_result(mask)
            except Exception as error:
                request.future.set_exception(error)

    def _attempt(self, request: _MaskRequest, live: set[int]) -> TokenBitmask | None:
        """Runs one job for the mask, and returns None if another turn is needed."""
        sandbox = self._sandbox
        is_retry = self._retried is request
        # This raises if another request has had the grammar refused meanwhile.
        lane_to_compile = Lane.for_job(sandbox.compile_results.seconds_to_compile(self.digest))
        if not (worker := sandbox.pool.take(self, None if is_retry else self.digest)):
            if self.lane < lane_to_compile:
                self.lane = lane_to_compile
                return None
            self._started_for = request
        is_new = self._started_for is request
        try:
            worker = worker or GrammarWorker(sandbox.server, self._lark)
            reply = worker.run(request.sequence, request.tokens, live, self.lane.max_seconds)
        except WorkerLostError:
            if is_retry:
                raise
            self._retried = request
            return None
        except GrammarError as error:
            if self.lane is Lane.SLOWEST and is_new:
                raise self._refuse(request, error) from None
            self.lane = self.lane.slower
            self._retried = request
            return None
        if isinstance(reply.outcome, GrammarError):
            worker.close()
            if is_new:
                raise self._refuse(request, reply.outcome)
            self._retried = request
            return None
        if reply.outcome:
            self.lane = Lane.for_job(reply.mask_seconds)
            sandbox.compile_results.record(self.digest, reply.seconds)
        else:
            self.lane = max(self.lane, Lane.TRIAL)
        sandbox.pool.put_back(self, worker)
        return reply.outcome

    def _refuse(self, request: _MaskRequest, error: GrammarError) -> GrammarError:
        # A failure after some tokens says nothing of the answers that other requests will give.
        if not request.tokens:
            self._sandbox.compile_results.record(self.digest, str(error))
        return error
