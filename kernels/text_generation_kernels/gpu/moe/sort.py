"""Sorting an MoE layer's rows by expert, on the device, into the tiles of a grouped GEMM.

This does the job of vLLM's `moe_align_block_size`. A token has a row for each of its top-k experts, and then one for
each slice of the shared expert.
"""

import torch
import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.gemm import tiles
from text_generation_kernels.gpu.gemm.kernel import GroupedSchedule
from text_generation_kernels.gpu.launch import jit, launch

# A program scans this many rows at a time.
_BLOCK = tl.constexpr(1024)


@jit()
def _load_matrix_ids(
    topk_ids_ptr: tl.tensor,
    expert_map_ptr: tl.tensor,
    rows: tl.tensor,
    num_rows: tl.tensor,
    num_routed: tl.tensor,
    top_k: tl.constexpr,
    num_shared_slices: tl.constexpr,
) -> tl.tensor:
    """Returns the index of each row's expert in the stack, or -1 if the row is skipped or belongs to another stack."""
    token = rows // (top_k + num_shared_slices)
    column = rows % (top_k + num_shared_slices)
    is_routed = (rows < num_rows) & (column < top_k)
    expert_ids = tl.load(topk_ids_ptr + token * top_k + column, is_routed, other=-1).to(tl.int32)
    # The shared expert's slices are numbered after the routed experts.
    expert_ids = tl.where(column < top_k, expert_ids, num_routed + column - top_k)
    return tl.load(expert_map_ptr + expert_ids, (rows < num_rows) & (expert_ids >= 0), other=-1)


@jit("num_rows", "max_tiles")
def _moe_sort_kernel(
    topk_ids_ptr: tl.tensor,
    expert_map_ptr: tl.tensor,
    schedule: GroupedSchedule,
    counter_ptr: tl.tensor,
    num_routed: tl.tensor,
    num_rows: tl.tensor,
    max_tiles: tl.tensor,
    top_k: tl.constexpr,
    num_shared_slices: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """A program takes one expert. Which tiles the expert gets depends on timing, but no row's result does."""
    expert = tl.program_id(0)
    offsets = tl.arange(0, _BLOCK)

    # Count this expert's rows.
    matches = tl.full([_BLOCK], 0, tl.int32)
    for start in range(0, num_rows, _BLOCK):
        matrix_ids = _load_matrix_ids(
            topk_ids_ptr, expert_map_ptr, start + offsets, num_rows, num_routed, top_k, num_shared_slices
        )
        if expert == 0:
            tl.store(schedule.matrix_ids + start + offsets, matrix_ids, start + offsets < num_rows)
        matches += (matrix_ids == expert).to(tl.int32)
    num_expert_rows = tl.sum(matches)
    num_expert_tiles = tl.cdiv(num_expert_rows, BLOCK_M)

    # Claim tiles for them. The counter's high half counts claimed tiles, and its low half the programs that claimed.
    previous = tl.atomic_add(counter_ptr, (num_expert_tiles.to(tl.int64) << 32) + 1, sem="relaxed")
    first_tile = (previous >> 32).to(tl.int32)
    for start in range(0, num_expert_tiles, _BLOCK):
        tile = start + offsets
        tile_ptrs = schedule.tiles + 2 * (first_tile + tile)
        tl.store(tile_ptrs, expert, tile < num_expert_tiles)
        tl.store(tile_ptrs + 1, tl.minimum(num_expert_rows - tile * BLOCK_M, BLOCK_M), tile < num_expert_tiles)
    # The last program to claim resets the counter, and marks the unclaimed tiles as empty.
    if previous.to(tl.int32) == tl.num_programs(0) - 1:
        tl.store(counter_ptr, 0)
        for start in range(first_tile + num_expert_tiles, max_tiles, _BLOCK):
            tl.store(schedule.tiles + 2 * (start + offsets) + 1, 0, start + offsets < max_tiles)

    # List the rows in the claimed tiles.
    position = first_tile * BLOCK_M
    for start in range(0, tl.where(num_expert_rows > 0, num_rows, 0), _BLOCK):
        matrix_ids = _load_matrix_ids(
            topk_ids_ptr, expert_map_ptr, start + offsets, num_rows, num_routed, top_k, num_shared_slices
        )
        matches = (matrix_ids == expert).to(tl.int32)
        tl.store(schedule.sorted_rows + position + tl.cumsum(matches, 0) - 1, start + offsets, matches > 0)
        position += tl.sum(matches)


class ExpertSorter:
    """Builds the grouped GEMM schedules of one MoE layer."""

    def __init__(self, num_routed: int, num_shared_slices: int, device: torch.device) -> None:
        self._num_routed = num_routed
        self._num_shared_slices = num_shared_slices
        # The kernel leaves this at zero.
        self._counter = torch.zeros(1, dtype=torch.int64, device=device)

    def sort(self, topk_ids: Tensor, expert_map: Tensor, num_matrices: int) -> GroupedSchedule:
        """Schedules the rows of one stack of experts. `expert_map` has each expert's index in the stack, or -1."""
        num_tokens, top_k = topk_ids.shape
        num_rows = num_tokens * (top_k + self._num_shared_slices)
        block_m = tiles.choose_grouped_block_m(num_rows, len(expert_map))
        # This is enough however the rows fall, since only an expert's last tile can be short.
        max_tiles = min(num_rows, num_rows // block_m + num_matrices)
        schedule = GroupedSchedule(
            tiles=expert_map.new_empty(max_tiles, 2),
            sorted_rows=expert_map.new_empty(max_tiles, block_m),
            matrix_ids=expert_map.new_empty(num_rows),
        )
        launch(
            _moe_sort_kernel,
            (num_matrices,),
            topk_ids,
            expert_map,
            schedule,
            self._counter,
            self._num_routed,
            num_rows,
            max_tiles,
            top_k,
            self._num_shared_slices,
            block_m,
            num_warps=8,
        )
        return schedule
