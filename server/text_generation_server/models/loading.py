"""From a checkpoint's folder to a model."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from text_generation_kernels.backend import Backend
from text_generation_server.checkpoint import local_checkpoint
from text_generation_server.config import Config
from text_generation_server.config_file import read_json
from text_generation_server.layers.builder import Builder
from text_generation_server.models.decoder import Decoder
from text_generation_server.models.registry import model_class
from text_generation_server.quantize.blocks import FP8_BLOCKS, INT8_GROUPS
from text_generation_server.ranks import Ranks
from text_generation_server.weights.formats import StoredFormatLoader, stored_quantization
from text_generation_server.weights.loader import Weights
from text_generation_server.weights.quantizing import QuantizingLoader
from text_generation_server.weights.tensors import Tensors

_QUANTIZERS = {"fp8": FP8_BLOCKS}


class LoadedModel(NamedTuple):
    model: Decoder
    # How the linear layers are held, whether stored so or quantised while loading.
    quantization: str | None


def load_model(
    folder: Path,
    backend: Backend,
    ranks: Ranks,
    quantize: str | None = None,
    on_progress: Callable[[float], None] = lambda _: None,
) -> LoadedModel:
    config = Config(read_json(folder / "config.json"))
    architecture = model_class(config.values)
    tensors = Tensors([folder / file for file in local_checkpoint(str(folder), folder).weights], on_progress)
    linear = head = stored = Weights(tensors, ranks, StoredFormatLoader(config))
    # A checkpoint that is quantised already runs as it is, with the layers that its maker left alone.
    already = stored_quantization(tensors)
    if quantize and not already:
        linear = stored.with_loader(QuantizingLoader(stored.loader, _QUANTIZERS[quantize]))
        if backend.dtype != torch.float32:
            head = stored.with_loader(QuantizingLoader(stored.loader, INT8_GROUPS))
    model = architecture(config, Builder(backend, linear, stored, head))
    tensors.finish()
    return LoadedModel(model, already or quantize)
