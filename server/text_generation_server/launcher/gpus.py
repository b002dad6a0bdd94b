"""The GPUs that the shards will see, found without importing torch, which takes seconds."""

import os
import re
import subprocess
from itertools import takewhile
from pathlib import Path

_INDEX_OR_UUID = re.compile(r"\d+(:\d+)?|(GPU|MIG)-\S+")
_DRIVER_SECONDS = 30


def visible_gpus() -> int:
    cuda = os.environ.get("CUDA_VISIBLE_DEVICES")
    if cuda is not None and cuda != "all":
        return _listed(cuda)
    # The container runtime's. What is not a list (all, void, a CDI name, a path) leaves the answer to the driver.
    runtime = os.environ.get("NVIDIA_VISIBLE_DEVICES", "")
    return 0 if runtime == "none" else _listed(runtime) or len(ask_driver("uuid"))


def may_have_gpu() -> bool:
    """Of any maker. Only torch knows for certain."""
    has_driver = any(Path(driver).exists() for driver in ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))
    return has_driver and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def ask_driver(properties: str) -> list[str]:
    """A line of `properties` for each NVIDIA GPU, and none if there is no working driver."""
    command = ["nvidia-smi", f"--query-gpu={properties}", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_DRIVER_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return []
    return done.stdout.strip().splitlines()


def _listed(devices: str) -> int:
    """CUDA reads a list as far as the first entry that names no device, such as -1."""
    return len(list(takewhile(_INDEX_OR_UUID.fullmatch, map(str.strip, devices.split(",")))))
