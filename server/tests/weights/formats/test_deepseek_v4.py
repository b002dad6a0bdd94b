"""DeepSeek-V4 and V3.2 as they are published, and as other tools export them."""

import json
import re
from itertools import cycle

import pytest
import torch

from local_ranks import logprobs_on_ranks
from local_shard import LocalShard
from oracle import Oracle, random_ids
from stored_formats import FORMATS, is_projection, method, projections, write_published_v4_twins, write_twins
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.model_loader.dry_run import dry_run_model
from text_generation_server.model_loader.source import ModelSource
from text_generation_server.system.errors import StartupError
from tiny_models import edit_config, read_tensors, write_deepseek_v4, write_deepseek_v32, write_tensors

# The prompt is longer than the largest compression ratio, so every kind of compressed entry is read.
IDS = random_ids(140)


def assert_logprobs(stored, expected):
    for backend in ("reference", "cpu"):
        assert LocalShard(stored, backend).logprobs(IDS) == pytest.approx(expected, abs=1e-3), backend


def mixed_twins(source, scratch):
    names = ["gptq int4 act-order", "exl2", "awq", "modelopt nvfp4", "fbgemm", "ct int8 asymmetric", "v4 mxfp8"]
    writers = cycle(FORMATS[name].write for name in names)
    return write_twins(
        source, scratch, FORMATS["fp8 blocks"].config, lambda name: is_projection(name) and next(writers)
    )


def test_as_published(tmp_path):
    stored, dequantized = write_published_v4_twins(write_deepseek_v4(tmp_path / "source"), tmp_path)
    assert_logprobs(stored, Oracle(dequantized).logprobs(IDS))
    assert LocalShard(stored, quantize="fp8").logprobs(IDS) == LocalShard(stored).logprobs(IDS)


def test_v32_as_published(tmp_path):
    write, config = FORMATS["fp8 ue8m0"]
    stored, dequantized = write_twins(write_deepseek_v32(tmp_path / "source"), tmp_path, config, projections(write))
    assert_logprobs(stored, Oracle(dequantized).logprobs(IDS))


@pytest.mark.parametrize("in_config", [True, False], ids=["declared in config.json", "in its side file"])
def test_modelopt_nvfp4_with_wo_a_left_alone(tmp_path, in_config):
    def writer_for(layer):
        return is_projection(layer) and "wo_a" not in layer and FORMATS["modelopt nvfp4"].write

    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["*wo_a*", "head"]}
    config = method("modelopt", **settings) if in_config else {}
    stored, dequantized = write_twins(write_deepseek_v4(tmp_path / "source"), tmp_path, config, writer_for)
    (stored / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert_logprobs(stored, Oracle(dequantized).logprobs(IDS))


@pytest.mark.parametrize("name", ["modelopt nvfp4", "fp8 blocks", "ct int4"])
def test_a_quantized_export_with_the_names_of_transformers(tmp_path, name):
    """Quantisation tools split transformers' fused experts, and keep its other names."""
    source = write_deepseek_v4(tmp_path / "source")
    oracle = Oracle(source)
    oracle.model.config.save_pretrained(source)
    views = {}
    for key, tensor in oracle.model.state_dict().items():
        parent, _, last = key.rpartition(".")
        if tensor.dim() < 3:
            views[key] = tensor
            continue
        parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}[last]
        for expert, matrices in enumerate(tensor):
            pieces = zip(parts, matrices.chunk(len(parts)), strict=True)
            views |= {f"{parent}.{expert}.{part}.weight": piece for part, piece in pieces}
    assert "model.layers.0.self_attn.o_a_proj.weight" in views
    write_tensors(source, views)

    write, config = FORMATS[name]
    stored, dequantized = write_twins(
        source, tmp_path, config, lambda layer: is_projection(layer) and "o_a_proj" not in layer and write
    )
    for key, tensor in read_tensors(dequantized).items():
        views[key].copy_(tensor)
    assert_logprobs(stored, oracle.logprobs(IDS))


def test_any_formats_on_unequal_shards(tmp_path):
    """Two shards divide three `o_groups`, and cut through blocks of scales."""
    v4 = write_deepseek_v4(tmp_path / "v4")
    v32 = write_deepseek_v32(tmp_path / "v32", hidden_size=160, q_lora_rank=64, moe_intermediate_size=96)
    folders = [write_published_v4_twins(v4, tmp_path / "published")]
    folders += [mixed_twins(source, tmp_path / f"mixed-{source.name}") for source in (v4, v32)]
    scored = logprobs_on_ranks(2, [(stored, "cpu", IDS) for stored, _ in folders])
    for logprobs, (_, dequantized) in zip(scored, folders, strict=True):
        assert logprobs == pytest.approx(Oracle(dequantized).logprobs(IDS), abs=1e-3)


def test_more_shards_than_groups_are_refused(tmp_path):
    with pytest.raises(StartupError, match="--num-shard 4 is more than the model's 3 o_groups"):
        dry_run_model(ModelSource.open(write_deepseek_v4(tmp_path)), Ranks(0, 4))


@pytest.mark.parametrize("expert", [-1, 6])
def test_a_hash_table_that_names_no_expert_is_refused(tmp_path, expert):
    tensors = read_tensors(write_deepseek_v4(tmp_path))
    tensors["layers.0.ffn.gate.tid2eid"][7, 1] = expert
    write_tensors(tmp_path, tensors)
    with pytest.raises(StartupError, match=r"layers\.0\.ffn\.gate\.tid2eid names an expert that is not among the 6"):
        LocalShard(tmp_path)


def test_settings_that_are_left_out_are_as_in_transformers(tmp_path):
    file = write_deepseek_v4(tmp_path, num_hash_layers=3) / "config.json"
    left_out = ("n_shared_experts", "swiglu_limit", "num_hash_layers", "compress_rope_theta")
    config = json.loads(file.read_text())
    file.write_text(json.dumps({name: config[name] for name in config if name not in left_out}))
    assert_logprobs(tmp_path, Oracle(tmp_path).logprobs(IDS))


def test_a_hash_table_may_name_an_expert_twice(tmp_path):
    """An untrained table does so, because transformers initialises it to zeros."""
    tensors = read_tensors(write_deepseek_v4(tmp_path))
    tensors["layers.0.ffn.gate.tid2eid"] //= 4
    write_tensors(tmp_path, tensors)
    assert_logprobs(tmp_path, Oracle(tmp_path).logprobs(IDS))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"compress_ratios": [4, 0]}, "compress_ratios"),
        ({"compress_ratios": [4, 0, 4, 4]}, "layers.2.attn.compressor.wkv.weight has shape [96, 160]"),
        ({"compress_ratios": [4, 0, 0, 4]}, "no use for tensor layers.2.attn.compressor"),
        ({"num_hash_layers": 2}, "no tensor layers.1.ffn.gate.tid2eid"),
        ({"o_groups": 4}, "must divide num_attention_heads"),
        ({"num_key_value_heads": 2}, "num_key_value_heads"),
        ({"sliding_window": 0}, "sliding_window"),
        ({"hc_mult": 3}, "layers.0.hc_attn_fn has shape [24, 640]"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, settings, message):
    edit_config(write_deepseek_v4(tmp_path), **settings)
    with pytest.raises(StartupError, match=re.escape(message)):
        dry_run_model(ModelSource.open(tmp_path), Ranks())


def test_a_tensor_under_both_its_names_is_refused(tmp_path):
    tensors = read_tensors(write_deepseek_v4(tmp_path))
    write_tensors(tmp_path, tensors | {"model.embed_tokens.weight": torch.zeros_like(tensors["embed.weight"])})
    with pytest.raises(StartupError, match=r"no use for tensor (model\.embed_tokens|embed)\.weight"):
        LocalShard(tmp_path)
