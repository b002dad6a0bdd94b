"""The parser for AutoRound's settings. Its integer checkpoints hold ordinary GPTQ or AWQ tensors."""

import re

from text_generation_server.checkpoint.config import Config
from text_generation_server.weights.declared.scheme import (
    LayerScheme,
    SchemeLookup,
    compile_pattern,
    read_gptq_bits,
    read_group_block,
)

_DEFAULT_PACKING = "auto_round:auto_gptq"
# Whether each packing stores a zero point minus one. Apart from that, the tensors of those that are not AWQ look alike.
_ZEROS_MINUS_ONE = {
    _DEFAULT_PACKING: True,
    "auto": True,
    "auto_round:gptq": True,
    "auto_round:gptq:exllamav2": True,
    "auto_round:gptq:tritonv2": True,
    "auto_round": False,
    "auto_round:gptqmodel": False,
    "auto_round:exllamav2": False,
    "auto_round:tritonv2": False,
    "auto_round:auto_awq": False,
    "auto_round:awq": False,
    "auto_round:awq:gemm": False,
}
# The packing that each layout of GPTQ's and AWQ's own settings amounts to.
_PACKING_OF_LAYOUT = {"gptq": _DEFAULT_PACKING, "gptq_v2": "auto_round:gptqmodel", "gemm": "auto_round:auto_awq"}
_INTEGER_TYPES = ("int", "int_sym", "int_asym")
# These rotate a layer's inputs at run time, so its weights alone would give wrong results.
_ROTATIONS = ("rotation_config", "hadamard_config", "spinquant_config", "transform_config")
_UNQUANTIZED_BITS = 16
_REGEX_SYNTAX = re.compile(r"[*+?^$()\[\]{}|\\]")


def parse_auto_round(config: Config) -> SchemeLookup:
    zeros_minus_one = _ZEROS_MINUS_ONE[_read_packing(config)]
    default_scheme = _parse_scheme(config, zeros_minus_one)

    # `extra_config` maps layer names, or patterns of them, to settings that override the defaults. It may name each of
    # a model's tens of thousands of layers, so plain names are looked up and not searched.
    extra = config.section("extra_config")
    by_name = {
        key: _parse_scheme(extra.section(key).with_defaults(config.values), zeros_minus_one) for key in extra.values
    }
    by_pattern = [
        (compile_pattern(config, "extra_config", key), scheme)
        for key, scheme in by_name.items()
        if _REGEX_SYNTAX.search(key)
    ]

    def lookup(layer: str) -> LayerScheme:
        if layer in by_name:
            return by_name[layer]
        return next((scheme for pattern, scheme in by_pattern if pattern.search(layer)), default_scheme)

    return lookup


def _read_packing(config: Config) -> str:
    if "packing_format" in config:
        return config.choice_ignoring_case("packing_format", _ZEROS_MINUS_ONE)
    # Early releases wrote the packing as `backend`, which in later ones names a kernel.
    if str(config.values.get("backend")).startswith("auto_round"):
        return config.choice_ignoring_case("backend", _ZEROS_MINUS_ONE)
    for name in ("checkpoint_format", "format", "version"):
        if name in config:
            return _PACKING_OF_LAYOUT[config.choice_ignoring_case(name, _PACKING_OF_LAYOUT)]
    return _DEFAULT_PACKING


def _parse_scheme(config: Config, zeros_minus_one: bool) -> LayerScheme:
    for name in _ROTATIONS:
        if config.values.get(name):
            raise config.refusal(name, "is not supported")
    if config.integer("bits", 4) >= _UNQUANTIZED_BITS:
        return LayerScheme(zeros_minus_one=zeros_minus_one)
    config.choice_ignoring_case("data_type", _INTEGER_TYPES, "int")
    return LayerScheme(bits=read_gptq_bits(config), block=read_group_block(config), zeros_minus_one=zeros_minus_one)
