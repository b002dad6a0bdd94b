"""The weights loader interface, through which a layer reads its shard of a matrix in any stored format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from text_generation_kernels.layouts import Layout, Shape, Stacked
from text_generation_server.checkpoint.safetensors_headers import FLOATS
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.weights.tensors import Tensors

# Kernels work in blocks of this many inputs and outputs, so a shard that is cut at a multiple of it needs no padding.
SHARD_ALIGNMENT = 32


@dataclass(frozen=True)
class LayerFormat:
    """The stored format of one layer."""

    # A description for people, such as "GPTQ int4, groups of 32, act-order".
    name: str
    # The `--quantize` values that name this format, the most specific first. Unquantised weights have none.
    aliases: tuple[str, ...]
    # The names of all the layer's tensors except its bias, including those that `read` deliberately ignores.
    tensors: tuple[str, ...]


@dataclass(frozen=True)
class Weights:
    """A checkpoint's weights, as one rank sees them. A `WeightsLoader` reads the matrices of linear layers."""

    tensors: Tensors
    ranks: Ranks

    def get_vector(self, name: str, size: int, shard: range | None = None) -> Tensor:
        """Reads a vector, such as a bias or a norm's weight, in float32. By default it reads all of it."""
        name = self.tensors.stored_name(name)
        self.tensors.check(name, FLOATS, [size])
        return self.tensors.read(name, shard or range(size)).float()

    def get_table(self, name: str, shape: Shape, dtypes: Collection[str] = FLOATS) -> Tensor:
        """Reads a matrix that is not a linear layer's weight, and so is never quantised. It keeps its stored dtype."""
        name = self.tensors.stored_name(name)
        self.tensors.check(name, dtypes, shape)
        num_rows, num_columns = shape
        return self.tensors.read(name, range(num_rows), range(num_columns)).clone()

    def open_table(self, name: str, shape: Shape, dtypes: Collection[str]) -> Callable[[Sequence[int]], Tensor]:
        """Checks a table that stays on disk, and returns the function that reads some of its rows by their ids."""
        name = self.tensors.stored_name(name)
        self.tensors.check(name, dtypes, shape)
        self.tensors.leave_on_disk(name)
        return partial(self.tensors.read_rows, name)


class WeightsLoader(ABC):
    """A loader, which turns one stored format into an in-memory `Layout`.

    A subclass implements `describe` and `read`. The `get_*` methods, which have TGI's names, shard on top of those.

    `prefix` is a layer's name, and `shape` is the [outputs, inputs] of its whole matrix. A column shard has some of the
    outputs, and a row shard has some of the inputs. `shard` defaults to an even split, which is the same for the
    outputs of one matrix as for the inputs of the next.
    """

    @abstractmethod
    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> LayerFormat:
        """Checks the layer's tensors from their headers alone. `read` may assume that this has passed."""

    @abstractmethod
    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> Layout:
        """Reads exactly the outputs `rows` and the inputs `columns`, even if they cut through the format's groups."""

    def get_weights(self, weights: Weights, prefix: str, shape: Shape) -> Layout:
        """Reads a whole matrix, for a replicated layer."""
        num_outputs, _ = shape
        return self.get_weights_col(weights, prefix, shape, range(num_outputs))

    def get_weights_col(self, weights: Weights, prefix: str, shape: Shape, shard: range | None = None) -> Layout:
        """Reads this rank's outputs, for a column-parallel layer."""
        num_outputs, num_inputs = shape
        rows = shard or weights.ranks.shard_range(num_outputs, SHARD_ALIGNMENT)
        return self.read(weights.tensors, weights.tensors.stored_name(prefix), shape, rows, range(num_inputs))

    def get_weights_row(self, weights: Weights, prefix: str, shape: Shape, shard: range | None = None) -> Layout:
        """Reads this rank's inputs, for a row-parallel layer."""
        num_outputs, num_inputs = shape
        columns = shard or weights.ranks.shard_range(num_inputs, SHARD_ALIGNMENT)
        return self.read(weights.tensors, weights.tensors.stored_name(prefix), shape, range(num_outputs), columns)

    def get_multi_weights_col(
        self, weights: Weights, prefixes: Sequence[str], shapes: Sequence[Shape], shards: Sequence[range] = ()
    ) -> Stacked:
        """Reads a column shard of each of several layers, to be multiplied as one."""
        if not shards:
            shards = [weights.ranks.shard_range(num_outputs, SHARD_ALIGNMENT) for num_outputs, _ in shapes]
        layers = zip(prefixes, shapes, shards, strict=True)
        return Stacked(tuple(self.get_weights_col(weights, prefix, shape, shard) for prefix, shape, shard in layers))

    def get_weights_col_packed(self, weights: Weights, prefix: str, shape: Shape, sizes: Sequence[int]) -> Stacked:
        """Reads a column shard of each layer in a tensor that holds several, with `sizes` outputs each."""
        parts = []
        offset = 0
        for size in sizes:
            shard = weights.ranks.shard_range(size, SHARD_ALIGNMENT)
            parts.append(self.get_weights_col(weights, prefix, shape, range(offset + shard.start, offset + shard.stop)))
            offset += size
        return Stacked(tuple(parts))
