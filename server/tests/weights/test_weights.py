"""Loaders give each rank exactly its shard of a matrix, and a bad checkpoint is refused by name."""

import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings, strategies
from safetensors.torch import save_file

from local_shard import LocalShard
from oracle import fp8_blocks, write_fp8_twins
from text_generation_server.checkpoint.safetensors_headers import read_headers
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.layers.sharding import TooManyRanksError, shard_heads
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.declared.scheme import LayerScheme
from text_generation_server.weights.fp8 import Fp8Loader
from text_generation_server.weights.loader import Weights
from text_generation_server.weights.quantize.blocks import FP8_BLOCKS, INT8_GROUPS
from text_generation_server.weights.quantize.loader import QuantizingLoader
from text_generation_server.weights.tensors import Tensors
from text_generation_server.weights.unquantized import UnquantizedLoader
from tiny_models import edit_config, read_tensors, write_deepseek, write_llama, write_tensors

sizes = strategies.integers(10, 400)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(shape=strategies.tuples(sizes, sizes), world_size=strategies.integers(1, 5))
def test_the_shards_make_up_the_whole(shape, world_size):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    codes, scales, rounded = fp8_blocks(weight)
    cases = [
        ("plain", UnquantizedLoader(), weight),
        ("fp8", Fp8Loader(LayerScheme(block=(128, 128))), rounded),
        ("plain", QuantizingLoader(UnquantizedLoader(), FP8_BLOCKS), rounded),
    ]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "model.safetensors"
        save_file({"plain.weight": weight, "fp8.weight": codes, "fp8.weight_scale_inv": scales}, file)
        tensors = Tensors(read_headers([file]))
        by_rank = [Weights(tensors, Ranks(rank, world_size)) for rank in range(world_size)]
        for name, loader, whole in cases:
            assert torch.equal(loader.get_weights(by_rank[-1], name, shape).dequantize(), whole)

            column_shards = [loader.get_weights_col(weights, name, shape).dequantize() for weights in by_rank]
            assert torch.equal(torch.cat(column_shards), whole)

            row_shards = [loader.get_weights_row(weights, name, shape).dequantize() for weights in by_rank]
            assert torch.equal(torch.cat(row_shards, 1), whole)

            multi = [loader.get_multi_weights_col(weights, [name] * 2, [shape] * 2) for weights in by_rank]
            packed = [loader.get_weights_col_packed(weights, name, shape, [shape[0] - 5, 5]) for weights in by_rank]
            for shards, expected in ((multi, torch.cat([whole, whole])), (packed, whole)):
                parts = [shard.parts[index].dequantize() for index in (0, 1) for shard in shards]
                assert torch.equal(torch.cat(parts), expected)


@pytest.mark.parametrize(("num_heads", "num_kv_heads"), [(9, 3), (8, 1), (6, 2), (5, 5)])
def test_any_world_size_up_to_the_heads_covers_each_head_once(num_heads, num_kv_heads):
    for world_size in range(1, num_heads + 1):
        shards = [shard_heads(Ranks(rank, world_size), num_heads, num_kv_heads) for rank in range(world_size)]
        assert [head for shard in shards for head in shard.heads] == list(range(num_heads))
        for shard in shards:
            assert len(shard.kv_heads) > 0
            assert sorted({head * num_kv_heads // num_heads for head in shard.heads}) == list(shard.kv_heads)
    with pytest.raises(TooManyRanksError, match=f"the model's {num_heads} attention heads"):
        shard_heads(Ranks(0, num_heads + 1), num_heads, num_kv_heads)


def test_more_ranks_than_heads_are_refused_by_flag(tmp_path):
    folder = write_llama(tmp_path, num_attention_heads=4, num_key_value_heads=4)
    with pytest.raises(StartupError, match=r"^--num-shard 5 is more than the model's 4 attention heads$"):
        LocalShard(folder, ranks=Ranks(0, 5))


@pytest.mark.parametrize(("quantizer", "step"), [(FP8_BLOCKS, 32 / 448), (INT8_GROUPS, (1 + 2**-8) / 127)])
def test_quantizing_rounds_to_the_nearest_code_and_keeps_zeros(quantizer, step):
    weight = torch.rand(700, 1000, generator=torch.Generator().manual_seed(0)) * 2 - 1
    weight[:128, :128] = 0
    rounded = quantizer.quantize(weight.clone()).dequantize()
    assert (rounded - weight).abs().max() <= step / 2 + 1e-6
    assert not rounded[:128, :128].any()


LAYER = "model.layers.1.self_attn.o_proj"
FAULTY_TENSORS = {
    "missing": ({f"{LAYER}.weight": None}, f"has no tensor {LAYER}.weight"),
    "no scale": ({f"{LAYER}.weight_scale_inv": None}, f"has no scale.*{LAYER}.weight_scale_inv"),
    "scale shape": ({f"{LAYER}.weight_scale_inv": torch.ones(1, 4)}, r"weight_scale_inv has shape \[1, 4\].*\[2, 4\]"),
    "shape": ({"model.norm.weight": torch.ones(3)}, r"model.norm.weight has shape \[3\]"),
    "type": ({f"{LAYER}.weight": torch.ones(168, 512, dtype=torch.int16)}, f"{LAYER}.weight is I16"),
    "unknown": ({f"{LAYER}.lora_A": torch.ones(1)}, f"no use for tensor {LAYER}.lora_A"),
}


@pytest.mark.parametrize(("changes", "message"), FAULTY_TENSORS.values(), ids=FAULTY_TENSORS)
def test_a_faulty_tensor_is_named(tmp_path, changes, message):
    folder, _ = write_fp8_twins(write_deepseek(tmp_path / "source"), tmp_path / "fp8", tmp_path / "f32")
    write_tensors(
        folder, {name: tensor for name, tensor in (read_tensors(folder) | changes).items() if tensor is not None}
    )
    with pytest.raises(StartupError, match=message):
        LocalShard(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"vocab_size": "301"}, r"vocab_size \('301'\) must be an integer"),
        ({"hidden_act": "gelu"}, "hidden_act .* is not supported"),
        ({"rope_scaling": {"type": "mrope"}}, "rope_scaling.type .* is not supported"),
        ({"rope_theta": 1}, "rope_theta .* must be above 1"),
        ({"topk_method": "sinkhorn"}, "topk_method .* is not supported"),
        ({"n_group": 3}, "n_group .* must divide"),
        ({"num_experts_per_tok": 5}, "num_experts_per_tok .* more than the 4"),
        ({"num_hidden_layers": 2}, "no use for tensor model.layers.2"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method .*hqq.* is not supported"),
    ],
)
def test_a_faulty_setting_is_named(tmp_path, changes, message):
    edit_config(write_deepseek(tmp_path), **changes)
    with pytest.raises(StartupError, match=message):
        LocalShard(tmp_path)


@pytest.mark.parametrize("end", [0, 4, 100, -1])
def test_a_truncated_file_is_named(tmp_path, end):
    file = write_llama(tmp_path) / "model-00002-of-00002.safetensors"
    file.write_bytes(file.read_bytes()[:end])
    with pytest.raises(StartupError, match=f"{file.name} is cut off"):
        LocalShard(tmp_path)


def test_a_git_lfs_pointer_is_explained(tmp_path):
    (write_llama(tmp_path) / "model-00002-of-00002.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1"
    )
    with pytest.raises(StartupError, match="git lfs pull"):
        LocalShard(tmp_path)


def test_a_tied_matrix_may_be_saved_under_the_name_of_the_head(tmp_path):
    expected = LocalShard(write_llama(tmp_path, tie_word_embeddings=True)).logprobs([5, 6, 7])
    tensors = read_tensors(tmp_path)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    write_tensors(tmp_path, tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(20)})
    assert LocalShard(tmp_path).logprobs([5, 6, 7]) == expected
