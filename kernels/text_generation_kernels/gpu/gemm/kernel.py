"""The one kernel behind every matrix product: plain, by head, and by expert, for every format."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.device import Gpu, Strided, blocks_of, jit, launch
from text_generation_kernels.gpu.gemm import tiles
from text_generation_kernels.gpu.gemm.activations import Input, prepare
from text_generation_kernels.gpu.gemm.dequant import (
    PADDED_TO,
    Sizes,
    code_values,
    dequantize,
    read_codes,
    read_scales,
    run_bytes,
)
from text_generation_kernels.gpu.gemm.pack import Matrix, Weights
from text_generation_kernels.gpu.gemm.tiles import Tile
from text_generation_kernels.gpu.numerics import dot, narrow

_MOST_SPLITS = tl.constexpr(tiles.MOST_SPLITS)
# Programs go through this many tiles of rows before the next outputs, so that both factors stay in the L2 cache.
_BAND = tl.constexpr(8)


class Schedule(NamedTuple):
    """Rows that each meet a matrix of their own, sorted by it into tiles."""

    # [tiles, 2]: a tile's matrix, and its number of rows, which may be 0.
    tiles: Any
    # [tiles, most rows in one]
    rows: Any
    # Each row's matrix, or -1 if it is in no tile.
    matrices: Any


class _Splits(NamedTuple):
    # [tiles, splits, a tile's rows, its outputs]
    sums: Any
    # How many of each tile's splits are done. Zero between launches.
    arrivals: Any


@jit()
def _sum_run(
    total: tl.tensor,
    x_rows: tl.tensor,
    x_scales: tl.tensor,
    live: tl.tensor,
    weights: Weights,
    sizes: Sizes,
    matrix: tl.tensor,
    first_output: tl.tensor,
    rows: tl.tensor,
    bounds: tl.tuple,
    form: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """Adds the products over packed inputs `low` to `high`, within the run from `start` to `end`."""
    start, end, low, high, inputs, x_count = bounds
    outputs = first_output + tl.arange(0, tile.outputs)
    exists = outputs < sizes.outputs
    encoding: tl.constexpr = form.encoding
    precision: tl.constexpr = tile.precision
    # With the stages named here, scales are loaded ahead too.
    for step in tl.range(low // tile.inputs, (high + tile.inputs - 1) // tile.inputs, num_stages=tile.stages):
        first = step * tile.inputs
        columns = (first + tl.arange(0, tile.inputs))[None, :]
        # FP8 activations are padded as the weights are.
        x = tl.load(x_rows + columns, live[:, None] if tile.in_fp8 else live[:, None] & (columns < inputs), other=0.0)
        if form.encoding == "dense":
            values = tl.load(rows[:, None] + columns, exists[:, None] & (columns < inputs), other=0.0)
            total = dot(x, narrow(values, x.dtype).T, total, tile.swapped, precision)
        else:
            # Read as FP8, codes go from shared memory straight to the tensor cores.
            source = rows.to(tl.pointer_type(tl.float8e4nv), bitcast=True) if tile.in_fp8 else rows
            codes = read_codes(source, exists, first - start, end - start, width, tile.inputs)
            if form.group == tile.inputs and (tile.in_fp8 or tile.rows < tile.outputs):
                # Scaling the sums takes fewer multiplications than scaling the weights, and rounds none of them.
                if form.block >= tile.outputs:
                    scales, zeros = read_scales(weights, sizes, matrix, first_output, step, True, form)
                else:
                    scales, zeros = read_scales(weights, sizes, matrix, outputs, step, exists, form)
                    scales, zeros = scales[None, :], zeros[:, None]
                if tile.in_fp8:
                    values = codes
                    scales = scales * tl.load(x_scales + step * x_count.to(tl.int64), live, other=0.0)[:, None]
                else:
                    values = narrow(code_values(codes, zeros, encoding, width, tile.has_fp8), x.dtype)
                sums = dot(x, values.T, tl.full(total.shape, 0, tl.float32), tile.swapped, precision)
                total = tl.fma(sums, scales.broadcast_to(total.shape), total)
            else:
                values = dequantize(codes, weights, sizes, matrix, outputs, first, form, width, tile.has_fp8)
                total = dot(x, narrow(values, x.dtype).T, total, tile.swapped, precision)
    return total


@jit()
def _join_splits(total: tl.tensor, splits: _Splits, filled: tl.tensor, tile: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The last of a tile's splits to arrive adds them all, in one order whichever it is. No program waits.

    Returns the sum, and how many of its rows this program is to store.
    """
    index, count = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0), tl.num_programs(1)
    rows = tl.arange(0, tile.rows)[:, None]
    size: tl.constexpr = tile.rows * tile.outputs
    sums = splits.sums + index * count * size + rows * tile.outputs + tl.arange(0, tile.outputs)[None, :]
    tl.store(sums + tl.program_id(1) * size, total, rows < filled)
    # One thread announces the stores of all.
    tl.debug_barrier()
    is_last = tl.atomic_add(splits.arrivals + index, 1, sem="acq_rel") == count - 1
    if is_last:
        tl.store(splits.arrivals + index, 0)
        total = tl.full(total.shape, 0, tl.float32)
        for split in tl.range(_MOST_SPLITS, loop_unroll_factor=_MOST_SPLITS if tile.rows < 64 else 1):
            total += tl.load(
                sums + split * size, rows < tl.where(split < count, filled, 0), other=0.0, cache_modifier=".cg"
            )
    return total, tl.where(is_last, filled, 0)


@jit("count", "x_count", "repeats")
def _multiply(
    x: Strided,
    x_scales: tl.tensor,
    weights: Weights,
    sizes: Sizes,
    out: Strided,
    schedule: Schedule,
    splits: _Splits,
    inputs: tl.tensor,
    count: tl.tensor,
    x_count: tl.tensor,
    repeats: tl.tensor,
    form: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """The grid is tiles × splits × heads."""
    program, head = tl.program_id(0), tl.program_id(2).to(tl.int64)
    output_tiles = (sizes.outputs + tile.outputs - 1) // tile.outputs
    within = tl.arange(0, tile.rows)
    if schedule is None:
        band, place = program // (_BAND * output_tiles) * _BAND, program % (_BAND * output_tiles)
        height = tl.minimum(tl.num_programs(0) // output_tiles - band, _BAND)
        first_row, first_output = (band + place % height) * tile.rows, place // height * tile.outputs
        matrix, filled = head, count - first_row
        rows = first_row + within
        sources = rows
    else:
        index, first_output = program // output_tiles, program % output_tiles * tile.outputs
        filled = tl.load(schedule.tiles + 2 * index + 1)
        if filled == 0:
            return
        matrix = tl.load(schedule.tiles + 2 * index).to(tl.int64)
        rows = tl.load(schedule.rows + index * tile.rows + within, within < filled, other=0)
        sources = rows // repeats
    live, outputs = within < filled, first_output + tl.arange(0, tile.outputs)
    x_rows = (x.data + head * x.head_stride + sources.to(tl.int64) * x.token_stride)[:, None]
    if x_scales is not None:
        x_scales += sources
    weight_rows = weights.codes + (matrix * sizes.outputs + outputs) * sizes.row_length

    units = (sizes.ends[len(form.widths) - 1] + PADDED_TO - 1) // PADDED_TO
    low = units * tl.program_id(1) // tl.num_programs(1) * PADDED_TO
    high = units * (tl.program_id(1) + 1) // tl.num_programs(1) * PADDED_TO
    total, start = tl.full([tile.rows, tile.outputs], 0, tl.float32), 0
    for run in tl.static_range(len(form.widths)):
        end = sizes.ends[run]
        bounds = start, end, tl.maximum(low, start), tl.minimum(high, end), inputs, x_count
        total = _sum_run(
            total, x_rows, x_scales, live, weights, sizes, matrix, first_output, weight_rows, bounds,
            form, form.widths[run], tile,
        )  # fmt: skip
        weight_rows += run_bytes(end - start, form.widths[run])
        start = end

    if splits is not None:  # noqa: SIM102 (only the first test is settled when compiling)
        if tl.num_programs(1) > 1:
            total, filled = _join_splits(total, splits, filled, tile)
    if weights.bias is not None:
        total += tl.load(weights.bias + matrix * sizes.outputs + outputs, outputs < sizes.outputs)[None, :]
    places = out.data + head * out.head_stride + rows.to(tl.int64)[:, None] * out.token_stride + outputs[None, :]
    stored = (within < filled)[:, None] & (outputs < sizes.outputs)[None, :]
    tl.store(places, narrow(total, out.data.dtype.element_ty), stored)


class Products:
    """Launches must be on one stream at a time, as they share the counters of split tiles."""

    def __init__(self, gpu: Gpu, device: torch.device, exact: bool) -> None:
        self._gpu, self._exact = gpu, exact
        self._arrivals = torch.zeros(tiles.most_programs(gpu, tiles.FEW_ROWS), dtype=torch.int32, device=device)
        self._no_sums = torch.empty(1, device=device)

    def linear(
        self,
        x: Tensor,
        parts: Sequence[Matrix],
        limit: float | None = None,
        schedule: Schedule | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """The products of `x` with each of `parts`, side by side. `prepare` says what a `limit` means.

        With a `schedule`, the rows of `x` are each repeated to make up its rows, and only those in a tile are written.
        """
        count = len(x if schedule is None else schedule.matrices)
        if out is None:
            out = x.new_empty(count, sum(part.outputs for part in parts))
        if not count:
            return out
        rows = tiles.tile_rows(count, out.shape[1]) if schedule is None else schedule.rows.shape[1]
        prepared: dict[tuple[int, bool], Input] = {}
        first = 0
        for part in parts:
            tile = tiles.choose_tile(self._gpu, part, x, rows, self._exact)
            if (key := (id(part.order), tile.in_fp8)) not in prepared:
                prepared[key] = prepare(x, part, tile.in_fp8, limit, count // len(x), schedule and schedule.matrices)
            own = out if len(parts) == 1 else out[:, first : first + part.outputs]
            self._launch(prepared[key], part, own, tile, schedule)
            first += part.outputs
        return out

    def by_head(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """Head h of `x` meets matrix h. Only a lone head's may have an `order`."""
        if matrix.order is not None:
            self.linear(x[:, 0], [matrix], out=out[:, 0])
        else:
            rows = tiles.tile_rows(len(x), x.shape[1] * matrix.outputs)
            tile = tiles.choose_tile(self._gpu, matrix, x, rows, self._exact, may_round=False)
            self._launch(Input(x, None, 1), matrix, out, tile, None)

    def _launch(self, x: Input, matrix: Matrix, out: Tensor, tile: Tile, schedule: Schedule | None) -> None:
        count, heads = len(out), out.shape[1] if out.dim() == 3 else 1
        row_tiles = blocks_of(count, tile.rows) if schedule is None else len(schedule.tiles)
        programs = row_tiles * blocks_of(matrix.outputs, tile.outputs)
        parts = tiles.count_splits(self._gpu, tile, programs * heads, matrix.ends[-1])
        size = programs * heads * parts * tile.rows * tile.outputs
        sums = self._no_sums.new_empty(size) if parts > 1 else self._no_sums
        launch(
            _multiply,
            (programs, parts, heads),
            *(Strided.of(x.values), x.scales, matrix.weights, Sizes.of(matrix), Strided.of(out), schedule),
            _Splits(sums, self._arrivals) if tile.can_split else None,
            *(x.values.shape[-1], count, len(x.values), x.repeats, matrix.format, tile),
            warps=tile.warps,
            stages=tile.stages,
        )
