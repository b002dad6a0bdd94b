"""A layer that cannot be loaded exactly is refused, with an error that names the tensor or the config key."""

import re

import pytest
import torch

from stored_formats import FORMATS, compressed, method
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.gptq import skip_zero_biases

SHAPE = 160, 288
# A layer has the same weights with or without these tensors.
OPTIONAL = {"weight_shape", "input_scale", "input_global_scale"}
REPRESENTATIVES = [
    "fp8 blocks",
    "fbgemm",
    "ct int8 asymmetric",
    "ct int4 act-order",
    "ct nvfp4",
    "ct mxfp4",
    "gptq int4 act-order",
    "awq",
    "exl2",
    "modelopt nvfp4",
    "v4 mxfp4",
]


def each_required_tensor(name, random):
    """Returns a layer's tensors, paired with the suffix of each one that the format requires."""
    tensors, _ = FORMATS[name].write(SHAPE, random)
    return [(tensors, suffix) for suffix in tensors if suffix not in OPTIONAL]


@pytest.mark.parametrize("name", REPRESENTATIVES)
def test_a_missing_tensor_is_named(store, random, name):
    for tensors, suffix in each_required_tensor(name, random):
        with pytest.raises(StartupError, match=rf"has no tensor (?=layer\.).*\b{suffix}\b"):
            store({other: tensors[other] for other in tensors if other != suffix}, FORMATS[name].config, SHAPE)


@pytest.mark.parametrize("name", REPRESENTATIVES)
def test_a_wrong_dtype_is_named(store, random, name):
    for tensors, suffix in each_required_tensor(name, random):
        faulty = tensors | {suffix: torch.zeros(tensors[suffix].shape, dtype=torch.bool)}
        with pytest.raises(StartupError, match=f"layer.{suffix} is BOOL"):
            store(faulty, FORMATS[name].config, SHAPE)


def wrong_shapes(shape):
    for axis in range(len(shape)):
        yield [*shape[:axis], shape[axis] + 1, *shape[axis + 1 :]]
    yield [*shape, 2]
    yield [0] * max(len(shape), 1)
    # A scalar is a valid shape for a scale, so it is only tried in place of the larger tensors.
    if shape.numel() > 160:
        yield []


@pytest.mark.parametrize("name", REPRESENTATIVES)
def test_a_wrong_shape_is_refused(store, random, name):
    for tensors, suffix in each_required_tensor(name, random):
        for wrong in wrong_shapes(tensors[suffix].shape):
            faulty = tensors | {suffix: torch.zeros(wrong).to(tensors[suffix].dtype)}
            with pytest.raises(StartupError, match=r"Tensor layer\.\w+ (has shape|does not fit)"):
                store(faulty, FORMATS[name].config, SHAPE).read()


def test_a_bias_that_the_model_lacks_must_be_zero(store, random):
    write, config = FORMATS["gptq v2"]
    tensors, _ = write(SHAPE, random)
    with_zero_bias = store(tensors | {"bias": torch.zeros(160)}, config, SHAPE).tensors
    skip_zero_biases(with_zero_bias)
    assert "layer.bias" not in with_zero_bias.unused
    with pytest.raises(StartupError, match=r"layer\.bias is not all zeros"):
        skip_zero_biases(store(tensors | {"bias": torch.ones(160)}, config, SHAPE).tensors)


def put(index, value):
    """Returns a function that copies a tensor and sets one of its elements."""

    def change(tensor):
        changed = tensor.clone()
        changed.view(-1)[index] = value
        return changed

    return change


@pytest.mark.parametrize(
    ("name", "suffix", "change", "reason"),
    [
        ("gptq int4 act-order", "g_idx", put(7, 9), "names group 9, but the layer's groups are 0 to 8"),
        ("ct int4 act-order", "weight_g_idx", put(7, -1), "names group -1"),
        ("ct int4", "weight_shape", put(1, 256), "holds [160, 256], but config.json implies [160, 288]"),
        ("light int4 unpacked", "weight", put(3, 300), "holds values that do not fit in 8 bits"),
        ("exl2", "q_invperm", lambda permutation: put(0, permutation[1])(permutation), "is not a permutation"),
        ("exl2", "q_invperm", put(0, 288), "is not a permutation"),
        ("exl2", "q_groups", put(0, 7), "gives group 0 a width of 7 bits"),
        ("exl2", "q_groups", put(1, 1), "starts its first group at row 1"),
        ("exl2", "q_groups", put(3, 0), "does not fit"),
        ("exl2", "q_groups", put(3, -1), "does not fit"),
        ("exl2", "q_scale_max", put(0, torch.inf), "gives a scale that is infinite"),
        ("fp8 blocks", "weight_scale_inv", put(2, torch.nan), "gives a scale that is infinite or not a number"),
        ("fp8 blocks", "weight_scale_inv", lambda scales: scales[:1, :1], "has shape [1, 1]"),
        ("fp8 blocks", "weight_scale_inv", lambda _: torch.ones(3, 5), "has shape [3, 5]"),
        ("ct mxfp4", "weight_scale", put(2, 255), "gives a scale that is infinite or not a number"),
        ("ct nvfp4", "weight_global_scale", put(0, 0), "gives a scale that is infinite"),
    ],
)
def test_faulty_data_is_named(store, random, name, suffix, change, reason):
    tensors, _ = FORMATS[name].write(SHAPE, random)
    with pytest.raises(StartupError, match=re.escape(f"Tensor layer.{suffix} {reason}")):
        store(tensors | {suffix: change(tensors[suffix])}, FORMATS[name].config, SHAPE).read()


@pytest.mark.parametrize(
    ("name", "suffix", "reason"),
    [
        ("bf16", "weight_scale", "has no meaning beside weights stored as BF16"),
        ("bf16", "weight_scale_inv", "has no meaning"),
        ("fp8 blocks", "scale", "has no meaning"),
        ("fp8 blocks", "weight_g_idx", "has no meaning"),
        ("fbgemm", "weight_zero_point", "is not all zeros"),
        ("ct nvfp4", "weight_scale_2", "has no meaning"),
        ("awq", "g_idx", "has no meaning"),
        ("modelopt nvfp4", "pre_quant_scale", "belongs to activation smoothing"),
        ("bf16", "weight.absmax", "belongs to bitsandbytes"),
        ("bf16", "B", "belongs to Marlin"),
    ],
)
def test_a_tensor_that_would_change_the_weights_is_not_ignored(store, random, name, suffix, reason):
    tensors, _ = FORMATS[name].write(SHAPE, random)
    with pytest.raises(StartupError, match=f"Tensor layer.{suffix} {reason}"):
        store(tensors | {suffix: torch.ones(1)}, FORMATS[name].config, SHAPE).read()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (method("bitsandbytes"), "quant_method .*bitsandbytes.* is not supported"),
        ({"quantization_config": {"bits": 4}}, "quant_method is missing"),
        ({"quantization_config": "fp8"}, "quantization_config .* must be an object"),
        (method("fp8", weight_block_size=[128]), "weight_block_size .* must be a list of 2"),
        *((method("gptq", checkpoint_format=name), f"{name}.* is not supported") for name in ("marlin", "gptq_p")),
        (method("gptq", format="bitblas"), "bitblas.* is not supported"),
        (method("gptq", is_marlin_format=True), "is_marlin_format .* is not supported"),
        (method("gptq", pack_dtype="int16"), "pack_dtype .* is not supported"),
        (method("gptq", dynamic={"+:.*": {"bits": 5}}), r"bits \(5\) is not supported"),
        (method("gptq", dynamic={"+:(": {}}), "dynamic .* faulty regular expression"),
        *((method("awq", version=name), f"{name}.* is not supported") for name in ("GEMV", "gemv_fast", "marlin")),
        (method("awq", bits=8), r"bits \(8\) is not supported"),
        (method("compressed-tensors", transform_config={"config_groups": {"R1": {}}}), "rotations are not supported"),
        (method("compressed-tensors", sparsity_config={"format": "sparse-24-bitmask"}), "sparse storage"),
        *(
            (compressed(name, "int", 4, "channel"), f"{name}.* is not supported")
            for name in ("marlin-24", "sparse-bitmask", "mxfp6-pack-quantized")
        ),
        (method("compressed-tensors", config_groups={"a": {"format": "marlin-24"}}), "a.format .* is not supported"),
        (compressed("float-quantized", "float", 6, "channel"), r"num_bits \(6\) is not supported"),
        (method("compressed-tensors", ignore="lm_head"), "ignore .* must be a list"),
        (method("modelopt", quant_algo="W4A16_AWQ"), "W4A16_AWQ.* is not supported"),
        (
            method("modelopt", quant_algo="MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "INT8_SQ"}}),
            "quantized_layers.a.quant_algo .* is not supported",
        ),
    ],
)
def test_an_unsupported_scheme_is_named(store, config, message):
    with pytest.raises(StartupError, match=f"^config.json: .*{message}"):
        store({"weight": torch.ones(SHAPE)}, config, SHAPE)
