"""The GPUs that the shards will see, found without importing torch, which takes seconds."""

import os
import re
import subprocess
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

_INDEX_OR_UUID = re.compile(r"\d+(:\d+)?|(GPU|MIG)-\S+")
_DRIVER_SECONDS = 30


def visible_gpus(root: Path = Path("/")) -> int:
    # An AMD GPU beside NVIDIA's is most likely the one in the processor.
    amd = [] if (root / "dev/nvidiactl").exists() else _amd_architectures(root)
    return _visible_amd(amd) if amd else _visible_nvidia()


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


def _visible_nvidia() -> int:
    if (chosen := _chosen("CUDA_VISIBLE_DEVICES")) is not None:
        return chosen
    # The container runtime's. What is not a list (all, void, a CDI name, a path) leaves the answer to the driver.
    runtime = os.environ.get("NVIDIA_VISIBLE_DEVICES", "")
    return 0 if runtime == "none" else _listed(runtime) or len(ask_driver("uuid"))


def _visible_amd(architectures: list[str]) -> int:
    # HIP chooses among the GPUs that ROCr leaves it.
    limits = _chosen("ROCR_VISIBLE_DEVICES"), _chosen("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    if counts := [limit for limit in limits if limit is not None]:
        return min(len(architectures), *counts)
    # The processor's own graphics are listed too, and must not get a share of the model.
    return len(list(takewhile(architectures[0].__eq__, architectures)))


def _amd_architectures(root: Path) -> list[str]:
    """One for each AMD GPU that this process may open, in order. A container's /sys shows the host's others too."""
    if not _may_open(root / "dev/kfd"):
        return []
    architectures = []
    for node in sorted(root.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*"), key=lambda node: int(node.name)):
        with suppress(OSError):
            properties = dict(re.findall(r"(\w+) (\d+)", (node / "properties").read_text()))
            is_gpu = properties.get("simd_count", "0") != "0"
            if is_gpu and _may_open(root / f"dev/dri/renderD{properties.get('drm_render_minor')}"):
                architectures.append(properties.get("gfx_target_version", ""))
    return architectures


def _may_open(device: Path) -> bool:
    return os.access(device, os.R_OK | os.W_OK)


def _chosen(*variables: str) -> int | None:
    """The number of GPUs in the first of the variables that limits them."""
    return next((_listed(os.environ[name]) for name in variables if os.environ.get(name, "all") != "all"), None)


def _listed(devices: str) -> int:
    """CUDA reads a list as far as the first entry that names no device, such as -1."""
    return len(list(takewhile(_INDEX_OR_UUID.fullmatch, map(str.strip, devices.split(",")))))
