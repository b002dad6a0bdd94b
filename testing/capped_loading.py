"""Loading models in a process that has little memory and time to spare."""

import json
import resource
import signal

import psutil

from local_shard import LocalShard
from text_generation_server.checkpoint.config import read_json
from text_generation_server.system.errors import StartupError

SPARE_BYTES, PROCESSOR_SECONDS = 1 << 30, 20


def outcomes(folder, value):
    """For each number in the config, what comes of setting it to `value`: the refusal, or None if the model runs."""
    LocalShard(folder).logprobs([5, 6])
    if psutil.LINUX:
        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + SPARE_BYTES, hard))
    config, found = read_json(folder / "config.json"), {}
    for name in [name for name, own in config.items() if type(own) is int]:
        signal.setitimer(signal.ITIMER_PROF, PROCESSOR_SECONDS)
        (folder / "config.json").write_text(json.dumps(config | {name: value}))
        try:
            LocalShard(folder).logprobs([5, 6])
            found[name] = None
        except StartupError as error:
            found[name] = str(error)
    (folder / "config.json").write_text(json.dumps(config))
    signal.setitimer(signal.ITIMER_PROF, 0)
    return found
