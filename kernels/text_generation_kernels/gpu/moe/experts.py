"""The fused MoE: sort the rows by expert, run two grouped GEMMs, and sum each token's rows. The host never waits.

Experts of one format and shape are stacked, and a stack takes the same few launches however many experts it has. Most
checkpoints make one stack a layer.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.gemm.kernel import Gemm, GroupedSchedule
from text_generation_kernels.gpu.gemm.matrix import GpuMatrix, fuse_outputs, stack
from text_generation_kernels.gpu.launch import cdiv, jit, launch
from text_generation_kernels.gpu.moe.sort import ExpertSorter
from text_generation_kernels.gpu.numerics import downcast
from text_generation_kernels.moe import Expert, TopK

# A program of the sum takes this many tokens and columns.
_SUM_BLOCK_M = tl.constexpr(4)
_SUM_BLOCK_N = tl.constexpr(256)


class _Mlp(NamedTuple):
    """The matrices of one expert, or of a stack of experts."""

    # This is one fused matrix, or two if their formats differ.
    gate_up: list[GpuMatrix]
    down: GpuMatrix

    @property
    def stack_key(self) -> tuple[object, ...]:
        return tuple(matrix.stack_key for matrix in (*self.gate_up, self.down))


class _ExpertStack(NamedTuple):
    mlp: _Mlp
    # The index of each of the layer's experts in this stack, or -1.
    expert_map: Tensor


@jit("num_tokens")
def _moe_sum_kernel(
    expert_out_ptr: tl.tensor,
    topk: TopK,
    shared_out_ptr: tl.tensor,
    out_ptr: tl.tensor,
    hidden_size: tl.tensor,
    num_tokens: tl.tensor,
    top_k: tl.constexpr,
    num_shared_slices: tl.constexpr,
) -> None:
    """Computes each token's weighted sum of its routed experts' rows, plus the shared expert's."""
    token = (tl.program_id(0).to(tl.int64) * _SUM_BLOCK_M + tl.arange(0, _SUM_BLOCK_M))[:, None]
    columns = (tl.program_id(1) * _SUM_BLOCK_N + tl.arange(0, _SUM_BLOCK_N))[None, :]
    mask = (token < num_tokens) & (columns < hidden_size)
    acc = tl.full(mask.shape, 0, tl.float32)
    if shared_out_ptr is not None:
        acc += tl.load(shared_out_ptr + token * hidden_size + columns, mask).to(tl.float32)
    for index in tl.static_range(top_k + num_shared_slices):
        row_ptrs = expert_out_ptr + (token * (top_k + num_shared_slices) + index) * hidden_size + columns
        if index < top_k:
            # The row of a negative id was never written, and may hold NaN.
            is_used = tl.load(topk.ids + token * top_k + index, token < num_tokens, other=-1) >= 0
            weight = tl.load(topk.weights + token * top_k + index, is_used, other=0.0)
            acc += weight * tl.load(row_ptrs, mask & is_used, other=0.0).to(tl.float32)
        else:
            acc += tl.load(row_ptrs, mask).to(tl.float32)
    tl.store(out_ptr + token * hidden_size + columns, downcast(acc, out_ptr.dtype.element_ty), mask)


class FusedExperts:
    """The packed experts of one MoE layer, or a dense MLP as a shared expert alone.

    Where its format allows, the shared expert is sliced into experts of the routed ones' shape, which every token
    takes with a weight of 1. It then needs no launches of its own.
    """

    def __init__(
        self, routed: Sequence[Expert], shared: Expert | None, swiglu_limit: float, device: torch.device
    ) -> None:
        routed_mlps = [_fuse_gate_up(expert) for expert in routed]
        shared_slices = _slice_shared_expert(shared, like=routed_mlps[0]) if shared and routed_mlps else []
        self._swiglu_limit = float(swiglu_limit)
        self._num_shared_slices = len(shared_slices)
        self._unsliced_shared = _fuse_gate_up(shared) if shared and not shared_slices else None
        self._stacks = _stack_experts(routed_mlps + shared_slices, device)
        self._sorter = ExpertSorter(len(routed_mlps), len(shared_slices), device)

    def __call__(self, gemm: Gemm, x: Tensor, topk: TopK | None) -> Tensor:
        num_tokens, hidden_size = x.shape
        if topk is None and self._num_shared_slices:
            # The slices run only in the grouped GEMMs, so each token gets one routed expert that is skipped.
            skipped = x.new_full((num_tokens, 1), -1, dtype=torch.int64)
            topk = TopK(skipped, skipped.float())
        shared_out = None if self._unsliced_shared is None else self._run_mlp(gemm, x, self._unsliced_shared)
        if topk is None:
            return torch.zeros_like(x) if shared_out is None else shared_out

        topk = TopK(topk.ids.contiguous(), topk.weights.contiguous())
        top_k = topk.ids.shape[1]
        expert_out = x.new_empty(num_tokens * (top_k + self._num_shared_slices), hidden_size)
        out = x.new_empty(num_tokens, hidden_size)
        for mlp, expert_map in self._stacks:
            self._run_mlp(gemm, x, mlp, self._sorter.sort(topk.ids, expert_map, mlp.down.num_matrices), expert_out)
        launch(
            _moe_sum_kernel,
            (cdiv(num_tokens, _SUM_BLOCK_M.value), cdiv(hidden_size, _SUM_BLOCK_N.value)),
            expert_out,
            topk,
            shared_out,
            out,
            hidden_size,
            num_tokens,
            top_k,
            self._num_shared_slices,
        )
        return out

    def _run_mlp(
        self, gemm: Gemm, x: Tensor, mlp: _Mlp, schedule: GroupedSchedule | None = None, out: Tensor | None = None
    ) -> Tensor:
        gate_up = gemm.linear(x, mlp.gate_up, schedule=schedule)
        return gemm.linear(gate_up, [mlp.down], self._swiglu_limit, schedule, out)


def _fuse_gate_up(expert: Expert) -> _Mlp:
    return _Mlp(fuse_outputs([expert.gate, expert.up]), expert.down)


def _slice_shared_expert(shared: Expert, like: _Mlp) -> list[_Mlp]:
    """Slices the shared expert into experts that stack with `like`. Returns no slices if that cannot be done."""
    gate, up, down = shared
    shared_size = down.num_inputs
    intermediate_size = like.down.num_inputs
    if shared_size == intermediate_size:
        slices = [_fuse_gate_up(shared)]
    elif shared_size % intermediate_size == 0 and down.can_slice_inputs(intermediate_size):
        slices = []
        for start in range(0, shared_size, intermediate_size):
            part = range(start, start + intermediate_size)
            gate_up = fuse_outputs([gate.slice_outputs(part), up.slice_outputs(part)])
            slices.append(_Mlp(gate_up, down.slice_inputs(part)))
    else:
        return []
    return slices if all(mlp.stack_key == like.stack_key for mlp in slices) else []


def _stack_experts(mlps: Sequence[_Mlp], device: torch.device) -> list[_ExpertStack]:
    """Makes a stack for each format and shape among `mlps`."""
    ids_by_key = defaultdict[object, list[int]](list)
    for expert_id, mlp in enumerate(mlps):
        ids_by_key[mlp.stack_key].append(expert_id)
    stacks = []
    for expert_ids in ids_by_key.values():
        members = [mlps[expert_id] for expert_id in expert_ids]
        gate_up = [stack(parts) for parts in zip(*(member.gate_up for member in members), strict=True)]
        down = stack([member.down for member in members])
        expert_map = torch.full((len(mlps),), -1, dtype=torch.int32)
        expert_map[expert_ids] = torch.arange(len(expert_ids), dtype=torch.int32)
        stacks.append(_ExpertStack(_Mlp(gate_up, down), expert_map.to(device)))
    return stacks
