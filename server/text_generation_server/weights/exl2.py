"""The loader for ExLlamaV2's exl2 format, in which the inputs are permuted and each group has its own bit width.

q_weight     int32 [words, outputs]        codes, packed along the permuted inputs
q_invperm    int32 [inputs]                each input's position in the permuted order
q_groups     int16 [2 × groups]            each group's bit width, and its first row of `q_weight`
q_scale      int32 [groups, outputs / 8]   4-bit codes s, for a scale of (s + 1)² × q_scale_max / 256
q_scale_max  float [groups]
"""

import math
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_kernels.layouts import GroupedInteger, Shape, as_slice
from text_generation_server.checkpoint.quant_config import FormatFamily
from text_generation_server.checkpoint.safetensors_headers import FLOATS
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.loader import LayerFormat, WeightsLoader
from text_generation_server.weights.packing import Packing, round_up
from text_generation_server.weights.scales import ScaleRegion, check_finite
from text_generation_server.weights.tensors import Tensors

_BIT_WIDTHS = (2, 3, 4, 5, 6, 8)
_SCALE_PACKING = Packing(4)
# The stored outputs are padded to a multiple of this.
_OUTPUT_ALIGNMENT = 32
# About this many codes are put in order at a time, which bounds the temporaries.
_SLAB_CODES = 1 << 22


class _Group(NamedTuple):
    """Consecutive inputs, in the permuted order, that have the same bit width."""

    packing: Packing
    # The group's first row of `q_weight`.
    first_row: int
    positions: range


class Exl2Loader(WeightsLoader):
    """The loader for a layer in exl2."""

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> LayerFormat:
        num_outputs, num_inputs = shape
        padded_outputs = round_up(num_outputs, _OUTPUT_ALIGNMENT)
        num_groups = _stored_length(tensors, f"{prefix}.q_scale_max")
        num_words = _stored_length(tensors, f"{prefix}.q_weight")
        tensors.check(f"{prefix}.q_weight", ["I32"], [num_words, padded_outputs])
        tensors.check(f"{prefix}.q_invperm", ["I32"], [num_inputs])
        tensors.check(f"{prefix}.q_scale_max", FLOATS, [num_groups])
        tensors.check(f"{prefix}.q_groups", ["I16"], [2 * num_groups])
        tensors.check(f"{prefix}.q_scale", ["I32"], [num_groups, _SCALE_PACKING.num_words(padded_outputs)])
        names = tensors.present(prefix, ["q_weight", "q_invperm", "q_scale_max", "q_groups", "q_scale"])
        return LayerFormat("exl2", FormatFamily.EXL2.aliases(), names)

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> GroupedInteger:
        _, num_inputs = shape
        groups = _read_groups(tensors, prefix, num_inputs)
        positions = _read_permutation(tensors, f"{prefix}.q_invperm")[as_slice(columns)]
        group_ends = torch.tensor([group.positions.stop for group in groups])
        group_index = torch.bucketize(positions, group_ends, right=True)
        region = ScaleRegion.covering(torch.arange(rows.start, rows.stop), group_index)

        merged_groups = _merge_equal_widths(groups[as_slice(region.groups)])
        offsets = positions - merged_groups[0].positions.start

        stored = [
            group.packing.read_columns(
                tensors, f"{prefix}.q_weight", rows, range(len(group.positions)), group.first_row
            )
            for group in merged_groups
        ]
        codes = torch.empty(len(rows), len(columns), dtype=torch.int8)
        slab_rows = math.ceil(_SLAB_CODES / len(columns))
        for start in range(0, len(rows), slab_rows):
            slab = range(len(rows))[start : start + slab_rows]
            permuted = torch.cat([part.cut(slab, part.columns).unpack() for part in stored], dim=1)
            codes[as_slice(slab)] = permuted.gather(1, offsets.expand(len(slab), -1))

        scale_codes = _SCALE_PACKING.read_rows(tensors, f"{prefix}.q_scale", region.groups, rows).unpack().T
        # The squares are at most 256, so bfloat16 holds them exactly.
        scales = region.grid((scale_codes + 1).bfloat16().square())
        scale_max = check_finite(f"{prefix}.q_scale_max", tensors.read(f"{prefix}.q_scale_max", region.groups))
        factors = scales.with_factors(region.grid(scale_max[None].float() / 256).values)
        return GroupedInteger(codes, scales, factors=factors)


def _stored_length(tensors: Tensors, name: str) -> int:
    """Returns the size of a tensor's first axis. A scalar or empty tensor gives 1, so that it fails its shape check."""
    shape = tensors.header(name).shape
    return max(shape[0], 1) if shape else 1


def _read_permutation(tensors: Tensors, name: str) -> Tensor:
    positions = tensors.read(name).long()
    if not torch.equal(positions.sort().values, torch.arange(len(positions))):
        raise StartupError(f"Tensor {name} is not a permutation of the {len(positions)} inputs")
    return positions


def _read_groups(tensors: Tensors, prefix: str, num_inputs: int) -> list[_Group]:
    name = f"{prefix}.q_groups"
    num_words, _ = tensors.header(f"{prefix}.q_weight").shape
    # The values are unsigned, though their dtype is signed.
    bit_widths, first_rows = (tensors.read(name).int() & 0xFFFF).view(-1, 2).T.tolist()
    if first_rows[0] != 0:
        raise StartupError(f"Tensor {name} starts its first group at row {first_rows[0]} of q_weight, not at 0")
    end_rows = [*first_rows[1:], num_words]

    groups: list[_Group] = []
    position = 0
    for index, (bits, first_row, end_row) in enumerate(zip(bit_widths, first_rows, end_rows, strict=True)):
        if bits not in _BIT_WIDTHS:
            raise StartupError(f"Tensor {name} gives group {index} a width of {bits} bits, which exl2 does not have")
        packing = Packing(bits, is_signed=True)
        num_rows = end_row - first_row
        if index == len(bit_widths) - 1:
            # Only the last group may end in the middle of a word.
            group_size = num_inputs - position
            leftover_bits = 0
        else:
            group_size, leftover_bits = divmod(num_rows * packing.word_bits, bits)
        if group_size <= 0 or leftover_bits or packing.num_words(group_size) != num_rows:
            raise StartupError(
                f"Tensor {name} does not fit {num_words} rows of q_weight and {num_inputs} inputs, at group {index}"
            )
        groups.append(_Group(packing, first_row, range(position, position + group_size)))
        position += group_size
    return groups


def _merge_equal_widths(groups: list[_Group]) -> list[_Group]:
    """Merges neighbours with the same bit width. Groups end on word boundaries, so those unpack as one."""
    merged = []
    for _, same_width in groupby(groups, lambda group: group.packing):
        neighbours = list(same_width)
        first = neighbours[0]
        merged.append(first._replace(positions=range(first.positions.start, neighbours[-1].positions.stop)))
    return merged
