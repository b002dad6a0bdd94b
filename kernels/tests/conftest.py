from importlib.util import find_spec

import pytest
import torch

from text_generation_kernels.reference import ReferenceBackend
from triton_backends import FromHost, needs_triton, triton_backend

BACKENDS = {"reference": lambda dtype: ReferenceBackend(torch.device("cpu"), dtype)}
# A machine that is only there for its GPU need not build the Rust kernels.
if find_spec("text_generation_kernels._native"):
    from text_generation_kernels.cpu.backend import CpuBackend, instruction_sets

    BACKENDS |= {f"cpu-{name}": lambda dtype, name=name: CpuBackend(dtype, 2, name) for name in instruction_sets()}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=[*BACKENDS, pytest.param("triton", marks=needs_triton)])
def make_backend(request):
    """Every back end that can run here, given its dtype."""
    # FP8 activations have 4 bits, and these tests allow for 8. gpu/test_kernels.py has their own oracle.
    return BACKENDS.get(request.param, lambda dtype: FromHost(triton_backend(dtype, has_fp8=False)))


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def ops(request, make_backend):
    return make_backend(request.param)


@pytest.fixture
def exact_ops(make_backend):
    return make_backend(torch.float32)
