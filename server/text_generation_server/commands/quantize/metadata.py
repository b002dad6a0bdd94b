"""Writes the output's config.json."""

import json
from pathlib import Path
from typing import Any

import torch

from text_generation_server.checkpoint.config import CONFIG_FILE
from text_generation_server.commands.quantize.layer_encoding import LayerEncoding, encoding_for
from text_generation_server.commands.quantize.options import Activations, Dialect, Target
from text_generation_server.commands.quantize.source_metadata import SourceMetadata
from text_generation_server.weights.quantize.blocks import WHOLE_ROW

# These keys describe how the source was quantised, and would be wrong for the output.
_SOURCE_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "expert_dtype")
# compressed-tensors states the dtype of a scale only if it takes one byte.
_SCALE_DTYPE_NAMES = {torch.float8_e8m0fnu: "torch.uint8", torch.float8_e4m3fn: "torch.float8_e4m3fn"}


def write_config(source: SourceMetadata, out: Path, target: Target, unquantized_layers: list[str]) -> None:
    """Writes the source's config with a new `quantization_config`. Call it after `source.write_companions`."""
    config = source.config()
    unquantized_layers = source.module_names(unquantized_layers)
    for key in _SOURCE_QUANTIZATION_KEYS:
        config.pop(key, None)
    if not any(out.glob("*.py")):
        # Other engines would follow `auto_map` to code that is not there.
        config.pop("auto_map", None)
    if target.dialect is Dialect.NATIVE:
        config["quantization_config"] = _native_config(target, unquantized_layers)
    else:
        config["quantization_config"] = _compressed_tensors_config(target, unquantized_layers)
    (out / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")


def _native_config(target: Target, unquantized_layers: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": encoding_for(target).quantizer.block,
        # transformers reads the first list, and vLLM and SGLang read the second.
        "modules_to_not_convert": unquantized_layers,
        "ignored_layers": unquantized_layers,
    }


def _compressed_tensors_config(target: Target, unquantized_layers: list[str]) -> dict[str, Any]:
    encoding = encoding_for(target)
    compression_format: str = encoding.compression_format
    if compression_format == "float-quantized" and target.activations is Activations.NONE:
        # The library has another name for the same tensors when only the weights are quantised.
        compression_format = "naive-quantized"
    group = {
        "targets": ["Linear"],
        "format": compression_format,
        "weights": _weight_args(encoding),
        "input_activations": _activation_args(encoding, target.activations),
        "output_activations": None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": compression_format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": unquantized_layers,
        "kv_cache_scheme": None,
    }


def _common_args(encoding: LayerEncoding) -> dict[str, Any]:
    """Returns the fields of compressed-tensors' `QuantizationArgs` that the weights and the activations share."""
    args: dict[str, Any] = {"type": encoding.code_type, "num_bits": encoding.bits, "symmetric": True}
    if scale_dtype := _SCALE_DTYPE_NAMES.get(encoding.quantizer.scale_dtype):
        args["scale_dtype"] = scale_dtype
    return args


def _weight_args(encoding: LayerEncoding) -> dict[str, Any]:
    args = _common_args(encoding)
    args["dynamic"] = False
    if encoding.group_size:
        args["strategy"] = "tensor_group" if encoding.has_global_scale else "group"
        args["group_size"] = encoding.group_size
    elif encoding.quantizer.block == WHOLE_ROW:
        args["strategy"] = "channel"
    else:
        args["strategy"] = "block"
        args["block_structure"] = encoding.quantizer.block
    return args


def _activation_args(encoding: LayerEncoding, activations: Activations) -> dict[str, Any] | None:
    if activations is Activations.NONE:
        return None
    args = _common_args(encoding)
    args["dynamic"] = True
    args["strategy"] = activations.value
    if activations is Activations.GROUP:
        _, block_columns = encoding.quantizer.block
        args["group_size"] = block_columns
    return args
