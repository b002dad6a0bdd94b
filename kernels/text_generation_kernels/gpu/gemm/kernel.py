"""The GEMM kernel. It serves every weight format, as a plain GEMM, batched by head or grouped by expert."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.device import Gpu
from text_generation_kernels.gpu.gemm import tiles
from text_generation_kernels.gpu.gemm.activations import Activations, prepare_activations
from text_generation_kernels.gpu.gemm.dequant import (
    K_ALIGNMENT,
    MatrixSizes,
    decode_codes,
    dequantize,
    load_codes,
    load_scales,
    segment_bytes,
)
from text_generation_kernels.gpu.gemm.matrix import GpuMatrix, MatrixTensors
from text_generation_kernels.gpu.gemm.tiles import GemmTile
from text_generation_kernels.gpu.launch import Strided, cdiv, jit, launch
from text_generation_kernels.gpu.numerics import dot, downcast

_MAX_SPLIT_K = tl.constexpr(tiles.MAX_SPLIT_K)
# Programs go through this many tiles along M before moving along N, so that both operands stay in the L2 cache.
_GROUP_SIZE_M = tl.constexpr(8)


class GroupedSchedule(NamedTuple):
    """The rows of a grouped GEMM, sorted into tiles so that all of a tile's rows use the same matrix."""

    # [tiles, 2]: each tile's matrix, and its number of rows, which may be 0.
    tiles: Any
    # [tiles, BLOCK_M]: each tile's rows.
    sorted_rows: Any
    # [M]: each row's matrix, or -1 if the row is in no tile.
    matrix_ids: Any


class _SplitKWorkspace(NamedTuple):
    # [tiles, splits, BLOCK_M, BLOCK_N]
    partial_sums: Any
    # The number of each tile's splits that have finished. These are zero between launches.
    counters: Any


@jit()
def _accumulate_segment(
    acc: tl.tensor,
    x_ptrs: tl.tensor,
    x_scale_ptrs: tl.tensor,
    mask_m: tl.tensor,
    weight: MatrixTensors,
    sizes: MatrixSizes,
    matrix_id: tl.tensor,
    n_start: tl.tensor,
    weight_ptrs: tl.tensor,
    bounds: tl.tuple,
    weight_format: tl.constexpr,
    bit_width: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """The main loop: adds the packed inputs from `k_low` to `k_high`, which lie within one segment, to `acc`."""
    segment_start, segment_end, k_low, k_high, K, num_x_rows = bounds
    offs_n = n_start + tl.arange(0, tile.BLOCK_N)
    mask_n = offs_n < sizes.N
    encoding: tl.constexpr = weight_format.encoding
    precision: tl.constexpr = tile.precision
    # With `num_stages` on the loop itself, Triton also prefetches the scales, and not only the operands of `dot`.
    for k_block in tl.range(k_low // tile.BLOCK_K, tl.cdiv(k_high, tile.BLOCK_K), num_stages=tile.num_stages):
        k_start = k_block * tile.BLOCK_K
        offs_k = (k_start + tl.arange(0, tile.BLOCK_K))[None, :]
        # FP8 activations are padded as the weights are, so they need no mask along K.
        x_mask = mask_m[:, None] if tile.use_fp8_mma else mask_m[:, None] & (offs_k < K)
        x = tl.load(x_ptrs + offs_k, x_mask, other=0.0)
        if weight_format.encoding == "dense":
            w = tl.load(weight_ptrs[:, None] + offs_k, mask_n[:, None] & (offs_k < K), other=0.0)
            acc = dot(x, downcast(w, x.dtype).T, acc, tile.swap_ab, precision)
        else:
            # Codes that are loaded as FP8 go from shared memory straight to the tensor cores.
            code_ptrs = (
                weight_ptrs.to(tl.pointer_type(tl.float8e4nv), bitcast=True) if tile.use_fp8_mma else weight_ptrs
            )
            segment_length = segment_end - segment_start
            codes = load_codes(
                code_ptrs,
                mask_n,
                k_start - segment_start,
                segment_length,
                weight,
                weight_format,
                bit_width,
                tile.BLOCK_K,
            )
            can_scale_sums: tl.constexpr = weight_format.group_size == tile.BLOCK_K and encoding != "unsigned"
            if can_scale_sums and (tile.use_fp8_mma or tile.BLOCK_M < tile.BLOCK_N):
                # The K block is one group with no offset, so the scales can be applied after the dot. That takes
                # fewer multiplications than scaling the weights, and rounds none of them.
                if weight_format.outputs_per_scale >= tile.BLOCK_N:
                    scales, zeros, _ = load_scales(weight, sizes, matrix_id, n_start, k_block, True, weight_format)
                else:
                    scales, zeros, _ = load_scales(weight, sizes, matrix_id, offs_n, k_block, mask_n, weight_format)
                    scales = scales[None, :]
                    zeros = zeros[:, None]
                if tile.use_fp8_mma:
                    w = codes
                    x_scales = tl.load(x_scale_ptrs + k_block * num_x_rows.to(tl.int64), mask_m, other=0.0)
                    scales = scales * x_scales[:, None]
                else:
                    w = downcast(decode_codes(codes, zeros, encoding, bit_width, tile.has_fp8), x.dtype)
                unscaled = dot(x, w.T, tl.full(acc.shape, 0, tl.float32), tile.swap_ab, precision)
                acc = tl.fma(unscaled, scales.broadcast_to(acc.shape), acc)
            else:
                w = dequantize(codes, weight, sizes, matrix_id, offs_n, k_start, weight_format, bit_width, tile.has_fp8)
                acc = dot(x, downcast(w, x.dtype).T, acc, tile.swap_ab, precision)
    return acc


@jit()
def _reduce_split_k(
    acc: tl.tensor, workspace: _SplitKWorkspace, num_rows: tl.tensor, tile: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Stores this split's partial sum. The last of a tile's splits to finish adds them all, so no program waits.

    It adds them in a fixed order, so the result does not depend on timing. Returns the sum, and the number of its rows
    that this program must store, which is 0 for all but the last split.
    """
    tile_id = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    num_splits = tl.num_programs(1)
    rows = tl.arange(0, tile.BLOCK_M)[:, None]
    columns = tl.arange(0, tile.BLOCK_N)[None, :]
    tile_size: tl.constexpr = tile.BLOCK_M * tile.BLOCK_N
    partial_ptrs = workspace.partial_sums + tile_id * num_splits * tile_size + rows * tile.BLOCK_N + columns
    tl.store(partial_ptrs + tl.program_id(1) * tile_size, acc, rows < num_rows)
    # One thread does the atomic add, so every thread's store must come before it.
    tl.debug_barrier()
    is_last = tl.atomic_add(workspace.counters + tile_id, 1, sem="acq_rel") == num_splits - 1
    if is_last:
        tl.store(workspace.counters + tile_id, 0)
        acc = tl.full(acc.shape, 0, tl.float32)
        for split in tl.range(_MAX_SPLIT_K, loop_unroll_factor=_MAX_SPLIT_K if tile.BLOCK_M < 64 else 1):
            mask = rows < tl.where(split < num_splits, num_rows, 0)
            # ".cg" reads from the L2 cache, where other SMs' stores are visible.
            acc += tl.load(partial_ptrs + split * tile_size, mask, other=0.0, cache_modifier=".cg")
    return acc, tl.where(is_last, num_rows, 0)


@jit("M", "num_x_rows", "repeats")
def _gemm_kernel(
    x: Strided,
    x_scale_ptrs: tl.tensor,
    weight: MatrixTensors,
    sizes: MatrixSizes,
    out: Strided,
    schedule: GroupedSchedule,
    workspace: _SplitKWorkspace,
    K: tl.tensor,
    M: tl.tensor,
    num_x_rows: tl.tensor,
    repeats: tl.tensor,
    weight_format: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """The grid is output tiles × K splits × heads. A `schedule` makes it a grouped GEMM."""
    pid = tl.program_id(0)
    head = tl.program_id(2).to(tl.int64)
    num_n_tiles = tl.cdiv(sizes.N, tile.BLOCK_N)
    tile_rows = tl.arange(0, tile.BLOCK_M)
    if schedule is None:
        first_m_tile = pid // (_GROUP_SIZE_M * num_n_tiles) * _GROUP_SIZE_M
        pid_in_group = pid % (_GROUP_SIZE_M * num_n_tiles)
        group_size_m = tl.minimum(tl.num_programs(0) // num_n_tiles - first_m_tile, _GROUP_SIZE_M)
        m_start = (first_m_tile + pid_in_group % group_size_m) * tile.BLOCK_M
        n_start = pid_in_group // group_size_m * tile.BLOCK_N
        matrix_id = head
        num_rows = M - m_start
        offs_m = m_start + tile_rows
        x_rows = offs_m
    else:
        m_tile = pid // num_n_tiles
        n_start = pid % num_n_tiles * tile.BLOCK_N
        num_rows = tl.load(schedule.tiles + 2 * m_tile + 1)
        if num_rows == 0:
            return
        matrix_id = tl.load(schedule.tiles + 2 * m_tile).to(tl.int64)
        offs_m = tl.load(schedule.sorted_rows + m_tile * tile.BLOCK_M + tile_rows, tile_rows < num_rows, other=0)
        x_rows = offs_m // repeats
    mask_m = tile_rows < num_rows
    offs_n = n_start + tl.arange(0, tile.BLOCK_N)
    x_ptrs = (x.data + head * x.head_stride + x_rows.to(tl.int64) * x.token_stride)[:, None]
    if x_scale_ptrs is not None:
        x_scale_ptrs += x_rows
    weight_ptrs = weight.codes + (matrix_id * sizes.N + offs_n) * sizes.row_stride

    # Split-K: this program takes the packed inputs from `k_low` to `k_high`.
    num_k_units = tl.cdiv(sizes.segment_ends[len(weight_format.bit_widths) - 1], K_ALIGNMENT)
    k_low = num_k_units * tl.program_id(1) // tl.num_programs(1) * K_ALIGNMENT
    k_high = num_k_units * (tl.program_id(1) + 1) // tl.num_programs(1) * K_ALIGNMENT
    acc = tl.full([tile.BLOCK_M, tile.BLOCK_N], 0, tl.float32)
    start = 0
    for segment in tl.static_range(len(weight_format.bit_widths)):
        end = sizes.segment_ends[segment]
        bounds = start, end, tl.maximum(k_low, start), tl.minimum(k_high, end), K, num_x_rows
        acc = _accumulate_segment(
            acc,
            x_ptrs,
            x_scale_ptrs,
            mask_m,
            weight,
            sizes,
            matrix_id,
            n_start,
            weight_ptrs,
            bounds,
            weight_format,
            weight_format.bit_widths[segment],
            tile,
        )
        weight_ptrs += segment_bytes(end - start, weight_format.bit_widths[segment])
        start = end

    if workspace is not None:  # noqa: SIM102 (only the first test is settled at compile time)
        if tl.num_programs(1) > 1:
            acc, num_rows = _reduce_split_k(acc, workspace, num_rows, tile)
    if weight.bias is not None:
        acc += tl.load(weight.bias + matrix_id * sizes.N + offs_n, offs_n < sizes.N)[None, :]
    out_ptrs = out.data + head * out.head_stride + offs_m.to(tl.int64)[:, None] * out.token_stride + offs_n[None, :]
    out_mask = (tile_rows < num_rows)[:, None] & (offs_n < sizes.N)[None, :]
    tl.store(out_ptrs, downcast(acc, out.data.dtype.element_ty), out_mask)


class Gemm:
    """Launches GEMMs. They share the split-K counters, so they must run on one CUDA stream at a time."""

    def __init__(self, gpu: Gpu, device: torch.device, exact: bool) -> None:
        self._gpu = gpu
        self._exact = exact
        max_split_tiles = tiles.max_resident_programs(gpu, tiles.SMALL_BLOCK_M)
        self._split_k_counters = torch.zeros(max_split_tiles, dtype=torch.int32, device=device)
        # A launch with one split gets this in place of partial sums, so that it uses the same compiled kernel.
        self._placeholder_sums = torch.empty(1, device=device)

    def linear(
        self,
        x: Tensor,
        parts: Sequence[GpuMatrix],
        swiglu_limit: float | None = None,
        schedule: GroupedSchedule | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Multiplies `x` by each of `parts`, and lays the results side by side.

        With a `swiglu_limit`, SwiGLU is applied to `x` first. With a `schedule`, the GEMM is grouped: each row of `x`
        feeds an equal number of the schedule's rows, and only the rows that are in a tile are written.
        """
        matrix_ids = None if schedule is None else schedule.matrix_ids
        m = len(x if matrix_ids is None else matrix_ids)
        if out is None:
            out = x.new_empty(m, sum(part.num_outputs for part in parts))
        if m == 0:
            return out
        block_m = tiles.choose_block_m(m, out.shape[1]) if schedule is None else schedule.sorted_rows.shape[1]
        repeats = m // len(x)
        # Parts that need the same activations share them.
        prepared: dict[tuple[int, bool], Activations] = {}
        n_start = 0
        for part in parts:
            tile = tiles.choose_tile(self._gpu, part, x, block_m, self._exact)
            key = id(part.permutation), tile.use_fp8_mma
            if key not in prepared:
                prepared[key] = prepare_activations(x, part, tile.use_fp8_mma, swiglu_limit, repeats, matrix_ids)
            n_end = n_start + part.num_outputs
            part_out = out if len(parts) == 1 else out[:, n_start:n_end]
            self._launch(prepared[key], part, part_out, tile, schedule)
            n_start = n_end
        return out

    def batched(self, x: Tensor, matrix: GpuMatrix, out: Tensor) -> None:
        """Multiplies head h of `x` by matrix h of a stack. A stack with a permutation must have only one matrix."""
        if matrix.permutation is not None:
            self.linear(x[:, 0], [matrix], out=out[:, 0])
            return
        num_tokens, num_heads, _ = x.shape
        block_m = tiles.choose_block_m(num_tokens, num_heads * matrix.num_outputs)
        tile = tiles.choose_tile(self._gpu, matrix, x, block_m, self._exact, allow_fp8=False)
        self._launch(Activations(x, scales=None, repeats=1), matrix, out, tile, schedule=None)

    def _launch(
        self, x: Activations, matrix: GpuMatrix, out: Tensor, tile: GemmTile, schedule: GroupedSchedule | None
    ) -> None:
        m = len(out)
        num_heads = out.shape[1] if out.dim() == 3 else 1
        num_m_tiles = cdiv(m, tile.BLOCK_M) if schedule is None else len(schedule.tiles)
        num_tiles = num_m_tiles * cdiv(matrix.num_outputs, tile.BLOCK_N)
        split_k = tiles.choose_split_k(self._gpu, tile, num_tiles * num_heads, matrix.num_packed_inputs)
        partial_sums = self._placeholder_sums
        if split_k > 1:
            partial_sums = partial_sums.new_empty(num_tiles * num_heads * split_k * tile.BLOCK_M * tile.BLOCK_N)
        launch(
            _gemm_kernel,
            (num_tiles, split_k, num_heads),
            Strided.of(x.values),
            x.scales,
            matrix.tensors,
            MatrixSizes.of(matrix),
            Strided.of(out),
            schedule,
            _SplitKWorkspace(partial_sums, self._split_k_counters) if tile.can_split_k else None,
            x.values.shape[-1],
            m,
            len(x.values),
            x.repeats,
            matrix.format,
            tile,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
        )
