"""The files of a written checkpoint other than its weights."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from text_generation_server.checkpoint.config import read_json
from text_generation_server.commands.quantize.deletable_files import COMPANIONS
from text_generation_server.commands.quantize.layer_encoding import Recipe, recipe_for
from text_generation_server.commands.quantize.options import Activations, Dialect, Target
from text_generation_server.weights.quantize.blocks import WHOLE_ROW

_STALE_SETTINGS = ("quantization_config", "compression_config", "expert_dtype")


def copy_companions(source: Path, out: Path) -> None:
    for file in {file for pattern in COMPANIONS for file in source.glob(pattern) if file.is_file()}:
        copy = out / file.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)


def write_config(source: Path, out: Path, target: Target, plain_layers: Sequence[str]) -> None:
    config = {name: value for name, value in read_json(source / "config.json").items() if name not in _STALE_SETTINGS}
    if not any(out.glob("*.py")):
        config.pop("auto_map", None)
    describe = _native if target.dialect is Dialect.NATIVE else _compressed_tensors
    config["quantization_config"] = describe(target, list(plain_layers))
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _native(target: Target, plain_layers: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": recipe_for(target).quantizer.block,
        # transformers reads the first list, vLLM and SGLang the second.
        "modules_to_not_convert": plain_layers,
        "ignored_layers": plain_layers,
    }


def _compressed_tensors(target: Target, plain_layers: list[str]) -> dict[str, Any]:
    recipe = recipe_for(target)
    weights_only_fp8 = recipe.storage == "float-quantized" and target.activations is Activations.NONE
    storage = "naive-quantized" if weights_only_fp8 else recipe.storage
    group = {
        "targets": ["Linear"],
        "format": storage,
        "weights": _numbers(recipe) | {"dynamic": False} | _weight_strategy(recipe),
        "input_activations": _activations(recipe, target.activations),
        "output_activations": None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": storage,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": plain_layers,
        "kv_cache_scheme": None,
    }


def _numbers(recipe: Recipe) -> dict[str, Any]:
    byte_scales = {torch.float8_e8m0fnu: "torch.uint8", torch.float8_e4m3fn: "torch.float8_e4m3fn"}
    scale_dtype = byte_scales.get(recipe.quantizer.scale_dtype)
    numbers = {"type": recipe.type, "num_bits": recipe.bits, "symmetric": True}
    return numbers | ({"scale_dtype": scale_dtype} if scale_dtype else {})


def _weight_strategy(recipe: Recipe) -> dict[str, Any]:
    if recipe.group:
        return {"strategy": "tensor_group" if recipe.has_global_scale else "group", "group_size": recipe.group}
    if recipe.quantizer.block == WHOLE_ROW:
        return {"strategy": "channel"}
    return {"strategy": "block", "block_structure": recipe.quantizer.block}


def _activations(recipe: Recipe, activations: Activations) -> dict[str, Any] | None:
    if activations is Activations.NONE:
        return None
    size = {"group_size": recipe.quantizer.block[1]} if activations is Activations.GROUP else {}
    return _numbers(recipe) | {"dynamic": True, "strategy": activations.value} | size
