"""The quantisation config is found wherever its writers put it, and is trusted only where the tensors are ambiguous."""

import pytest
import torch

from stored_formats import (
    CHANNEL,
    FORMATS,
    awq,
    compressed,
    fp8,
    gptq,
    lightcompress,
    method,
    nvfp4,
    packed_integers,
    plain_integers,
    unquantized,
)
from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.quant_config import (
    METHOD_FAMILIES,
    Quantize,
    check_quantize_flag_against_method,
    read_quantization_config,
)
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.declared.methods import PARSERS, parse_schemes

# 288 inputs make three groups of 96 or of 128, so only the config can tell.
SHAPE = 160, 288


def schemes_of(config):
    return parse_schemes(read_quantization_config(Config(config), None))


def test_every_supported_method_has_a_parser():
    assert PARSERS.keys() == METHOD_FAMILIES.keys()


@pytest.mark.parametrize("name", [name for name in FORMATS if FORMATS[name].config])
def test_the_launcher_accepts_every_quantize_value_that_the_loader_does(store, random, name):
    write, config = FORMATS[name]
    tensors, _ = write(SHAPE, random)
    quantization = read_quantization_config(Config(config), None)
    for alias in store(tensors, config, SHAPE).format.aliases:
        check_quantize_flag_against_method(Quantize(alias), quantization.method, name)


@pytest.mark.parametrize(
    "config", [{}, method("gptq", bits=4, group_size=96)], ids=["alone", "beside a config that lost the convention"]
)
def test_the_side_file_of_gptq(store, random, config):
    tensors, weights = gptq(SHAPE, random, 4, 96, v2=True, with_index=False)
    side = {"quantize_config.json": {"bits": 4, "group_size": 96, "checkpoint_format": "gptq_v2"}}
    store(tensors, config, SHAPE, side).assert_holds(weights)


def test_the_side_file_of_old_awq(store, random):
    tensors, weights = awq(SHAPE, random, 96)
    side = {"quant_config.json": {"w_bit": 4, "q_group_size": 96, "version": "GEMM"}}
    store(tensors, {}, SHAPE, side).assert_holds(weights)


def test_the_side_file_of_modelopt(store, random):
    tensors, weights = nvfp4(SHAPE, random, modelopt=True)

    def side(algorithm):
        return {"hf_quant_config.json": {"producer": {}, "quantization": {"quant_algo": algorithm}}}

    store(tensors, {}, SHAPE, side("NVFP4")).assert_holds(weights)
    with pytest.raises(StartupError, match=r"^hf_quant_config.json: quantization.quant_algo \('W4A8_AWQ'\)"):
        store(tensors, {}, SHAPE, side("W4A8_AWQ"))


def test_compression_config_outranks_an_inherited_quantization_config(store, random):
    tensors, weights = fp8(SHAPE, random, (128, 128), "weight_scale_inv")
    config = method("fp8", weight_block_size=[96, 96]) | lightcompress("float-quantized", "float", 8, "channel")
    store(tensors, config, SHAPE).assert_holds(weights)


def test_undeclared_blocks_are_taken_to_be_square(store, random):
    tensors, weights = fp8(SHAPE, random, (64, 64), "weight_scale_inv")
    store(tensors, lightcompress("float-quantized", "float", 8, "channel"), SHAPE).assert_holds(weights)


def test_a_group_size_that_could_be_two_things_is_not_guessed(store, random):
    tensors, _ = awq(SHAPE, random, 96)
    with pytest.raises(StartupError, match=r"layer.scales has shape \[3, 160\], which fits no known grouping"):
        store(tensors, {}, SHAPE)


@pytest.mark.parametrize("name", ["gptq int3 act-order", "gptq int8 act-order", "ct int3 asymmetric", "awq"])
@pytest.mark.parametrize("other", ["gptq without an index", "ct int4", "fp8 blocks"])
def test_tensors_outrank_a_wrong_method_width_and_group_size(store, random, name, other):
    tensors, weights = FORMATS[name].write(SHAPE, random)
    store(tensors, FORMATS[other].config, SHAPE).assert_holds(weights)


@pytest.mark.parametrize(
    ("name", "other"), [("light int8 packed", "ct int4 act-order"), ("ct int4", "gptq int4 act-order")]
)
def test_a_layer_need_not_have_the_tensors_that_another_scheme_requires(store, random, name, other):
    tensors, weights = FORMATS[name].write(SHAPE, random)
    store(tensors, FORMATS[other].config, SHAPE).assert_holds(weights)


def test_the_group_index_outranks_the_config(store, random):
    tensors, weights = gptq(SHAPE, random, 4, 128, shuffled=True)
    store(tensors, method("gptq", group_size=32, desc_act=False), SHAPE).assert_holds(weights)


def test_the_first_dynamic_rule_that_matches_from_the_start_wins():
    dynamic = {"-:.*gate$": {}, "mlp": {"bits": 2}, r"+:.*\.up": {"group_size": 96}, ".*mlp": {"bits": 8}}
    schemes = schemes_of(method("gptq", bits=3, group_size=32, dynamic=dynamic))
    found = [(scheme.bits, scheme.group_size) for scheme in map(schemes, ["0.mlp.up", "0.mlp.gate_proj", "0.attn.q"])]
    assert found == [(3, 96), (8, 32), (3, 32)]


@pytest.mark.parametrize("order", [1, -1])
def test_targets_match_by_name_then_pattern_then_class_in_any_order(order):
    targets = [("Linear", 2), ("re:.*mlp", 3), ("re:.*down", 4), ("0.mlp.down", 5), ("re:attn", 6)][::order]
    groups = {target: {"targets": [target], "weights": {"num_bits": bits}} for target, bits in targets}
    config = method("compressed-tensors", config_groups=groups, ignore=["0.mlp.gate", "re:.*head"])
    schemes = schemes_of(config)
    expected = {
        "0.mlp.down": 5,
        "1.mlp.down": 4,
        "0.mlp.gate_proj": 3,
        "0.attn.q": 2,
        "0.mlp.gate": None,
        "lm_head": None,
        "model.embed_tokens": None,
    }
    assert {layer: schemes(layer).bits for layer in expected} == expected


@pytest.mark.parametrize(("straddle", "version"), [(False, None), (False, "0.20.1"), (True, "0.13.0")])
def test_the_width_of_the_tensor_tells_the_two_packings_apart(store, random, straddle, version):
    tensors, weights = packed_integers(SHAPE, random, 3, (1, 32), symmetric=False, straddle=straddle)
    store(tensors, compressed("pack-quantized", "int", 3, "group", version, group_size=32), SHAPE).assert_holds(weights)


def test_zero_points_that_early_releases_left_unpacked(store, random):
    state = random.get_state()
    packed, weights = packed_integers(SHAPE, random, 4, (1, 32), symmetric=False)
    plain, _ = plain_integers(SHAPE, random.set_state(state), 4, (1, 32), symmetric=False)
    tensors = packed | {"weight_zero_point": plain["weight_zero_point"]}
    store(tensors, FORMATS["ct int4"].config, SHAPE).assert_holds(weights)


def test_fp8_with_zero_points_that_are_zero(store, random):
    tensors, weights = fp8(SHAPE, random, CHANNEL)
    tensors["weight_zero_point"] = torch.zeros(160, 1).to(torch.float8_e4m3fn)
    store(tensors, {}, SHAPE).assert_holds(weights)


def test_the_dense_format_of_compressed_tensors_is_not_scaled(store, random):
    tensors, weights = unquantized(SHAPE, random)
    layer = store(tensors | {"weight_scale": torch.rand(160, 1)}, compressed("dense", "int", 8, "channel"), SHAPE)
    assert (layer.format.tensors, layer.format.aliases) == (("layer.weight", "layer.weight_scale"), ())
    layer.assert_holds(weights)


def test_a_note_of_sparsity_on_densely_stored_weights_changes_nothing(store, random):
    tensors, weights = plain_integers(SHAPE, random, 8, CHANNEL)
    config = compressed("int-quantized", "int", 8, "channel")
    note = {"format": "dense", "global_sparsity": 1.25, "sparsity_structure": "unstructured"}
    config["quantization_config"]["sparsity_config"] = note
    store(tensors, config, SHAPE).assert_holds(weights)
