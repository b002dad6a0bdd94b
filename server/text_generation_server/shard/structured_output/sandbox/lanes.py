"""Lanes: queues that sort grammar jobs by their CPU time, so that no job waits behind much longer ones.

Each lane runs few jobs at once, which bounds the cores and the memory that grammars take from the model.
"""

from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum

from text_generation_server.system.resources import usable_cores

_CORES_PER_QUICK_JOB = 4
_CORES_PER_SLOW_JOB = 16
_MAX_SLOW_JOBS = 4
_QUICK_JOB_SECONDS = 0.02


class Lane(IntEnum):
    """A queue of jobs that have one limit on their CPU time."""

    # This lane takes only jobs that are known to be short, such as the next mask of a running answer.
    QUICK = 0
    # A new grammar is tried here first.
    TRIAL = 1
    SLOW = 2
    SLOWEST = 3

    @classmethod
    def for_job(cls, expected_seconds: float | None) -> "Lane":
        if expected_seconds is None:
            return cls.TRIAL
        if expected_seconds <= _QUICK_JOB_SECONDS:
            return cls.QUICK
        return next((lane for lane in (cls.TRIAL, cls.SLOW) if 2 * expected_seconds <= lane.max_seconds), cls.SLOWEST)

    @property
    def max_seconds(self) -> float:
        return {Lane.SLOW: 0.5, Lane.SLOWEST: 2.0}.get(self, 0.1)

    @property
    def slower(self) -> "Lane":
        """The next lane that allows more time, if there is one."""
        return Lane.SLOW if self < Lane.SLOW else Lane.SLOWEST


def start_lanes() -> dict[Lane, ThreadPoolExecutor]:
    cores = usable_cores()
    quick = max(2, cores // _CORES_PER_QUICK_JOB)
    slow = min(_MAX_SLOW_JOBS, max(1, cores // _CORES_PER_SLOW_JOB))
    return {lane: ThreadPoolExecutor(quick if lane < Lane.SLOW else slow, f"grammars-{lane.name}") for lane in Lane}
