"""What the shard and its grammar processes say to each other."""

import pickle
import socket
from typing import Any, NamedTuple

from text_generation_server.system.sockets import read_exactly

_LENGTH_BYTES = 4


class GrammarError(Exception):
    """Fails one request. The message is for its sender."""


class Job(NamedTuple):
    """Asks which tokens may come next in one sequence."""

    # Only in a worker's first job.
    lark: str | None
    sequence: int
    # Those that the worker has not yet been given.
    tokens: list[int]
    # Sequences to forget.
    ended: list[int]
    # Of processor time, so that the verdict does not depend on the load.
    most_seconds: float


class NextTokens(NamedTuple):
    # A bit for each token id, least significant first. No end token's is set.
    bits: bytes
    may_end: bool


class Reply(NamedTuple):
    # None if the time ran out with tokens left. Another job goes on from there.
    outcome: NextTokens | GrammarError | None
    # How many of the job's tokens were taken.
    taken: int
    # Of the whole job, and of its mask alone.
    seconds: float
    mask_seconds: float
    # Since the worker was forked.
    grown_bytes: int


def send(connection: socket.socket, message: object) -> None:
    data = pickle.dumps(message)
    connection.sendall(len(data).to_bytes(_LENGTH_BYTES) + data)


def receive(connection: socket.socket) -> Any:
    """Raises OSError if the other end has gone, or the socket's time-out passes."""
    return pickle.loads(read_exactly(connection, int.from_bytes(read_exactly(connection, _LENGTH_BYTES))))
