"""The dry run, which builds a model from its tensors' headers alone.

It lists the model's matrices and their formats, and raises whatever error the headers show would stop a real load.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from text_generation_kernels.layouts import Dense, Layout, Shape
from text_generation_kernels.moe import Expert, ExpertReader, RouterGuess
from text_generation_kernels.reference import ReferenceBackend, ReferenceMoE
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.layers.builder import Builder
from text_generation_server.model_loader.build import build_model
from text_generation_server.model_loader.source import ModelSource
from text_generation_server.models.model import Model
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.loader import LayerFormat, Weights, WeightsLoader
from text_generation_server.weights.tensors import Tensors

# Which of the `Builder`'s loaders reads a matrix. Embeddings and MoE routers are "stored": they are never quantised.
Role = Literal["linear", "stored", "head"]


@dataclass(frozen=True)
class MatrixInfo:
    """A weight matrix of the checkpoint. `shape` and `stored_bytes` are those of the whole matrix, not of a shard."""

    prefix: str
    role: Role
    shape: Shape
    format: LayerFormat
    stored_bytes: int
    # The shape of this rank's shard.
    local_shape: Shape

    @property
    def num_local_weights(self) -> int:
        return math.prod(self.local_shape)


@dataclass(frozen=True)
class DryRunResult:
    """The result of a dry run."""

    # It has shapes but no weights, so it cannot run.
    model: Model
    # A tied matrix is listed twice, once in each role.
    matrices: list[MatrixInfo]
    # The bytes of the matrices that are not listed: derived ones, such as MLA's W_UK and W_UV, and plain tables.
    other_bytes: int
    # The names of the tensors that the model deliberately leaves out.
    skipped: frozenset[str]
    # The matrices of each of this rank's routed experts, which are among `matrices` too.
    routed_experts: list[list[MatrixInfo]]
    # The names of the tensors that a load reads, in its order.
    tensor_order: list[str]

    def used_tensors(self, with_routed_experts: bool) -> list[str]:
        if with_routed_experts:
            return self.tensor_order
        routed = {name for expert in self.routed_experts for matrix in expert for name in matrix.format.tensors}
        return [name for name in self.tensor_order if name not in routed]

    @property
    def distinct_matrices(self) -> list[MatrixInfo]:
        """The matrices as the checkpoint stores them, with a tied one listed once."""
        return list({matrix.prefix: matrix for matrix in self.matrices}.values())

    @property
    def aliases(self) -> list[str]:
        """The `--quantize` values that name the checkpoint's formats, those that cover the most weights first."""
        num_weights = Counter[str]()
        for matrix in self.matrices:
            num_weights.update(dict.fromkeys(matrix.format.aliases, matrix.num_local_weights))
        return [alias for alias, _ in num_weights.most_common()]


def dry_run_model(source: ModelSource, ranks: Ranks, speculative: bool = False) -> DryRunResult:
    """Makes a dry run of loading one rank's shard."""
    tensors = _ZeroTensors(source.headers, container=source.container())
    backend = DryRunBackend()
    matrices: list[MatrixInfo] = []
    moe_ops = _ListingMoE(backend, matrices)
    order: list[str] = []
    tensors.on_first_use = order.append
    builder = Builder(
        backend=backend,
        moe_ops=moe_ops,
        weights=Weights(tensors, ranks),
        loader=_ListingLoader(source.loader, "linear", matrices),
        stored_loader=_ListingLoader(source.loader, "stored", matrices),
        head_loader=_ListingLoader(source.loader, "head", matrices),
        speculative=speculative,
    )
    model = build_model(source.model_config, builder)
    # A tensor that nothing read would mean that the model silently differs from the checkpoint.
    if unused := sorted(tensors.unused):
        others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise StartupError(
            f"The model that {tensors.config_name} describes has no use for tensor {tensors.label(unused[0])}{others}"
        )
    return DryRunResult(model, matrices, backend.other_bytes, frozenset(tensors.skipped), moe_ops.routed_experts, order)


class _ZeroTensors(Tensors):
    """A checkpoint's tensors, which read as zeros without opening a file."""

    def read(self, name: str, *ranges: range) -> Tensor:
        self.use(name)
        return torch.zeros([len(indices) for indices in ranges])


class _Placeholder(Dense):
    """A layout with no values, which stands for a listed matrix."""


@dataclass(frozen=True)
class _ListingLoader(WeightsLoader):
    """A loader that checks each matrix with `source`, and adds it to `matrices` instead of reading it."""

    source: WeightsLoader
    role: Role
    matrices: list[MatrixInfo] = field(compare=False)

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> LayerFormat:
        return self.source.describe(tensors, prefix, shape)

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> Dense:
        stored_format = self.describe(tensors, prefix, shape)
        for name in stored_format.tensors:
            tensors.use(name)
        stored_bytes = sum(tensors.header(name).nbytes for name in stored_format.tensors)
        self.matrices.append(
            MatrixInfo(prefix, self.role, shape, stored_format, stored_bytes, (len(rows), len(columns)))
        )
        return _Placeholder(torch.empty(len(rows), len(columns), device="meta"))


class _ListingMoE(ReferenceMoE):
    """MoE ops that note which of the listed `matrices` belong to routed experts."""

    def __init__(self, backend: ReferenceBackend, matrices: list[MatrixInfo]) -> None:
        super().__init__(backend)
        self._matrices = matrices
        self.routed_experts: list[list[MatrixInfo]] = []

    def load_experts(
        self,
        routed: Sequence[ExpertReader],
        shared: Expert | None,
        swiglu_limit: float,
        guess: RouterGuess | None = None,
    ) -> None:
        for reader in routed:
            first = len(self._matrices)
            self.load_expert(reader)
            self.routed_experts.append(self._matrices[first:])


class DryRunBackend(ReferenceBackend):
    """A back end that packs nothing, and counts the bytes of the matrices that no loader has listed."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self.other_bytes = 0

    def pack_matrix(self, weight: Layout, bias: Tensor | None = None) -> None:  # type: ignore[override]
        if isinstance(weight, Dense) and not isinstance(weight, _Placeholder):
            # A matrix that is derived from a placeholder is on the meta device. A real load holds it in 16 bits.
            itemsize = torch.bfloat16.itemsize if weight.values.is_meta else weight.values.itemsize
            self.other_bytes += weight.values.numel() * itemsize
