"""Graphs on the cpu back end."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from text_generation_kernels.backend import Chunk
from text_generation_kernels.cpu.backend import CpuBackend
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.model_loader.load import load_model
from text_generation_server.shard import kv_cache
from text_generation_server.shard.logits import Logits
from text_generation_server.shard.model_runner import ModelRunner
from tiny_models import write_deepseek, write_deepseek_v4, write_deepseek_v32


class WithoutTorch(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        pytest.fail(f"the step called torch's {func.__name__}")


@pytest.mark.parametrize("write", [write_deepseek, write_deepseek_v32, write_deepseek_v4])
def test_a_decoding_step_on_a_cpu_is_native_throughout(tmp_path, write):
    ops = CpuBackend(torch.bfloat16, threads=1)
    model = load_model(write(tmp_path), ops, Ranks(), None).model
    runner = ModelRunner(model, ops, kv_cache.allocate(model, ops, 2))
    runner.capture_graphs([2])
    with WithoutTorch():
        (logits,) = runner.execute([Chunk(0, 1, [0]), Chunk(0, 1, [1])], [5, 6], [0, 1]).logits
    assert logits.tensor.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_host_sees_the_logits_of_the_latest_replay(dtype):
    logits = Logits(torch.zeros(1, 3, dtype=dtype), is_static=True)
    assert logits.on_host()[0].tolist() == [0, 0, 0]
    logits.tensor.fill_(2)
    assert logits.on_host()[0].tolist() == [2, 2, 2]
