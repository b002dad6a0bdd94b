"""Loading models with limits on memory and CPU time, so that a runaway load fails and the machine does not."""

import json
import resource
import signal

import psutil

from local_shard import LocalShard
from text_generation_server.checkpoint.config import read_json
from text_generation_server.system.errors import StartupError

MAX_EXTRA_BYTES = 1 << 30
MAX_CPU_SECONDS_PER_LOAD = 20


def refusals_by_key(folder, value):
    """Sets each integer key of config.json to `value` in turn. Returns each one's error, or None if the model runs.

    Call it in a process of its own, because the limit on memory stays.
    """
    # One good load comes first, so that the limit does not count imports and thread pools.
    _load_and_run(folder)
    if psutil.LINUX:
        _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MAX_EXTRA_BYTES, hard_limit))

    config_file = folder / "config.json"
    config = read_json(config_file)
    integer_keys = [key for key in config if type(config[key]) is int]
    refusals = {}
    for key in integer_keys:
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS_PER_LOAD)
        config_file.write_text(json.dumps(config | {key: value}))
        try:
            _load_and_run(folder)
            refusals[key] = None
        except StartupError as error:
            refusals[key] = str(error)
    config_file.write_text(json.dumps(config))
    signal.setitimer(signal.ITIMER_PROF, 0)
    return refusals


def _load_and_run(folder):
    LocalShard(folder).logprobs([5, 6])
