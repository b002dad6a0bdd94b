"""Ordinary GPTQ and AWQ tensors load under the other names that configs give them, AutoRound's among them."""

import pytest

from stored_formats import awq, gptq, method
from text_generation_server.system.errors import StartupError

# 288 inputs make three groups of 96 or of 128, so only the config can tell.
SHAPE = 160, 288


def auto_round(**settings):
    return method("auto-round", **{"bits": 4, "group_size": 96, "data_type": "int"} | settings)


@pytest.mark.parametrize(
    "config",
    [
        method("awq_marlin", bits=4, group_size=96, version="gemm"),
        auto_round(packing_format="auto_round:auto_awq"),
        auto_round(version="gemm"),
        method("intel/auto-round", bits=4, group_size=96, backend="auto_round:awq"),
    ],
)
def test_awq_tensors(store, random, config):
    tensors, weights = awq(SHAPE, random, 96)
    store(tensors, config, SHAPE).assert_holds(weights)


@pytest.mark.parametrize(
    ("config", "v2"),
    [
        (method("gptq_marlin", bits=4, group_size=96), False),
        (method("gptq_marlin", bits=4, group_size=96, checkpoint_format="gptq_v2"), True),
        (auto_round(), False),
        (auto_round(backend="auto"), False),
        (auto_round(checkpoint_format="gptq"), False),
        (auto_round(checkpoint_format="gptq_v2"), True),
        (auto_round(packing_format="auto_round:auto_gptq"), False),
        (auto_round(packing_format="auto_round"), True),
        (auto_round(packing_format="auto_round:gptqmodel"), True),
        (method("intel/auto-round", bits=4, group_size=96, backend="auto_round:gptq:exllamav2"), False),
        (method("intel/auto-round", bits=4, group_size=96, backend="auto_round:exllamav2"), True),
    ],
)
def test_gptq_tensors_with_either_convention_for_zero_points(store, random, config, v2):
    tensors, weights = gptq(SHAPE, random, 4, 96, v2=v2, with_index=False)
    store(tensors, config, SHAPE).assert_holds(weights)


@pytest.mark.parametrize("key", ["layer", ".*aye.*"])
def test_extra_config_overrides_one_layer(store, random, key):
    tensors, weights = gptq(SHAPE, random, 8, 96, v2=True, with_index=False)
    extra = {"lm_head": {"bits": 16, "data_type": "float"}, key: {"bits": 8, "group_size": 96}}
    config = auto_round(group_size=128, packing_format="auto_round", extra_config=extra)
    store(tensors, config, SHAPE).assert_holds(weights)


@pytest.mark.parametrize(
    ("config", "setting"),
    [
        (auto_round(packing_format="auto_round:mlx"), "packing_format"),
        (auto_round(checkpoint_format="marlin"), "checkpoint_format"),
        (auto_round(version="gemv"), "version"),
        (auto_round(data_type="mx_fp"), "data_type"),
        (auto_round(rotation_config={"block_size": 32}), "rotation_config"),
        (auto_round(extra_config={"layer": {"bits": 5}}), "extra_config.layer.bits"),
        (method("gptq_marlin", checkpoint_format="marlin"), "checkpoint_format"),
        (method("awq_marlin", version="marlin"), "version"),
    ],
)
def test_a_variant_whose_tensors_mean_something_else_is_refused(store, random, config, setting):
    tensors, _ = gptq(SHAPE, random, 4, 96)
    with pytest.raises(StartupError, match=f"quantization_config.{setting} .* is not supported"):
        store(tensors, config, SHAPE)
