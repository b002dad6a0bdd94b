"""A parser for the settings of each `quant_method`.

The parsers also refuse the unsupported variants whose tensors would pass for those of a supported one.
"""

from collections.abc import Callable

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.quant_config import QuantizationConfig
from text_generation_server.weights.declared.auto_round import parse_auto_round
from text_generation_server.weights.declared.compressed_tensors import CompressedTensorsSchemes
from text_generation_server.weights.declared.scheme import (
    LayerScheme,
    SchemeLookup,
    compile_pattern,
    read_gptq_bits,
    read_group_block,
    same_for_all_layers,
)

_MODELOPT_ALGORITHMS = (
    "fp8",
    "fp8_per_channel_per_token",
    "fp8_pb_wo",
    "mxfp8",
    "nvfp4",
    "w4a16_nvfp4",
    "mixed_precision",
)


def parse_schemes(quantization: QuantizationConfig | None) -> SchemeLookup:
    if quantization is None:
        return same_for_all_layers(LayerScheme())
    return PARSERS[quantization.method](quantization.settings)


def _parse_fp8(config: Config) -> SchemeLookup:
    if "weight_block_size" not in config:
        return same_for_all_layers(LayerScheme())
    rows, columns = config.integers("weight_block_size", 2)
    return same_for_all_layers(LayerScheme(block=(rows, columns)))


def _parse_gptq(config: Config) -> SchemeLookup:
    version_keys = [key for key in ("checkpoint_format", "format") if key in config]
    versions = [config.choice_ignoring_case(key, ["gptq", "gptq_v2"]) for key in version_keys]
    is_v2 = bool(versions) and versions[0] == "gptq_v2"
    config.choice_ignoring_case("pack_dtype", ["int32"], "int32")
    for name in ("is_marlin_format", "rotation", "adapter"):
        if config.values.get(name):
            raise config.refusal(name, "is not supported")
    default_scheme = _gptq_scheme(config, is_v2)

    # GPTQModel's `dynamic` maps patterns of layer names to settings that override the defaults.
    dynamic = config.section("dynamic")
    overrides = []
    for key in dynamic.values:
        # A layer that "-:" excludes has unquantised weights, and needs no scheme.
        if not key.startswith("-:"):
            pattern = compile_pattern(config, "dynamic", key.removeprefix("+:"))
            overrides.append((pattern, _gptq_scheme(dynamic.section(key).with_defaults(config.values), is_v2)))

    def lookup(layer: str) -> LayerScheme:
        for pattern, scheme in overrides:
            if pattern.match(layer):
                return scheme
        return default_scheme

    return lookup


def _gptq_scheme(config: Config, is_v2: bool) -> LayerScheme:
    return LayerScheme(
        bits=read_gptq_bits(config),
        block=read_group_block(config),
        required_suffixes=("g_idx",) if config.flag("desc_act") else (),
        zeros_minus_one=not is_v2,
    )


def _parse_awq(config: Config) -> SchemeLookup:
    # Each setting has two names, because the tools that write AWQ disagree.
    for name in ("version", "format"):
        config.choice_ignoring_case(name, ["gemm"], "gemm")
    for name in ("bits", "w_bit"):
        if config.integer(name, 4) != 4:
            raise config.refusal(name, "is not supported. Supported: 4")
    block = read_group_block(config, "group_size") or read_group_block(config, "q_group_size")
    return same_for_all_layers(LayerScheme(bits=4, block=block))


def _parse_exl2(_config: Config) -> SchemeLookup:
    # An exl2 layer's tensors describe it in full.
    return same_for_all_layers(LayerScheme())


def _parse_modelopt(config: Config) -> SchemeLookup:
    default_scheme = _modelopt_scheme(config)
    layers = config.section("quantized_layers")
    schemes = {layer: _modelopt_scheme(layers.section(layer)) for layer in layers.values}
    return lambda layer: schemes.get(layer, default_scheme)


def _modelopt_scheme(config: Config) -> LayerScheme:
    # `quant_algo` may be missing, which means that only the KV cache was quantised.
    config.choice_ignoring_case("quant_algo", _MODELOPT_ALGORITHMS, "fp8")
    return LayerScheme(block=read_group_block(config))


# There is a parser for each method in `quant_config.METHOD_FAMILIES`.
PARSERS: dict[str, Callable[[Config], SchemeLookup]] = {
    "fp8": _parse_fp8,
    "fbgemm_fp8": _parse_fp8,
    "mxfp8": _parse_fp8,
    "mxfp4": _parse_fp8,
    "gptq": _parse_gptq,
    "awq": _parse_awq,
    "auto-round": parse_auto_round,
    "exl2": _parse_exl2,
    "compressed-tensors": CompressedTensorsSchemes,
    "modelopt": _parse_modelopt,
}
