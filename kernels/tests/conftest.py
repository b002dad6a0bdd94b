import pytest
import torch

from text_generation_kernels.cpu import CpuBackend, instruction_sets
from text_generation_kernels.reference import ReferenceBackend


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["reference", *(f"cpu-{name}" for name in instruction_sets())])
def make_backend(request):
    """Every back end that can run here, given its dtype."""
    if request.param == "reference":
        return lambda dtype: ReferenceBackend(torch.device("cpu"), dtype)
    return lambda dtype: CpuBackend(dtype, threads=2, instruction_set=request.param.removeprefix("cpu-"))


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def ops(request, make_backend):
    return make_backend(request.param)


@pytest.fixture
def exact_ops(make_backend):
    return make_backend(torch.float32)
