"""Loading a model from a checkpoint, and quantising it on the way if `--quantize` asks for that."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

import torch

from text_generation_kernels.backend import Backend
from text_generation_kernels.expert_store.budget import StoreBudget
from text_generation_kernels.expert_store.store import DiskMoE
from text_generation_kernels.moe import ExpertStore, IncrementalMoEOps, MoEOps, num_loader_threads
from text_generation_server.checkpoint.placement import ShardWeights
from text_generation_server.checkpoint.quant_config import Quantize, check_quantize_flag
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.layers.builder import Builder
from text_generation_server.model_loader.build import build_model
from text_generation_server.model_loader.dry_run import DryRunResult, dry_run_model
from text_generation_server.model_loader.progress import LoadProgress, ProgressCallback
from text_generation_server.model_loader.sizes import shard_weights
from text_generation_server.model_loader.source import ModelSource
from text_generation_server.models.model import Model
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.loader import Weights, WeightsLoader
from text_generation_server.weights.quantize.blocks import LOAD_TIME_QUANTIZERS
from text_generation_server.weights.quantize.loader import QuantizingLoader
from text_generation_server.weights.tensors import Tensors


class LoadedModel(NamedTuple):
    """A loaded model, and the `--quantize` value that names the format of its linear layers, if they are quantised."""

    model: Model
    quantization: str | None
    # Set if the routed experts are read from disk.
    expert_store: ExpertStore | None = None


@dataclass(frozen=True)
class CheckedModel:
    """One rank's shard of a model that has passed a dry run, and of which no weight has been read yet."""

    source: ModelSource
    tensors: Tensors
    backend: Backend
    ranks: Ranks
    dry_run: DryRunResult
    speculative: bool
    quantization: str | None
    # The `--quantize` value to apply while loading, which is None if the checkpoint runs as it is stored.
    load_time_quantize: Quantize | None

    @classmethod
    def open(cls, path: Path, backend: Backend, ranks: Ranks, quantize: str | None, speculative: bool) -> Self:
        """`path` is a folder or a GGUF file. `speculative` includes the draft model, if there is one."""
        source = ModelSource.open(path)
        tensors = source.open_tensors()
        # A dry run finds in a moment what would otherwise stop the load after minutes.
        dry_run = dry_run_model(source, ranks)
        # The draft model's format does not count as one of the checkpoint's.
        stored_formats = dry_run.aliases
        if speculative:
            dry_run = _dry_run_with_draft_model(source, ranks)
        quantization = quantize or next(iter(stored_formats), None)
        load_time_quantize = _load_time_quantize(quantize, stored_formats)
        return cls(source, tensors, backend, ranks, dry_run, speculative, quantization, load_time_quantize)

    @cached_property
    def weights(self) -> ShardWeights:
        """The memory that the weights will take."""
        return shard_weights(self.dry_run, self.load_time_quantize, self.backend.holds_byte_for_each_code)

    def store_budget(self, total_bytes: int) -> StoreBudget:
        """Returns how an expert store of `total_bytes` would divide them."""
        num_threads = num_loader_threads(torch.get_num_threads())
        return StoreBudget.divide(total_bytes, self.weights.largest_expert_bytes, self.weights.read_bytes, num_threads)

    def load(
        self,
        on_progress: ProgressCallback = lambda _done, _total: None,
        expert_cache_bytes: int | None = None,
        moe_ops: MoEOps | None = None,
    ) -> LoadedModel:
        """Reads the weights. With `expert_cache_bytes`, the routed experts stay on disk, in a store of that size.

        `moe_ops` runs the MoE layers' experts in place of the back end's own ops.
        """
        tensors = self.tensors
        moe_ops = moe_ops or self.backend.moe
        store = None if expert_cache_bytes is None else self._expert_store(moe_ops, expert_cache_bytes)
        # float32 is the exact mode, so it leaves the head as it is stored.
        quantizes_head = self.load_time_quantize and self.backend.dtype != torch.float32
        builder = Builder(
            backend=self.backend,
            moe_ops=store or moe_ops,
            weights=Weights(tensors, self.ranks),
            loader=self._loader(self.load_time_quantize),
            stored_loader=self.source.loader,
            head_loader=self._loader(Quantize.INT8 if quantizes_head else None),
            speculative=self.speculative,
        )
        names = self.dry_run.used_tensors(with_routed_experts=store is None)
        sizes = {name: tensors.header(name).nbytes for name in names}
        try:
            with LoadProgress(sizes, on_progress, tensors.read_ahead) as progress:
                tensors.on_first_use = progress.advance
                model = build_model(self.source.model_config, builder)
        except torch.OutOfMemoryError:
            raise StartupError(
                f"The weights do not fit in {self.backend.device}: raise --num-shard, or use --quantize"
            ) from None
        tensors.files.end_load()
        return LoadedModel(model, self.quantization, store)

    def _loader(self, quantize: Quantize | None) -> WeightsLoader:
        if quantize is None:
            return self.source.loader
        # Only CUDA and ROCm devices are sure to have FP8 types, so for any other the CPU does the rounding.
        device = self.backend.device if self.backend.device.type == "cuda" else None
        native = partial(self.backend.quantize, quantize.value) if self.backend.quantize else None
        return QuantizingLoader(self.source.loader, LOAD_TIME_QUANTIZERS[quantize], device, native)

    def _expert_store(self, ops: MoEOps, cache_bytes: int) -> DiskMoE:
        assert isinstance(ops, IncrementalMoEOps)
        files = self.tensors.files
        return DiskMoE(ops, self.store_budget(cache_bytes), lambda: files.read_bytes)


def load_model(
    path: Path,
    backend: Backend,
    ranks: Ranks,
    quantize: str | None = None,
    speculative: bool = False,
    expert_cache_bytes: int | None = None,
    moe_ops: MoEOps | None = None,
) -> LoadedModel:
    """Checks and loads this rank's shard of a model, as `CheckedModel` does in two steps."""
    return CheckedModel.open(path, backend, ranks, quantize, speculative).load(
        expert_cache_bytes=expert_cache_bytes, moe_ops=moe_ops
    )


def _dry_run_with_draft_model(source: ModelSource, ranks: Ranks) -> DryRunResult:
    try:
        return dry_run_model(source, ranks, speculative=True)
    except StartupError as error:
        raise StartupError(f"--speculate cannot use the checkpoint's MTP layer. {error}") from None


def _load_time_quantize(quantize: str | None, stored_formats: Sequence[str]) -> Quantize | None:
    if not quantize:
        return None
    check_quantize_flag(quantize, stored_formats)
    # A checkpoint that is already quantised runs as it is, including the layers that its maker left unquantised.
    return None if stored_formats else Quantize(quantize)
