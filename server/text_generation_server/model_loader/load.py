"""Loading a model from a checkpoint, and quantising it on the way if `--quantize` asks for that."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from text_generation_kernels.backend import Backend
from text_generation_kernels.moe import ExpertStore, MoEOps
from text_generation_server.checkpoint.quant_config import check_quantize_flag
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.layers.builder import Builder
from text_generation_server.model_loader.build import build_model
from text_generation_server.model_loader.dry_run import dry_run_model
from text_generation_server.model_loader.source import ModelSource
from text_generation_server.models.model import Model
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.loader import Weights, WeightsLoader
from text_generation_server.weights.quantize.blocks import INT8_GROUPS, LOAD_TIME_QUANTIZERS, BlockQuantizer
from text_generation_server.weights.quantize.loader import QuantizingLoader


class LoadedModel(NamedTuple):
    """A loaded model, and the `--quantize` value that names the format of its linear layers, if they are quantised."""

    model: Model
    quantization: str | None
    # Set if the routed experts are read from disk.
    expert_store: ExpertStore | None = None


def load_model(
    path: Path,
    backend: Backend,
    ranks: Ranks,
    quantize: str | None = None,
    on_progress: Callable[[float], None] = lambda _: None,
    speculative: bool = False,
    moe_ops: MoEOps | None = None,
) -> LoadedModel:
    """Loads this rank's shard of the model in `path`, which is a folder or a GGUF file.

    `on_progress` is told the fraction of the checkpoint that has been read. `speculative` also loads the draft model,
    if there is one. `moe_ops` runs the MoE layers' experts in place of the back end's own ops.
    """
    source = ModelSource.open(path)
    # A dry run finds in a moment what would otherwise stop the load after minutes.
    stored_formats = dry_run_model(source, ranks).aliases
    if speculative:
        _check_draft_model(source, ranks)

    loader: WeightsLoader = source.loader
    head_loader: WeightsLoader = source.loader
    if quantizer := _choose_quantizer(quantize, stored_formats):
        # Only CUDA and ROCm devices are sure to have FP8 types, so for any other the CPU does the rounding.
        device = backend.device if backend.device.type == "cuda" else None
        loader = QuantizingLoader(source.loader, quantizer, device)
        # float32 is the exact mode, so it leaves the head as it is stored.
        if backend.dtype != torch.float32:
            head_loader = QuantizingLoader(source.loader, INT8_GROUPS, device)

    tensors = source.open_tensors(on_progress)
    builder = Builder(
        backend=backend,
        moe_ops=moe_ops or backend.moe,
        weights=Weights(tensors, ranks),
        loader=loader,
        stored_loader=source.loader,
        head_loader=head_loader,
        speculative=speculative,
    )
    try:
        model = build_model(source.model_config, builder)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"The weights do not fit in {backend.device}: raise --num-shard, or use --quantize"
        ) from None
    tensors.close()
    return LoadedModel(model, quantize or next(iter(stored_formats), None))


def _check_draft_model(source: ModelSource, ranks: Ranks) -> None:
    """Makes a second dry run, so that the draft model's format does not count as one of the checkpoint's."""
    try:
        dry_run_model(source, ranks, speculative=True)
    except StartupError as error:
        raise StartupError(f"--speculate cannot use the checkpoint's MTP layer. {error}") from None


def _choose_quantizer(quantize: str | None, stored_formats: Sequence[str]) -> BlockQuantizer | None:
    if not quantize:
        return None
    check_quantize_flag(quantize, stored_formats)
    # A checkpoint that is already quantised runs as it is, including the layers that its maker left unquantised.
    return None if stored_formats else LOAD_TIME_QUANTIZERS[quantize]
