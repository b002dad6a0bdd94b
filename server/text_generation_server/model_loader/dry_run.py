"""Building a model from its tensors' headers alone, to learn its layers and whatever would stop it loading."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from text_generation_kernels.layouts import Dense, Layout, Shape
from text_generation_kernels.reference import ReferenceBackend
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.layers.builder import Builder
from text_generation_server.model_loader.source import Source
from text_generation_server.models.model import Model
from text_generation_server.models.registry import model_class
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.loader import Format, Weights, WeightsLoader
from text_generation_server.weights.tensors import Tensors

# Which of `Builder`'s views reads a matrix. Embeddings and expert routers are "stored": they are never quantised.
Role = Literal["linear", "stored", "head"]


@dataclass(frozen=True)
class Matrix:
    prefix: str
    role: Role
    # Of the whole matrix, as are the bytes of its tensors.
    shape: Shape
    format: Format
    stored_bytes: int
    # How many of its weights the rank holds.
    held: int


@dataclass(frozen=True)
class Survey:
    """`model` has shapes but no values. A tied matrix is listed in both its roles."""

    model: Model
    matrices: list[Matrix]
    # Of the matrices that layers keep beside those: the ones that they work out, and tables that are no layer's.
    other_bytes: int
    # The tensors that the model knowingly leaves out.
    skipped: frozenset[str]

    @property
    def aliases(self) -> list[str]:
        """The `--quantize` values that name the checkpoint's formats, those that cover the most weights first."""
        covered = Counter[str]()
        for matrix in self.matrices:
            covered.update(dict.fromkeys(matrix.format.aliases, matrix.held))
        return [alias for alias, _ in covered.most_common()]


def survey(source: Source, ranks: Ranks, speculative: bool = False) -> Survey:
    tensors, matrices = _HeadersOnly(source.headers), list[Matrix]()
    roles: tuple[Role, ...] = "linear", "stored", "head"
    linear, stored, head = (Weights(tensors, ranks, _Recorder(source.loader, role, matrices)) for role in roles)
    backend = NoBackend()
    model = model_class(source.model_config.model_type)(
        source.config, Builder(backend, linear, stored, head, speculative)
    )
    if unused := sorted(tensors.unused):
        others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise StartupError(f"The model that config.json describes has no use for tensor {unused[0]}{others}")
    return Survey(model, matrices, backend.other_bytes, frozenset(tensors.skipped))


class _HeadersOnly(Tensors):
    def read(self, name: str, *ranges: range) -> Tensor:
        self.use(name)
        return torch.zeros([len(indices) for indices in ranges])


class _Placeholder(Dense):
    """Stands for a stored matrix."""


@dataclass(frozen=True)
class _Recorder(WeightsLoader):
    source: WeightsLoader
    role: Role
    matrices: list[Matrix] = field(compare=False)

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> Format:
        return self.source.describe(tensors, prefix, shape)

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> Dense:
        stored = self.describe(tensors, prefix, shape)
        for name in stored.tensors:
            tensors.use(name)
        size = sum(tensors.header(name).nbytes for name in stored.tensors)
        self.matrices.append(Matrix(prefix, self.role, shape, stored, size, len(rows) * len(columns)))
        return _Placeholder(torch.empty(len(rows), len(columns), device="meta"))


class NoBackend(ReferenceBackend):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self.other_bytes = 0

    def pack_matrix(self, weight: Layout, bias: Tensor | None = None) -> None:  # type: ignore[override]
        if type(weight) is Dense:
            # What is worked out from a placeholder has no values, and would be held in the default dtype.
            self.other_bytes += weight.values.numel() * (2 if weight.values.is_meta else weight.values.itemsize)
