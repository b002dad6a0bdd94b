"""Choosing a loader for each layer."""

from pathlib import Path

from text_generation_kernels.layouts import Layout, Shape
from text_generation_server.config import Config
from text_generation_server.weights.fp8 import Fp8BlockLoader
from text_generation_server.weights.loader import Format, WeightsLoader
from text_generation_server.weights.tensors import Tensors
from text_generation_server.weights.unquantized import UnquantizedLoader


class StoredFormatLoader(WeightsLoader):
    """Goes by each layer's tensors, since checkpoints mix formats and their lists of exceptions are unreliable."""

    def __init__(self, config: Config, folder: Path) -> None:
        """`folder` may hold settings in side files."""
        if "compression_config" in config:
            raise config.section("compression_config").refusal("quant_method", "is not supported. Supported: fp8")
        quantization = config.section("quantization_config")
        if quantization.values:
            quantization.choice("quant_method", ["fp8"])
        rows, columns = quantization.integers("weight_block_size", 2, default=[128, 128])
        self._fp8 = Fp8BlockLoader((rows, columns))

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> Format:
        return self._loader(tensors, prefix).describe(tensors, prefix, shape)

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> Layout:
        return self._loader(tensors, prefix).read(tensors, prefix, shape, rows, columns)

    def _loader(self, tensors: Tensors, prefix: str) -> WeightsLoader:
        return self._fp8 if tensors.header(f"{prefix}.weight").dtype == "F8_E4M3" else UnquantizedLoader()
