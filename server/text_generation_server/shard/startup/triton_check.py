"""The start-up check of whether the installed Triton can compile and launch kernels, before any weight is loaded."""

import importlib
import os
import re
import shutil
import subprocess
import sysconfig
import textwrap

import torch

from text_generation_kernels.backend import Backend
from text_generation_kernels.layouts import Dense
from text_generation_server.system.errors import StartupError

# The oldest torch in pyproject.toml requires this version. `make check-gpu-floor` compiles the kernels with it.
OLDEST_TRITON = "3.6.0"

_INSTALL = "Install the version that torch requires"
# A compiler's error can quote a whole kernel.
_MAX_ERROR_LENGTH = 500


class UnusableTritonError(StartupError):
    """A fault in Triton's installation. It stops start-up, since falling back to a slow back end would hide it."""

    def __init__(self, fault: str, remedy: str) -> None:
        super().__init__(f"{fault}. {remedy}, or use --backend reference, which is slow")


def why_unavailable(device: torch.device) -> str | None:
    """Returns why this machine cannot run the triton back end, or None if it can. A faulty installation raises."""
    if device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is older than compute capability 8.0"
    try:
        triton = importlib.import_module("triton")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            return "Triton is not installed"
        raise UnusableTritonError(f"Triton cannot be imported: {_summary(error)}", _INSTALL) from None
    # A folder that an uninstallation left behind imports as a package with no version.
    version = getattr(triton, "__version__", "of an unknown version")
    if _version_numbers(version) < _version_numbers(OLDEST_TRITON):
        fault = f"Triton {version} is installed, but the kernels need {OLDEST_TRITON} or newer"
        raise UnusableTritonError(fault, _INSTALL)
    if triton.knobs.runtime.interpret:
        return None if device.type == "cpu" else "TRITON_INTERPRET is for the CPU: unset it, or add --device cpu"
    if device.type != "cuda":
        return "it needs an NVIDIA or AMD GPU that torch can see, or TRITON_INTERPRET=1 to try it slowly on the CPU"
    _check_c_compiler()
    return None


def start_backend(device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype | None) -> Backend:
    """Returns the triton back end once it has computed a small GEMM, the kernel that asks the most of the compiler."""
    remedy = "Check that torch requires this Triton, that the GPU works, and that TRITON_CACHE_DIR is writable"
    weight = torch.arange(256, dtype=dtype).view(16, 16)
    try:
        from text_generation_kernels.gpu.backend import TritonBackend

        backend = TritonBackend(device, dtype, cache_dtype)
        result = backend.linear(torch.eye(16, dtype=dtype, device=device), backend.pack_matrix(Dense(weight))).cpu()
    # Triton's driver, compiler, assembler and cache each raise errors of their own types.
    except Exception as error:
        raise UnusableTritonError(f"{_triton_name()} cannot run a trial kernel: {_summary(error)}", remedy) from None
    if not torch.equal(result, weight.T):
        raise UnusableTritonError(f"{_triton_name()} gets a trial kernel's result wrong", remedy)
    return backend


def _check_c_compiler() -> None:
    """Triton builds its launchers in C. A trial launch cannot show that it still can, as they may be in its cache."""
    fault = f"{_triton_name()} cannot build its launcher"
    # Triton looks in this order.
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    if not compiler:
        raise UnusableTritonError(f"{fault}: there is no C compiler", "Install gcc or clang")
    folders = sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY")
    command = [compiler, *(f"-I{folder}" for folder in folders), "-E", "-x", "c", "-"]
    try:
        result = subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True)
    except OSError as error:
        fault = f"{fault}: the C compiler {compiler} cannot be run: {error.strerror}"
        raise UnusableTritonError(fault, "Correct CC") from None
    if result.returncode:
        remedy = "Install the headers of Python and of the C library (python3-dev on Debian)"
        raise UnusableTritonError(f"{fault}: the C compiler {compiler} cannot include Python.h", remedy)


def _triton_name() -> str:
    return f"Triton {importlib.import_module('triton').__version__}"


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _summary(error: BaseException) -> str:
    # Triton wraps a compiler's error once for each call that led to it. Its `error_message` leaves out the source.
    while error.__cause__:
        error = error.__cause__
    message = getattr(error, "error_message", None) or error
    return textwrap.shorten(f"{type(error).__name__}: {message}", _MAX_ERROR_LENGTH).rstrip(".")
