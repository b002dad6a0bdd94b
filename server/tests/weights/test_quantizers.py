"""The block quantisers, and quantising while loading."""

from functools import partial

import pytest
import torch

from local_shard import LocalShard
from text_generation_kernels.cpu.backend import CpuBackend, instruction_sets
from text_generation_kernels.layouts import FLOAT_VALUES
from text_generation_server.checkpoint.safetensors_headers import read_headers
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.quantize import blocks
from text_generation_server.weights.quantize.loader import QuantizingLoader
from text_generation_server.weights.quantize.rounding import power_of_two_scale, to_fp4
from text_generation_server.weights.tensors import Tensors
from text_generation_server.weights.unquantized import UnquantizedLoader
from tiny_models import read_tensors, write_llama, write_tensors

# The relative RMS error that each quantiser's codes allow on normally distributed weights.
MAX_ERRORS = {
    "FP8_BLOCKS": 0.027,
    "FP8_ROWS": 0.027,
    "MXFP8": 0.027,
    "INT8_GROUPS": 0.006,
    "INT8_ROWS": 0.009,
    "INT4_GROUPS": 0.085,
    "MXFP4": 0.113,
    "NVFP4": 0.096,
}


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("name", "max_error"), MAX_ERRORS.items())
def test_error_on_a_ragged_matrix_with_a_block_of_zeros(name, max_error):
    weight = normal(700, 1000)
    weight[:128] = 0
    original = weight.clone()
    rounded = getattr(blocks, name).quantize(weight).dequantize()
    assert torch.equal(weight, original)
    assert (rounded - weight).norm() / weight.norm() < max_error
    assert not rounded[:128].any()


def test_fp4_takes_the_nearest_value_and_the_even_code_on_a_tie():
    x, values = normal(10_000) * 4, FLOAT_VALUES["e2m1"]
    assert torch.equal((values[to_fp4(x.clone()).int()] - x).abs(), (values - x[:, None]).abs().amin(1))
    assert to_fp4(torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -5])).tolist() == [0, 2, 2, 4, 4, 6, 6, 14]


def test_a_power_of_two_is_the_smallest_that_does_not_clip():
    peaks = torch.tensor([448, 448.01, -224, 225]).view(4, 1, 1, 1)
    assert power_of_two_scale(448)(peaks).flatten().tolist() == [1, 2, 0.5, 1]


@pytest.mark.parametrize("name", blocks.LOAD_TIME_QUANTIZERS)
def test_any_shard_quantized_at_load_has_the_weights_of_the_whole_matrix(tmp_path, name):
    write_tensors(tmp_path, {"layer.weight": normal(200, 300).bfloat16(), "other": torch.zeros(1)})
    tensors = Tensors(read_headers(tmp_path.glob("*.safetensors")))
    loader = QuantizingLoader(UnquantizedLoader(), blocks.LOAD_TIME_QUANTIZERS[name])
    whole = loader.read(tensors, "layer", (200, 300), range(200), range(300)).dequantize()
    for top, left, right in [(0, 0, 7), (67, 100, 200), (129, 289, 300)]:
        part = loader.read(tensors, "layer", (200, 300), range(top, 200), range(left, right))
        assert torch.equal(part.dequantize(), whole[top:, left:right])


def test_a_nan_stops_the_load(tmp_path):
    tensors, name = read_tensors(write_llama(tmp_path)), "model.layers.1.mlp.up_proj.weight"
    tensors[name][5, 5] = torch.nan
    write_tensors(tmp_path, tensors)
    with pytest.raises(StartupError, match=f"{name} holds NaN"):
        LocalShard(tmp_path, quantize="int4")


@pytest.mark.parametrize("name", blocks.LOAD_TIME_QUANTIZERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_native_quantizers_give_the_same_codes_and_scales(name, dtype):
    torch.manual_seed(0)
    quantizer = blocks.LOAD_TIME_QUANTIZERS[name]
    # The rows have many sizes, from subnormal up, and the last blocks are partial.
    weight = torch.randn(300, 333) * torch.logspace(-42 if dtype != torch.float16 else -8, 3, 300)[:, None]
    weight[5], weight[256:, :128] = 0, 0
    # These are ties, between codes and between the two signs of a group's extreme.
    weight[140] = torch.arange(333) % 33 / 2 - 8
    weight = weight.to(dtype)
    expected = quantizer.quantize(weight)
    for instruction_set in instruction_sets():
        op = partial(CpuBackend(torch.bfloat16, 2, instruction_set).quantize, name)
        actual = quantizer.quantize_natively(weight, op)
        assert torch.equal(actual.codes, expected.codes)
        assert torch.equal(actual.scales.values, expected.scales.values.float())
        for damage in torch.nan, -torch.inf:
            assert quantizer.quantize_natively(weight.index_fill(1, torch.tensor([332]), damage), op) is None
