"""The seam between stored formats and layers."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

from torch import Tensor

from text_generation_kernels.layouts import Layout, Shape, Stacked
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.weights.tensors import FLOATS, Tensors

# Kernels work in blocks of this many inputs and outputs, so cuts between blocks cost no padding.
SHARD_ALIGNMENT = 32


@dataclass(frozen=True)
class Format:
    """How one layer is stored."""

    # For people, such as "GPTQ int4, groups of 32, act-order".
    name: str
    # The `--quantize` values that name it, the most telling first. None for plain weights.
    aliases: tuple[str, ...]
    # All that belong to the layer but its bias, whether `read` needs them or knowingly leaves them.
    tensors: tuple[str, ...]


class WeightsLoader(ABC):
    """Turns one stored format into a layout. A subclass writes two methods, and the ways to shard follow.

    `prefix` is a layer's name, and `shape` the [outputs, inputs] of its whole matrix. A column shard has some of the
    outputs. A row shard has some of the inputs, so the ranks' products must be summed. A rank's `share` defaults to
    an even one, which is the same for the outputs of one matrix and the inputs of the next.
    """

    @abstractmethod
    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> Format:
        """Checks the layer's tensors from their headers alone. `read` may take it that this has passed."""

    @abstractmethod
    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> Layout:
        """Exactly the weights at `rows` and `columns`, wherever those fall in the format's groups."""

    def get_weights(self, weights: "Weights", prefix: str, shape: Shape) -> Layout:
        return self.read(weights.tensors, prefix, shape, range(shape[0]), range(shape[1]))

    def get_weights_col(self, weights: "Weights", prefix: str, shape: Shape, share: range | None = None) -> Layout:
        rows = share or weights.ranks.shard_range(shape[0], SHARD_ALIGNMENT)
        return self.read(weights.tensors, prefix, shape, rows, range(shape[1]))

    def get_multi_weights_col(
        self, weights: "Weights", prefixes: Sequence[str], shapes: Sequence[Shape], shares: Sequence[range] = ()
    ) -> Stacked:
        """Column shards of several layers, to be multiplied as one."""
        layers = zip(
            prefixes,
            shapes,
            shares or [weights.ranks.shard_range(shape[0], SHARD_ALIGNMENT) for shape in shapes],
            strict=True,
        )
        return Stacked(tuple(self.get_weights_col(weights, *layer) for layer in layers))

    def get_weights_col_packed(self, weights: "Weights", prefix: str, shape: Shape, sizes: Sequence[int]) -> Stacked:
        """For one tensor that holds several layers, of `sizes` outputs each: a column shard of every one."""
        shares = (weights.ranks.shard_range(size, SHARD_ALIGNMENT) for size in sizes)
        firsts = accumulate(sizes[:-1], initial=0)
        placed = (range(first + share.start, first + share.stop) for first, share in zip(firsts, shares, strict=True))
        return Stacked(tuple(self.get_weights_col(weights, prefix, shape, rows) for rows in placed))

    def get_weights_row(self, weights: "Weights", prefix: str, shape: Shape, share: range | None = None) -> Layout:
        columns = share or weights.ranks.shard_range(shape[1], SHARD_ALIGNMENT)
        return self.read(weights.tensors, prefix, shape, range(shape[0]), columns)


@dataclass(frozen=True)
class Weights:
    """A checkpoint as one rank sees it through one loader, which describes the `get_*weights*` methods."""

    tensors: Tensors
    ranks: Ranks
    loader: WeightsLoader

    def with_loader(self, loader: WeightsLoader) -> Self:
        return replace(self, loader=loader)

    def get_vector(self, name: str, size: int, share: range | None = None) -> Tensor:
        """A gain or a bias, in float32."""
        name = self.tensors.stored_name(name)
        self.tensors.check(name, FLOATS, [size])
        return self.tensors.read(name, share or range(size)).float()

    def get_table(self, name: str, shape: Shape, dtypes: Collection[str] = FLOATS) -> Tensor:
        """A matrix that is no layer's weight, and so is never quantised. It is whole, and as it is stored."""
        name = self.tensors.stored_name(name)
        self.tensors.check(name, dtypes, shape)
        return self.tensors.read(name, *map(range, shape))

    def get_weights(self, prefix: str, shape: Shape) -> Layout:
        return self.loader.get_weights(self, self.tensors.stored_name(prefix), shape)

    def get_weights_col(self, prefix: str, shape: Shape, share: range | None = None) -> Layout:
        return self.loader.get_weights_col(self, self.tensors.stored_name(prefix), shape, share)

    def get_multi_weights_col(
        self, prefixes: Sequence[str], shapes: Sequence[Shape], shares: Sequence[range] = ()
    ) -> Stacked:
        return self.loader.get_multi_weights_col(self, list(map(self.tensors.stored_name, prefixes)), shapes, shares)

    def get_weights_col_packed(self, prefix: str, shape: Shape, sizes: Sequence[int]) -> Stacked:
        return self.loader.get_weights_col_packed(self, self.tensors.stored_name(prefix), shape, sizes)

    def get_weights_row(self, prefix: str, shape: Shape, share: range | None = None) -> Layout:
        return self.loader.get_weights_row(self, self.tensors.stored_name(prefix), shape, share)
