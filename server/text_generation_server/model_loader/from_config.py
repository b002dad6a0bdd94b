"""Deriving a checkpoint's tensor headers from its config alone, to size a model whose weights are not at hand."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from text_generation_kernels.layouts import Dense, Shape
from text_generation_server.checkpoint.config import Config, read_json, stored_dtype
from text_generation_server.checkpoint.quant_config import read_quantization_config
from text_generation_server.checkpoint.safetensors_headers import SAFETENSORS_FLOATS, Header
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.layers.builder import Builder
from text_generation_server.model_loader.build import build_model
from text_generation_server.model_loader.dry_run import DryRunBackend
from text_generation_server.model_loader.source import ModelSource
from text_generation_server.models.registry import parse_model_config
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.formats import StoredFormatLoader
from text_generation_server.weights.loader import LayerFormat, Weights, WeightsLoader
from text_generation_server.weights.scales import MX_BLOCK, ScaleBlocks
from text_generation_server.weights.tensors import Tensors

# With no weights files, nothing else bounds the work that a config can ask for. DeepSeek-V3 has about 92,000 tensors.
_MAX_TENSORS = 500_000
_MAX_TABLE_VALUES = 1 << 27


def source_from_config(file: Path) -> ModelSource:
    """Returns the checkpoint that DeepSeek would publish with the config in `file`.

    It is unquantised, or it is in FP8 blocks with or without MXFP4 experts. The headers are found by building the
    model and noting each tensor that it asks for.
    """
    config = Config(read_json(file))
    model_config = parse_model_config(config)
    float_dtype = SAFETENSORS_FLOATS.get(stored_dtype(config.values), "BF16")
    unquantized_loader = _SyntheticLoader(float_dtype)
    tensors = _SyntheticTensors(file)
    backend = DryRunBackend()
    builder = Builder(
        backend=backend,
        moe_ops=backend.moe,
        weights=Weights(tensors, Ranks()),
        loader=_linear_loader(config, float_dtype),
        stored_loader=unquantized_loader,
        head_loader=unquantized_loader,
    )
    build_model(model_config, builder)
    loader = StoredFormatLoader(read_quantization_config(config, None))
    return ModelSource(config, model_config, tensors.requested, loader)


class _SyntheticTensors(Tensors):
    """A checkpoint that has whichever tensor it is asked for, and keeps the header of each in `requested`."""

    def __init__(self, config_file: Path) -> None:
        super().__init__({})
        self._file = config_file
        self.requested: dict[str, Header] = {}

    def check(self, name: str, dtypes: Collection[str], *shapes: Sequence[int]) -> Header:
        if len(self.requested) > _MAX_TENSORS:
            raise StartupError(f"{self._file}: num_hidden_layers and the experts imply over {_MAX_TENSORS} tensors")
        # The tensor gets the first dtype and the first shape that the caller accepts.
        return self.requested.setdefault(name, Header(self._file, next(iter(dtypes)), tuple(shapes[0])))

    def read(self, name: str, *ranges: range) -> Tensor:
        shape = [len(indices) for indices in ranges]
        if math.prod(shape) > _MAX_TABLE_VALUES:
            raise StartupError(f"{self._file} implies over {_MAX_TABLE_VALUES} values for tensor {name}")
        return torch.zeros(shape)


@dataclass(frozen=True)
class _SyntheticLoader(WeightsLoader):
    """A loader that asks for the tensors that DeepSeek would store a layer in, and reads none of them."""

    float_dtype: str
    fp8_block: Shape | None = None
    has_fp4_experts: bool = False

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> LayerFormat:
        if self.has_fp4_experts and ".experts." in prefix:
            num_outputs, num_inputs = shape
            packed_shape = num_outputs, math.ceil(num_inputs / 2)
            stored = {"weight": ("I8", packed_shape), "scale": ("F8_E8M0", ScaleBlocks(shape, MX_BLOCK).grid)}
        elif self.fp8_block:
            stored = {
                "weight": ("F8_E4M3", shape),
                "weight_scale_inv": ("F32", ScaleBlocks(shape, self.fp8_block).grid),
            }
        else:
            stored = {"weight": (self.float_dtype, shape)}
        for suffix, (dtype, tensor_shape) in stored.items():
            tensors.check(f"{prefix}.{suffix}", [dtype], tensor_shape)
        return LayerFormat("synthetic", (), tuple(f"{prefix}.{suffix}" for suffix in stored))

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> Dense:
        self.describe(tensors, prefix, shape)
        return Dense(torch.empty(len(rows), len(columns), device="meta"))


def _linear_loader(config: Config, float_dtype: str) -> _SyntheticLoader:
    """Returns the loader for the linear layers, if the config says enough about how they are stored."""
    quantization = config.section("quantization_config")
    if not quantization.values:
        return _SyntheticLoader(float_dtype)

    reason = "cannot be planned without the weights files"
    for key in ("modules_to_not_convert", "ignored_layers"):
        if quantization.values.get(key):
            raise quantization.refusal(key, reason)
    if quantization.values.get("quant_method") != "fp8":
        raise quantization.refusal("quant_method", reason)

    block_rows, block_columns = quantization.integers("weight_block_size", 2)
    has_fp4_experts = "fp4" in (config.values.get("expert_dtype"), quantization.values.get("expert_dtype"))
    return _SyntheticLoader(float_dtype, (block_rows, block_columns), has_fp4_experts)
