"""The context in which layers are built: the checkpoint that they read and the ops that they run on."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from text_generation_kernels.backend import Backend
from text_generation_kernels.moe import MoEOps
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.weights.loader import Weights, WeightsLoader


@dataclass(frozen=True)
class Builder:
    """The build context, which the model loader makes and every layer's constructor takes."""

    backend: Backend
    # Runs the experts of MoE layers. It is usually `backend.moe`, but need not be.
    moe_ops: MoEOps
    weights: Weights
    # Reads the linear layers, and may quantise them as it does.
    loader: WeightsLoader
    # Reads the matrices that are never quantised while loading, such as embeddings and MoE routers.
    stored_loader: WeightsLoader
    # Reads the output head, which is quantised more finely than the linear layers.
    head_loader: WeightsLoader
    # Set for speculative decoding, so that a checkpoint's draft layers are loaded and not skipped.
    speculative: bool = False

    @property
    def ranks(self) -> Ranks:
        return self.weights.ranks

    @property
    def as_stored(self) -> Self:
        """A builder that never quantises, for the small, sensitive layers that model makers also leave alone."""
        return replace(self, loader=self.stored_loader)

    def load_vector(self, name: str, size: int, shard: range | None = None) -> Tensor:
        """Reads a vector, such as a norm's weight, onto the device in float32."""
        return self.weights.get_vector(name, size, shard).to(self.backend.device)
