"""Reading the quantisation method, and checking `--quantize` against it."""

import pytest

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.quant_config import (
    FormatFamily,
    Quantize,
    check_quantize_flag,
    check_quantize_flag_against_method,
    read_quantization_config,
)
from text_generation_server.system.errors import StartupError

FP8 = {"quantization_config": {"quant_method": "fp8"}}


@pytest.mark.parametrize(
    ("config", "side_file", "method"),
    [
        ({"quantization_config": None}, None, None),
        ({"quantization_config": {"quant_method": "GPTQ"}}, None, "gptq"),
        ({"quantization_config": {"quant_algo": "NVFP4"}}, None, "modelopt"),
        (FP8 | {"compression_config": {"quant_method": "compressed-tensors"}}, None, "compressed-tensors"),
        (FP8, "quantize_config.json", "fp8"),
        ({}, "quant_config.json", "awq"),
        ({}, "hf_quant_config.json", "modelopt"),
    ],
)
def test_where_the_method_is_declared(tmp_path, config, side_file, method):
    if side_file:
        (tmp_path / side_file).write_text("{}")
    quantization = read_quantization_config(Config(config), tmp_path)
    assert (quantization.method if quantization else None) == method


def test_an_unsupported_method_is_refused_by_name():
    config = Config({"quantization_config": {"quant_method": "hqq"}})
    with pytest.raises(
        StartupError, match=r"^config.json: quantization_config.quant_method \('hqq'\) is not supported"
    ):
        read_quantization_config(config, None)


def accepted_values(method):
    accepted = set()
    for value in Quantize:
        try:
            check_quantize_flag_against_method(value, method, "model")
        except StartupError:
            continue
        accepted.add(value)
    return accepted


def test_the_method_rules_out_only_the_values_that_are_certainly_wrong():
    assert accepted_values(None) == {"fp8", "int8", "int4", "exl2"}
    assert accepted_values("awq") == {"awq", "marlin", "int4"}
    # DeepSeek-V4 declares "fp8", and has MXFP4 experts.
    assert {"fp8", "mxfp4"} <= accepted_values("fp8") <= set(Quantize) - {"gptq", "int4"}


@pytest.mark.parametrize(
    ("bits", "aliases"),
    [(4, ("gptq", "marlin", "int4")), (3, ("gptq", "marlin")), (None, ("gptq", "marlin", "int8", "int4"))],
)
def test_an_integer_alias_names_only_its_own_width(bits, aliases):
    assert FormatFamily.GPTQ.aliases(bits) == aliases


def test_the_error_lists_the_checkpoints_formats():
    with pytest.raises(
        StartupError, match="contradicts the checkpoint, which is quantised as mxfp4, fp8: drop the flag"
    ):
        check_quantize_flag("int4", ["mxfp4", "fp8"])
