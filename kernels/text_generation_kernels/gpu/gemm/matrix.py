"""A packed weight matrix, in the form that the GEMM kernel reads, and how such matrices are sliced, stacked and fused.

Whatever its groups, a quantised matrix has one form, in which each aligned group of `group_size` inputs shares a scale.
Act-order, odd group sizes and a shard boundary inside a group need inputs to be moved or padded for that. The matrix
then has a `permutation`, and the activations are permuted to match before each GEMM.

Inputs whose codes have the same bit width lie together, in a *segment*. Only mixed-precision formats such as EXL2 have
more than one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from text_generation_kernels.gpu.launch import cdiv

# The most inputs, or outputs, that share a packed scale. Each segment is padded to a multiple of it.
SCALE_BLOCK = 128
# The values of a table or a codebook are int8s, raised by this much to be unsigned.
ITEM_BIAS = 128


class WeightFormat(NamedTuple):
    """The properties of a packed matrix that a kernel is compiled for."""

    # "dense", "integer", "unsigned", "table", "codebook" or a `FloatEncoding`.
    encoding: str
    # The bits of a code, in each segment.
    bit_widths: tuple[int, ...] = (8,)
    # A scale is shared by `group_size` inputs of `outputs_per_scale` outputs.
    group_size: int = SCALE_BLOCK
    outputs_per_scale: int = 1
    # True if all of a row's groups have the same scale, which is then stored once.
    has_one_group: bool = False
    # If `scale_bits` is 4 or 8, scales and offsets are codes of that width, and stand for base + step × code.
    scale_bits: int = 0
    scale_base: float = 0.0
    scale_step: float = 1.0
    # The groups that share an element of `output_factors` and `offset_factors`.
    groups_per_factor: int = 1
    # A table's 16 bytes, as two little-endian int64s.
    table: tuple[int, int] = (0, 0)
    # The weights that a code stands for, and whether each has a sign bit. Only a codebook has others than these.
    vector_size: int = 1
    has_signs: bool = False


class MatrixTensors(NamedTuple):
    """The tensors of one or more matrices of the same format and shape. Inside a kernel, these are pointers."""

    # [matrices, outputs, a row's bytes or dense values]. A row has its segments end to end. A segment of 3, 5 or 6 bits
    # has a bit plane of each code's low 2 or 4 bits, then a plane of the rest. Integer codes are offset to be unsigned.
    # A codebook's indices have a plane of their low 8 bits and a plane of the rest, and then come the signs.
    codes: Any
    # These three are [matrices, groups, outputs / outputs_per_scale]. With scales of 4 bits, a byte of `scales` or
    # `offsets` holds two groups, the first in its low half.
    scales: Any = None
    zeros: Any = None
    offsets: Any = None
    # Second-level scales that all outputs share: [matrices, groups].
    factors: Any = None
    # Each output's own second level of `scales` and of `offsets`: [matrices, groups / groups_per_factor, outputs].
    output_factors: Any = None
    offset_factors: Any = None
    # [matrices, outputs]
    bias: Any = None
    # [entries, vector_size]. All the matrices that use a codebook share this tensor.
    codebook: Any = None


# The axis of the outputs, in each of the `MatrixTensors` that has one.
_OUTPUT_AXES = {"codes": 1, "scales": 2, "zeros": 2, "offsets": 2, "output_factors": 2, "offset_factors": 2, "bias": 1}
# The axis of the matrices, likewise.
_MATRIX_AXES = dict.fromkeys([*_OUTPUT_AXES, "factors"], 0)


@dataclass(frozen=True)
class GpuMatrix:
    """A packed weight matrix, or a stack of them: one for each head or expert."""

    format: WeightFormat
    tensors: MatrixTensors
    num_inputs: int
    # The packed input at which each segment ends.
    segment_ends: tuple[int, ...]
    # [matrices, packed inputs]: the original index of each packed input, or -1 for padding.
    permutation: Tensor | None = None

    @property
    def num_matrices(self) -> int:
        return len(self.tensors.codes)

    @property
    def num_outputs(self) -> int:
        return int(self.tensors.codes.shape[1])

    @property
    def num_packed_inputs(self) -> int:
        """The number of inputs, with their padding."""
        return self.segment_ends[-1]

    @property
    def stack_key(self) -> tuple[object, ...]:
        """A key that is equal for matrices that can be stacked."""
        tensor_types = [None if x is None else (x.dtype, *x.shape[1:]) for x in (*self.tensors, self.permutation)]
        return self.format, self.num_inputs, self.segment_ends, id(self.tensors.codebook), *tensor_types

    def slice_outputs(self, outputs: range) -> Self:
        """Returns a view of some outputs. The range must not divide outputs that share a scale."""
        sliced = {}
        for name, axis in _OUTPUT_AXES.items():
            step = self.format.outputs_per_scale if name in ("scales", "zeros", "offsets") else 1
            sliced[name] = _slice(getattr(self.tensors, name), axis, _scaled_slice(outputs, step))
        return replace(self, tensors=self.tensors._replace(**sliced))

    def can_slice_inputs(self, step: int) -> bool:
        """Returns True if `slice_inputs` can cut this matrix at every multiple of `step`."""
        is_one_plane = self.format.bit_widths in ((2,), (4,), (8,)) and self.tensors.codebook is None
        return is_one_plane and self.permutation is None and self.tensors.bias is None and step % SCALE_BLOCK == 0

    def slice_inputs(self, inputs: range) -> Self:
        """Returns a view of some inputs."""
        weight_format = self.format
        whole = self.tensors

        def slice_groups(x: Tensor | None, groups_per_element: int = 1) -> Tensor | None:
            if weight_format.has_one_group:
                return x
            return _slice(x, 1, _scaled_slice(inputs, weight_format.group_size * groups_per_element))

        groups_per_scale_element = 2 if weight_format.scale_bits == 4 else 1
        tensors = MatrixTensors(
            codes=whole.codes[..., _scaled_slice(inputs, 8 // weight_format.bit_widths[0])],
            scales=slice_groups(whole.scales, groups_per_scale_element),
            zeros=slice_groups(whole.zeros),
            offsets=slice_groups(whole.offsets, groups_per_scale_element),
            factors=slice_groups(whole.factors),
            output_factors=slice_groups(whole.output_factors, weight_format.groups_per_factor),
            offset_factors=slice_groups(whole.offset_factors, weight_format.groups_per_factor),
        )
        return replace(self, tensors=tensors, num_inputs=len(inputs), segment_ends=(len(inputs),))


def stack(matrices: Sequence[GpuMatrix]) -> GpuMatrix:
    """Stacks matrices that have the same `stack_key`."""
    permutation = _concat([matrix.permutation for matrix in matrices], 0)
    return replace(matrices[0], tensors=_concat_tensors(matrices, _MATRIX_AXES), permutation=permutation)


def fuse_outputs(parts: Sequence[GpuMatrix]) -> list[GpuMatrix]:
    """Concatenates neighbouring matrices along their outputs wherever their formats allow, to save launches."""
    fused = [parts[0]]
    for part in parts[1:]:
        previous = fused[-1]
        if _can_fuse(previous, part):
            fused[-1] = replace(previous, tensors=_concat_tensors([previous, part], _OUTPUT_AXES))
        else:
            fused.append(part)
    return fused


def _can_fuse(first: GpuMatrix, second: GpuMatrix) -> bool:
    if first.num_outputs % first.format.outputs_per_scale:
        return False
    # Empty slices compare everything but the number of outputs.
    if first.slice_outputs(range(0)).stack_key != second.slice_outputs(range(0)).stack_key:
        return False
    shared_by_outputs = (first.permutation, second.permutation), (first.tensors.factors, second.tensors.factors)
    return all(a is None or b is None or torch.equal(a, b) for a, b in shared_by_outputs)


def _concat_tensors(matrices: Sequence[GpuMatrix], axes: dict[str, int]) -> MatrixTensors:
    """Concatenates the tensors that `axes` names, and takes the others from the first matrix."""
    joined = {name: _concat([getattr(part.tensors, name) for part in matrices], axis) for name, axis in axes.items()}
    return matrices[0].tensors._replace(**joined)


def _scaled_slice(indices: range, step: int) -> slice:
    """Returns the slice that covers `indices` on an axis with one element for each `step` of them."""
    return slice(indices.start // step, cdiv(indices.stop, step))


def _slice(x: Tensor | None, axis: int, part: slice) -> Tensor | None:
    if x is None:
        return None
    leading_axes = (slice(None),) * axis
    return x[*leading_axes, part]


def _concat(parts: Sequence[Any], axis: int) -> Tensor | None:
    return None if parts[0] is None else torch.cat(list(parts), axis)
