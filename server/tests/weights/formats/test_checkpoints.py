"""Whole models in the stored formats compute what transformers computes from their dequantised weights."""

import json
import shutil
from itertools import cycle

import pytest
import torch
from safetensors.torch import save_file

from local_ranks import logprobs_on_ranks
from local_shard import LocalShard
from oracle import Oracle, random_ids
from stored_formats import FORMATS, gptq, method, projections, write_twins
from text_generation_server.system.errors import StartupError
from tiny_models import QWEN3_MOE, V3_ROUTING, read_tensors, write_deepseek, write_llama, write_tensors

IDS = random_ids(24)
FAMILIES = [
    "fp8 blocks",
    "light fp8 tensor called channel",
    "ct int8 asymmetric",
    "ct int4 act-order",
    "ct nvfp4",
    "gptq int3 act-order",
    "awq",
    "exl2",
    "v4 mxfp4",
]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Unquantised models, sized so that two or three shards cut through scale blocks, groups and packed words."""
    sizes = {"hidden_size": 96, "intermediate_size": 384, "num_hidden_layers": 2}
    mla_sizes = {"kv_lora_rank": 64, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 20}
    return {
        "llama": write_llama(tmp_path_factory.mktemp("llama"), **sizes, attention_bias=True),
        "qwen3-moe": write_llama(tmp_path_factory.mktemp("qwen"), **sizes, **QWEN3_MOE),
        "deepseek": write_deepseek(tmp_path_factory.mktemp("deepseek"), **sizes, **mla_sizes, **V3_ROUTING),
    }


def twins(source, scratch, name):
    """Writes `source` in the format `name`, and again with those weights dequantised. Returns both folders."""
    return write_twins(source, scratch, FORMATS[name].config, projections(FORMATS[name].write))


def mixed_twins(source, scratch):
    """Writes twins in which each matrix has a different format from the next, the embedding and the head included."""
    names = ["fbgemm", "exl2", "bf16", "gptq int3 act-order", "modelopt nvfp4", "ct mxfp4", "fp8 blocks"]
    names += ["ct int8 asymmetric", "gptq int8 act-order", "v4 mxfp8", "light int8 packed"]
    writers = cycle(FORMATS[name].write for name in names)
    return write_twins(source, scratch, FORMATS["fp8 blocks"].config, lambda _: next(writers))


def assert_same(stored, dequantized):
    expected = Oracle(dequantized).logprobs(IDS)
    for backend in ("reference", "cpu"):
        assert LocalShard(stored, backend).logprobs(IDS) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("model", ["llama", "deepseek"])
def test_each_family_of_formats(sources, tmp_path, model, name):
    assert_same(*twins(sources[model], tmp_path, name))


@pytest.mark.parametrize("model", ["llama", "qwen3-moe", "deepseek"])
def test_a_mixture_of_formats(sources, tmp_path, model):
    assert_same(*mixed_twins(sources[model], tmp_path))


def test_the_zero_biases_that_autogptq_adds_are_skipped(sources, tmp_path):
    stored, dequantized = twins(sources["llama"], tmp_path, "gptq v2")
    write_tensors(stored, read_tensors(stored) | {"model.layers.0.mlp.down_proj.bias": torch.zeros(96)})
    assert_same(stored, dequantized)


def test_three_shards_match_transformers(sources, tmp_path):
    folders = [mixed_twins(source, tmp_path / model) for model, source in sources.items()]
    folders += [twins(sources["deepseek"], tmp_path / name, name) for name in ("fp8 blocks", "ct int4")]
    folders += [twins(sources["llama"], tmp_path / name, name) for name in ("gptq int4 act-order", "exl2")]
    scored = logprobs_on_ranks(3, [(stored, "cpu", IDS) for stored, _ in folders])
    for logprobs, (_, dequantized) in zip(scored, folders, strict=True):
        assert logprobs == pytest.approx(Oracle(dequantized).logprobs(IDS), abs=1e-3)


@pytest.mark.parametrize("listed", [["up_proj", "mlp.gate", "shared_experts"], []], ids=["by suffix", "not at all"])
def test_a_layer_left_in_bf16_stays_so_however_it_is_listed(sources, tmp_path, listed):
    def writer_for(layer):
        is_unquantized = "_proj" not in layer or layer.endswith("up_proj") or "shared_experts" in layer
        return None if is_unquantized else FORMATS["fp8 blocks"].write

    config = method("fp8", weight_block_size=[128, 128], modules_to_not_convert=listed)
    assert_same(*write_twins(sources["deepseek"], tmp_path, config, writer_for))


@pytest.mark.parametrize("symmetric", [False, True])
def test_both_zero_point_conventions_of_gptq_give_the_same_result(sources, tmp_path, symmetric):
    def logprobs(convention):
        def write(shape, random):
            return gptq(shape, random, 4, 32, symmetric, v2=convention == "gptq_v2")

        config = method("gptq", bits=4, group_size=32, sym=symmetric, checkpoint_format=convention)
        stored, _ = write_twins(sources["llama"], tmp_path / convention, config, projections(write))
        return LocalShard(stored).logprobs(IDS)

    assert logprobs("gptq") == logprobs("gptq_v2")


def test_exl2_as_its_converter_leaves_it(sources, tmp_path):
    """The converter writes output.safetensors, leaves the source's stale index, and pads the head's 301 outputs."""
    write, config = FORMATS["exl2"]
    stored, dequantized = write_twins(sources["llama"], tmp_path, config, lambda name: "embed" not in name and write)
    tensors = read_tensors(stored)
    files = list(stored.glob("*.safetensors"))
    assert tensors["lm_head.q_weight"].shape[1] == 320
    save_file(tensors, stored / "output.safetensors")
    for file in files:
        file.unlink()
    assert_same(stored, dequantized)


def test_scales_for_activations_and_the_cache_change_nothing(sources, tmp_path):
    stored, dequantized = twins(sources["llama"], tmp_path, "fp8 tensor")
    names = ["k_scale", "v_scale", "kv_scale", "q_scale", "k_proj.k_scale", "k_proj.output_scale"]
    names += ["q_proj.input_scale", "q_proj.input_zero_point", "o_proj.activation_scale"]
    extra = {f"model.layers.1.self_attn.{name}": torch.tensor([0.5]) for name in names}
    write_tensors(stored, read_tensors(stored) | extra)
    assert_same(stored, dequantized)


def test_cache_scales_under_layers_that_latent_attention_lacks_change_nothing(sources, tmp_path):
    stored, dequantized = twins(sources["deepseek"], tmp_path, "fp8 tensor")
    names = ["k_proj.k_scale", "v_proj.v_scale", "k_proj.k_bias", "v_proj.v_bias", "k_proj.output_scale"]
    names += ["attn.k_scale", "qkv_proj.v_scale", "kv_b_proj.k_bias", "prob_output_scale"]
    extra = {f"model.layers.1.self_attn.{name}": torch.tensor([0.5]) for name in names}
    write_tensors(stored, read_tensors(stored) | extra)
    assert_same(stored, dequantized)

    write_tensors(stored, read_tensors(stored) | {"model.layers.1.self_attn.k_proj.bias": torch.tensor([0.5])})
    with pytest.raises(StartupError, match=r"has no use for tensor model.layers.1.self_attn.k_proj.bias$"):
        LocalShard(stored)


def test_quantize_may_name_the_stored_format_but_not_another(sources, tmp_path):
    stored, _ = twins(sources["llama"], tmp_path, "awq")
    plain = LocalShard(stored)
    assert plain.quantization == "awq"
    assert LocalShard(stored, quantize="marlin").logprobs(IDS) == plain.logprobs(IDS)
    with pytest.raises(StartupError, match="--quantize gptq contradicts the checkpoint"):
        LocalShard(stored, quantize="gptq")


def test_config_files_as_people_edit_them(sources, tmp_path):
    stored, _ = twins(sources["deepseek"], tmp_path, "fbgemm")
    expected = LocalShard(stored).logprobs(IDS)
    old = json.loads((stored / "config.json").read_text())
    rope = {name: value for name, value in old["rope_scaling"].items() if name != "type"} | {"rope_type": "yarn"}
    new = {name: value for name, value in old.items() if name not in ("rope_scaling", "rope_theta", "torch_dtype")}
    edits = {
        "byte-order mark": (old, {"encoding": "utf-8-sig"}),
        "utf-16": (old, {"encoding": "utf-16"}),
        "crlf": (old, {"newline": "\r\n"}),
        "infinity": (old | method("fbgemm_fp8", activation_scale_ub=float("inf")), {}),
        "rope_type": (old | {"rope_scaling": rope}, {}),
        "new names": (new | {"rope_parameters": rope | {"rope_theta": old["rope_theta"]}, "dtype": "bfloat16"}, {}),
        "null": (old | {"compression_config": None}, {}),
    }
    for name, (config, options) in edits.items():
        folder = shutil.copytree(stored, tmp_path / name)
        (folder / "config.json").write_text(json.dumps(config, indent=2), **options)
        assert LocalShard(folder).logprobs(IDS) == expected, name
