"""GPU discovery without torch, whose import takes seconds."""

import os
import re
import subprocess
from itertools import takewhile
from pathlib import Path

_DEVICE_INDEX_OR_UUID = re.compile(r"\d+(:\d+)?|(GPU|MIG)-\S+")
# These are the device files of NVIDIA's driver, AMD's driver, and WSL's GPU support.
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_NVIDIA_SMI_TIMEOUT_SECONDS = 30


def count_visible_gpus(root: Path = Path("/")) -> int:
    """Returns the number of GPUs that the shards will see."""
    # An AMD GPU beside NVIDIA's is most likely the processor's integrated graphics.
    has_nvidia_driver = (root / "dev/nvidiactl").exists()
    if not has_nvidia_driver and (architectures := _amd_architectures(root)):
        return _count_amd_gpus(architectures)
    return _count_nvidia_gpus()


def may_have_gpu() -> bool:
    """Returns True if a GPU driver is present and its GPUs are not hidden. Only torch can tell if one is usable."""
    has_driver = any(Path(file).exists() for file in _DRIVER_FILES)
    return has_driver and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def query_nvidia_smi(properties: str) -> list[str]:
    """Returns a CSV line of `properties` for each NVIDIA GPU, and no lines if there is no working driver."""
    # A call to NVML in this process could not be timed out if the driver hung.
    command = ["nvidia-smi", f"--query-gpu={properties}", "--format=csv,noheader"]
    try:
        query = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_NVIDIA_SMI_TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return []
    return query.stdout.strip().splitlines()


def _count_nvidia_gpus() -> int:
    limit = _visible_devices_limit("CUDA_VISIBLE_DEVICES")
    if limit is not None:
        return limit
    # The container runtime reads this variable.
    runtime_devices = os.environ.get("NVIDIA_VISIBLE_DEVICES", "")
    if runtime_devices == "none":
        return 0
    # A value that is not a list (all, void, a CDI name, a path) leaves the answer to the driver.
    return _count_listed_devices(runtime_devices) or len(query_nvidia_smi("uuid"))


def _count_amd_gpus(architectures: list[str]) -> int:
    # HIP chooses among the GPUs that ROCr leaves it, so both limits apply.
    rocr_limit = _visible_devices_limit("ROCR_VISIBLE_DEVICES")
    hip_limit = _visible_devices_limit("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    if limits := [limit for limit in (rocr_limit, hip_limit) if limit is not None]:
        return min(len(architectures), *limits)
    # Integrated graphics are listed too, and must not get a shard. So counting stops at another architecture.
    return len(list(takewhile(lambda architecture: architecture == architectures[0], architectures)))


def _amd_architectures(root: Path) -> list[str]:
    """Returns the architecture of each AMD GPU that this process may open, in the driver's order."""
    if not _may_open(root / "dev/kfd"):
        return []
    architectures = []
    for node in sorted(root.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*"), key=lambda node: int(node.name)):
        try:
            properties = dict(re.findall(r"(\w+) (\d+)", (node / "properties").read_text()))
        except OSError:
            continue
        # The nodes with no SIMD units are processors.
        is_gpu = properties.get("simd_count", "0") != "0"
        # A container's /sys shows all of the host's GPUs, but its /dev has only those that it was given.
        render_device = root / f"dev/dri/renderD{properties.get('drm_render_minor')}"
        if is_gpu and _may_open(render_device):
            architectures.append(properties.get("gfx_target_version", ""))
    return architectures


def _may_open(device: Path) -> bool:
    return os.access(device, os.R_OK | os.W_OK)


def _visible_devices_limit(*variables: str) -> int | None:
    """Returns the number of GPUs in the first of the variables that limits them, or None if none does."""
    for name in variables:
        devices = os.environ.get(name, "all")
        if devices != "all":
            return _count_listed_devices(devices)
    return None


def _count_listed_devices(devices: str) -> int:
    """Counts a comma-separated list as CUDA does: up to the first entry that names no device, such as -1."""
    entries = [entry.strip() for entry in devices.split(",")]
    return len(list(takewhile(_DEVICE_INDEX_OR_UUID.fullmatch, entries)))
