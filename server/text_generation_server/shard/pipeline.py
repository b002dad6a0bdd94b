"""Keeps gRPC's work from between one step and the next, where it took 7% of a small model's time."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

Request = TypeVar("Request")
Reply = TypeVar("Reply")


def overlapped(run: Callable[[Request], Reply], requests: Iterator[Request]) -> Iterator[Reply]:
    """As `map`, but requests are read and replies are taken while `run` works on another thread.

    It ends or closes only once `requests` has ended and `run` is done with them all.
    """
    waiting: SimpleQueue[Request | None] = SimpleQueue()
    replies: SimpleQueue[Reply | None] = SimpleQueue()
    with ThreadPoolExecutor(2, thread_name_prefix="steps") as threads:
        stages = [
            threads.submit(_pour, map(run, iter(waiting.get, None)), replies),
            threads.submit(_pour, requests, waiting),
        ]
        yield from iter(replies.get, None)
        for stage in stages:
            stage.result()


def _pour(items: Iterator[Reply], queue: SimpleQueue[Reply | None]) -> None:
    try:
        for item in items:
            queue.put(item)
    finally:
        queue.put(None)
