"""The tensors that a config implies, for planning a model whose weights are not at hand."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from text_generation_kernels.layouts import Dense, Shape
from text_generation_server.checkpoint.config import Config, read_json, stored_dtype
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.layers.builder import Builder
from text_generation_server.model_loader.dry_run import NoBackend
from text_generation_server.model_loader.source import Source
from text_generation_server.models.registry import model_class, parse_model_config
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.formats import StoredFormatLoader
from text_generation_server.weights.loader import Format, Weights, WeightsLoader
from text_generation_server.weights.scales import MX_BLOCK, Blocks
from text_generation_server.weights.tensors import SAFETENSORS_FLOATS, Header, Tensors

# With no weights files, nothing else bounds what a config can imply. DeepSeek-V3 has about 92,000 tensors.
_MOST_TENSORS, _MOST_TABLE_VALUES = 500_000, 1 << 27


def implied_source(file: Path) -> Source:
    """As DeepSeek would publish it: unquantised, or in FP8 blocks with or without MXFP4 experts."""
    config = Config(read_json(file))
    model_config = parse_model_config(config)
    plain = SAFETENSORS_FLOATS.get(stored_dtype(config.values), "BF16")
    tensors, declared = _Invented(file), config.section("quantization_config")
    stored = linear = Weights(tensors, Ranks(), _Inventor(plain))
    if declared.values:
        unplanned = [name for name in ("modules_to_not_convert", "ignored_layers") if declared.values.get(name)]
        if unplanned or declared.values.get("quant_method") != "fp8":
            raise declared.refusal(next(iter(unplanned), "quant_method"), "cannot be planned without the weights files")
        rows, columns = declared.integers("weight_block_size", 2)
        has_fp4_experts = "fp4" in (config.values.get("expert_dtype"), declared.values.get("expert_dtype"))
        linear = stored.with_loader(_Inventor(plain, (rows, columns), has_fp4_experts))
    model_class(model_config.model_type)(config, Builder(NoBackend(), linear, stored, stored))
    return Source(config, model_config, tensors.invented, StoredFormatLoader(config, None))


class _Invented(Tensors):
    """Has whatever tensor it is asked for."""

    def __init__(self, file: Path) -> None:
        super().__init__({})
        self._file, self.invented = file, dict[str, Header]()

    def check(self, name: str, dtypes: Collection[str], *shapes: Sequence[int]) -> Header:
        if len(self.invented) > _MOST_TENSORS:
            raise StartupError(f"{self._file}: num_hidden_layers and the experts imply over {_MOST_TENSORS} tensors")
        return self.invented.setdefault(name, Header(self._file, next(iter(dtypes)), tuple(shapes[0])))

    def read(self, name: str, *ranges: range) -> Tensor:
        if math.prod(map(len, ranges)) > _MOST_TABLE_VALUES:
            raise StartupError(f"{self._file} implies over {_MOST_TABLE_VALUES} values for tensor {name}")
        return torch.zeros([len(indices) for indices in ranges])


@dataclass(frozen=True)
class _Inventor(WeightsLoader):
    plain: str
    fp8_block: Shape | None = None
    has_fp4_experts: bool = False

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> Format:
        stored = {"weight": (self.plain, shape)}
        if self.has_fp4_experts and ".experts." in prefix:
            stored = {"weight": ("I8", Blocks(shape, (1, 2)).grid), "scale": ("F8_E8M0", Blocks(shape, MX_BLOCK).grid)}
        elif self.fp8_block:
            stored = {"weight": ("F8_E4M3", shape), "weight_scale_inv": ("F32", Blocks(shape, self.fp8_block).grid)}
        for suffix, (dtype, own_shape) in stored.items():
            tensors.check(f"{prefix}.{suffix}", [dtype], own_shape)
        return Format("implied", (), tuple(f"{prefix}.{suffix}" for suffix in stored))

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> Dense:
        self.describe(tensors, prefix, shape)
        return Dense(torch.empty(len(rows), len(columns), device="meta"))
