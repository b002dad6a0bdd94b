import pytest

from text_generation_server.checkpoint.quant_config import Quantize, declared_method, refuse_contradiction
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.quantize.blocks import AT_LOAD

FP8 = {"quantization_config": {"quant_method": "fp8"}}


@pytest.mark.parametrize(
    ("config", "side_file", "method"),
    [
        ({"quantization_config": None}, None, None),
        ({"quantization_config": {"quant_method": "GPTQ"}}, None, "gptq"),
        ({"quantization_config": {"quant_algo": "NVFP4"}}, None, "an unnamed method"),
        (FP8 | {"compression_config": {"quant_method": "compressed-tensors"}}, None, "compressed-tensors"),
        (FP8, "quantize_config.json", "fp8"),
        ({}, "quant_config.json", "awq"),
        ({}, "hf_quant_config.json", "modelopt"),
    ],
)
def test_where_the_method_is_declared(tmp_path, config, side_file, method):
    if side_file:
        (tmp_path / side_file).write_text("{}")
    assert declared_method(config, tmp_path) == method


def accepted(method):
    def is_accepted(value):
        try:
            refuse_contradiction("m", method, value)
        except StartupError:
            return False
        return True

    return set(filter(is_accepted, Quantize))


def test_only_what_is_certainly_wrong_is_refused():
    assert accepted(None) == {*AT_LOAD, "exl2"}
    assert accepted("awq") == {"awq", "marlin", "int4"}
    # DeepSeek-V4 says "fp8", and has MXFP4 experts.
    assert {"fp8", "mxfp4"} <= accepted("fp8") <= set(Quantize) - {"gptq", "int4"}
    assert accepted("an unnamed method") == set(Quantize)
