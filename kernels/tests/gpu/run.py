"""Benchmarks and tests the triton back end on this machine's GPU, from a clone that need not be built.

    run.py [--tests-only | --timing-only] [--deadline SECONDS]

It exits with 1 if a stage fails or runs out of time. Timings are reported beside their targets, and fail nothing.
"""

import argparse
import os
import shutil
import signal
import sys
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
IMPORT_PATHS = [str(ROOT / folder) for folder in ("server", "kernels", "kernels/tests", "kernels/tests/gpu", "testing")]
sys.path[:0] = IMPORT_PATHS

from stages import Stage, run_stages  # noqa: E402

# With the time to import torch and to stop a late stage, this stays within ten minutes.
DEADLINE = 560
TESTS = HERE, HERE.parent / "test_ops.py", HERE.parent / "test_sparse_ops.py"
# These are expressions for pytest's -k. The start-up test takes all the GPU's memory, and so runs alone.
START_UP = "test_start_up"
LARGE = "test_model_runner or two_billion"
MEMORY_CHECKED = "with_split_k or in_two_stages"
# The most GPU memory that a worker should need, for the large tests and for the others.
LARGE_WORKER_BYTES = 16 << 30
SMALL_WORKER_BYTES = 1 << 30


def pytest(selection: str, workers: int = 1) -> list[str]:
    # Before version 9, pytest does not read its settings in pyproject.toml.
    options = ["-q", "-ra", "--tb=short", f"--confcutdir={ROOT}", "-o", "markers=triton", "-p", "no:cacheprovider"]
    if workers > 1:
        # Tests are handed out singly, because those that compile the most lie side by side.
        options += [f"--numprocesses={workers}", "--maxschedchunk=1", "-p", "gpu_workers"]
    return [sys.executable, "-m", "pytest", *options, "-m", "triton", "-k", selection, *map(str, TESTS)]


def count_workers(cores: int, gpu_bytes: int) -> tuple[int, int]:
    """Returns the numbers of workers for the large tests and for the others. A worker mostly compiles, on one core."""
    large = max(1, min(cores // 4, gpu_bytes // (LARGE_WORKER_BYTES + 3 * SMALL_WORKER_BYTES)))
    bytes_left = gpu_bytes - large * LARGE_WORKER_BYTES
    small = max(1, min(cores - large, bytes_left // SMALL_WORKER_BYTES))
    return large, small


def timing_stages(cores: int) -> list[Stage]:
    timing = [sys.executable, str(HERE / "timing.py")]
    return [
        # This only fills Triton's cache. The timings compile whatever it leaves.
        Stage("Compiling for the timings", [[*timing, "--compile", str(cores)]], share=90, is_required=False),
        Stage("Timings", [timing], share=120),
    ]


def checking_stages(cores: int, gpu_bytes: int) -> list[Stage]:
    large, small = count_workers(cores, gpu_bytes)
    if not find_spec("xdist"):
        print("pytest-xdist is not installed, so the tests will need a later --deadline")
        large = small = 1
    stages = [
        Stage("Start-up", [[*pytest(START_UP), "--capture=no"]], share=70),
        Stage("Tests", [pytest(LARGE, large), pytest(f"not ({LARGE} or {START_UP})", small)], share=220),
    ]
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if sanitizer := shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit):
        # An access past a tensor's end would otherwise stay within a block of torch's allocator, and go unseen.
        command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, "--error-exitcode=1", "--report-api-errors=no"]
        stages.append(Stage("Memory check", [[*command, *pytest(MEMORY_CHECKED)]], share=60))
    else:
        print("compute-sanitizer is not installed, so there will be no memory check")
    return stages


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--tests-only", action="store_true")
    only.add_argument("--timing-only", action="store_true")
    parser.add_argument("--deadline", type=float, default=DEADLINE, metavar="SECONDS", help="%(default)s by default")
    arguments = parser.parse_args()

    import torch

    from text_generation_server.shard.startup import triton_check
    from text_generation_server.system.errors import StartupError

    if not torch.cuda.is_available():
        parser.error("this needs a GPU that torch can see")
    try:
        if reason := triton_check.why_unavailable(torch.device("cuda")):
            parser.error(reason)
    except StartupError as error:
        parser.error(str(error))
    cores = len(os.sched_getaffinity(0))
    gpu_bytes = torch.cuda.get_device_properties(0).total_memory
    stages = []
    if not arguments.tests_only:
        stages += timing_stages(cores)
    if not arguments.timing_only:
        stages += checking_stages(cores, gpu_bytes)
    paths = os.pathsep.join(filter(None, [*IMPORT_PATHS, os.environ.get("PYTHONPATH")]))
    os.environ.update(PYTHONPATH=paths, PYTHONUNBUFFERED="1", OMP_NUM_THREADS="1")
    # Exiting by an exception also stops the stage that is running.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    return 0 if run_stages(stages, arguments.deadline) else 1


if __name__ == "__main__":
    sys.exit(main())
