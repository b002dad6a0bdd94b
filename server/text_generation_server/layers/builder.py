"""What layers are built from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from text_generation_kernels.backend import Backend, PackedMatrix
from text_generation_kernels.layouts import Shape
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.weights.loader import Weights


@dataclass(frozen=True)
class Builder:
    """Reads linear layers for this rank and packs them for the back end, with their bias if they have one."""

    backend: Backend
    # Three views of one checkpoint: for the linear layers, for what `--quantize` leaves alone, and for the head.
    weights: Weights
    stored: Weights
    head: Weights
    # Whether to load the layers that only make drafts.
    speculative: bool = False

    @property
    def ranks(self) -> Ranks:
        return self.weights.ranks

    @property
    def as_stored(self) -> Self:
        """For the small layers that `--quantize` leaves alone, as their makers do."""
        return replace(self, weights=self.stored)

    def replicated(self, prefix: str, shape: Shape, bias: bool = False) -> PackedMatrix:
        vector = self.weights.get_vector(f"{prefix}.bias", shape[0]) if bias else None
        return self.backend.pack_matrix(self.weights.get_weights(prefix, shape), vector)

    def column(self, prefix: str, shape: Shape, share: range, bias: bool = False) -> PackedMatrix:
        vector = self.weights.get_vector(f"{prefix}.bias", shape[0], share) if bias else None
        return self.backend.pack_matrix(self.weights.get_weights_col(prefix, shape, share), vector)

    def columns(self, layers: Sequence[tuple[str, Shape, range]], bias: bool = False) -> PackedMatrix:
        """Several layers with the same input, as one product."""
        vectors = [self.weights.get_vector(f"{name}.bias", shape[0], share) for name, shape, share in layers if bias]
        stacked = self.weights.get_multi_weights_col(*zip(*layers, strict=True))
        return self.backend.pack_matrix(stacked, torch.cat(vectors) if bias else None)

    def row(self, prefix: str, shape: Shape, share: range, bias: bool = False) -> PackedMatrix:
        """The ranks' products must be summed, so only the first adds the bias."""
        vector = self.weights.get_vector(f"{prefix}.bias", shape[0]) if bias else None
        weight = self.weights.get_weights_row(prefix, shape, share)
        return self.backend.pack_matrix(weight, vector if self.ranks.rank == 0 else None)
