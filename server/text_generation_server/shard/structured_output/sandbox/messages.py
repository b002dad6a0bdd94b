"""The messages between the shard and its grammar workers."""

import pickle
import socket
from typing import Any, NamedTuple

from text_generation_server.system.sockets import read_exactly

_LENGTH_BYTES = 4


class GrammarError(Exception):
    """A grammar's failure, which fails only its own request. The message is written for the request's sender."""


class MaskJob(NamedTuple):
    """A request to a grammar worker for one sequence's next mask."""

    # Only a worker's first job carries the grammar.
    lark: str | None
    sequence: int
    # The sequence's tokens that the worker has not seen yet.
    tokens: list[int]
    # The sequences whose matchers the worker should drop.
    ended: list[int]
    # The limit is on CPU time, so that the outcome does not depend on the machine's load.
    max_seconds: float


class TokenBitmask(NamedTuple):
    """A grammar mask: the tokens that may come next."""

    # There is a bit for each token id, least significant first. The end token's bit is never set.
    bits: bytes
    may_end: bool


class MaskReply(NamedTuple):
    """A grammar worker's answer to a job."""

    # This is None if the time ran out with tokens left. The next job goes on from there.
    outcome: TokenBitmask | GrammarError | None
    num_consumed: int
    # The CPU time of the whole job, and of its mask alone.
    seconds: float
    mask_seconds: float
    # The growth of the worker's memory since it was forked.
    allocated_bytes: int


def send(connection: socket.socket, message: object) -> None:
    data = pickle.dumps(message)
    connection.sendall(len(data).to_bytes(_LENGTH_BYTES) + data)


def receive(connection: socket.socket) -> Any:
    """Raises OSError if the other end has gone, or the socket's time-out passes."""
    return pickle.loads(read_exactly(connection, int.from_bytes(read_exactly(connection, _LENGTH_BYTES))))
