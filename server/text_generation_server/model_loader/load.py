"""From a checkpoint's folder to a model."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from text_generation_kernels.backend import Backend
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.layers.builder import Builder
from text_generation_server.model_loader.dry_run import survey
from text_generation_server.model_loader.source import Source
from text_generation_server.models.model import Model
from text_generation_server.models.registry import model_class
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.loader import Weights
from text_generation_server.weights.quantize.blocks import AT_LOAD, INT8_GROUPS
from text_generation_server.weights.quantize.loader import QuantizingLoader
from text_generation_server.weights.tensors import Tensors


class LoadedModel(NamedTuple):
    model: Model
    # How the linear layers are held, whether stored so or quantised while loading.
    quantization: str | None


def load_model(
    folder: Path,
    backend: Backend,
    ranks: Ranks,
    quantize: str | None = None,
    on_progress: Callable[[float], None] = lambda _: None,
    speculative: bool = False,
) -> LoadedModel:
    source = Source.open(folder)
    # Finds in a moment what would otherwise stop the load minutes in.
    own_formats = survey(source, ranks).aliases
    if speculative:
        # Apart, since how a predictor is stored must have no say in how the model is held.
        try:
            survey(source, ranks, speculative)
        except StartupError as error:
            raise StartupError(f"--speculate cannot use the checkpoint's MTP layer. {error}") from None
    tensors = Tensors(source.headers, on_progress)
    linear = head = stored = Weights(tensors, ranks, source.loader)
    # A checkpoint that is quantised already runs as it is, with the layers that its maker left alone.
    if quantize and quantize not in own_formats:
        if own_formats or quantize not in AT_LOAD:
            stored_as = f"quantised as {', '.join(own_formats)}" if own_formats else "not quantised"
            raise StartupError(f"--quantize {quantize} contradicts the checkpoint, which is {stored_as}: drop the flag")
        # Not every other accelerator has FP8 types.
        device = backend.device if backend.device.type == "cuda" else None
        linear = stored.with_loader(QuantizingLoader(stored.loader, AT_LOAD[quantize], device))
        if backend.dtype != torch.float32:
            head = stored.with_loader(QuantizingLoader(stored.loader, INT8_GROUPS, device))
    try:
        model = model_class(source.model_config.model_type)(
            source.config, Builder(backend, linear, stored, head, speculative)
        )
    except torch.OutOfMemoryError:
        raise StartupError(
            f"The weights do not fit in {backend.device}: raise --num-shard, or use --quantize"
        ) from None
    tensors.close()
    return LoadedModel(model, quantize or next(iter(own_formats), None))
