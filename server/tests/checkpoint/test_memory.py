"""The estimate of a model's memory."""

import pytest
import torch

from text_generation_server.checkpoint.memory import (
    BITS_PER_WEIGHT,
    groups_from_file_size,
    kv_cache_budget,
    weight_bytes,
)
from text_generation_server.checkpoint.quant_config import LOAD_TIME_VALUES, Quantize
from text_generation_server.weights.quantize.blocks import LOAD_TIME_QUANTIZERS

MIB = 1 << 20


def test_every_load_time_value_has_a_quantizer_and_a_width():
    assert set(LOAD_TIME_VALUES) == LOAD_TIME_QUANTIZERS.keys() == BITS_PER_WEIGHT.keys()


@pytest.mark.parametrize("quantize", LOAD_TIME_VALUES)
def test_the_bits_per_weight_are_those_of_the_quantizer(quantize):
    weight = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    quantized = LOAD_TIME_QUANTIZERS[quantize].quantize(weight)
    # A layout gives each code a byte, whereas a back end packs it into the bits that its values need.
    num_distinct_codes = len(quantized.codes.view(torch.uint8).unique())
    code_bits = (num_distinct_codes - 1).bit_length()
    scale_bits = 8 * quantized.scales.values.nbytes / weight.numel()
    assert BITS_PER_WEIGHT[quantize] == pytest.approx(code_bits + scale_bits, abs=0.005)


@pytest.mark.parametrize(
    ("dtype", "is_tied", "embedding_bytes", "linear_weights"),
    [("bfloat16", False, 320, 1280), ("float32", False, 640, 480), ("", True, 320, 1440)],
)
def test_memory_when_quantized_while_loading(dtype, is_tied, embedding_bytes, linear_weights):
    groups = groups_from_file_size(3200, dtype, vocab_size=16, hidden_size=10, tie_word_embeddings=is_tied)
    # The output head has 160 int8 codes, and a two-byte scale for every 32.
    vocabulary_bytes = embedding_bytes + 170
    assert weight_bytes(groups) == 3200
    assert weight_bytes(groups, Quantize.FP8) == vocabulary_bytes + linear_weights
    assert weight_bytes(groups, Quantize.INT8) == vocabulary_bytes + linear_weights * 34 / 32
    assert weight_bytes(groups, Quantize.INT4) == vocabulary_bytes + linear_weights * 18 / 32


def test_a_config_cannot_imply_more_weights_than_the_files_hold():
    groups = groups_from_file_size(3200, "bfloat16", vocab_size=1000, hidden_size=1000, tie_word_embeddings=False)
    assert weight_bytes(groups) == 3200


@pytest.mark.parametrize(("free_mib", "left_mib"), [(4096, 4096 - 768 - 128), (1000, 500)])
def test_a_step_keeps_its_estimate_or_half_of_the_free_memory(free_mib, left_mib):
    budget = kv_cache_budget(free_mib * MIB, max_batch_prefill_tokens=1024, hidden_size=1024)
    assert budget == pytest.approx(0.9 * left_mib * MIB, abs=1)
