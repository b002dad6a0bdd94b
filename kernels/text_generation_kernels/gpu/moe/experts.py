"""A mixture of experts, with no word to the host: choices are sorted, multiplied and summed on the device.

Each of a token's choices is a row of the products. Experts of one format and shape form a bank, and a bank takes the
same few launches however many experts it has. Most checkpoints make one bank.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.device import blocks_of, jit, launch
from text_generation_kernels.gpu.gemm import tiles
from text_generation_kernels.gpu.gemm.kernel import Products, Schedule
from text_generation_kernels.gpu.gemm.pack import Matrix, join_outputs, stack
from text_generation_kernels.gpu.numerics import narrow
from text_generation_kernels.moe import Expert, TopK

_SORTED_AT_ONCE = tl.constexpr(1024)
_SUMMED_TOKENS = tl.constexpr(4)
_SUMMED_COLUMNS = tl.constexpr(256)


class _Mlp(NamedTuple):
    """One expert, or a stack of them."""

    gate_and_up: list[Matrix]
    down: Matrix

    @property
    def kind(self) -> tuple[object, ...]:
        return tuple(matrix.kind for matrix in (*self.gate_and_up, self.down))


class _Bank(NamedTuple):
    experts: _Mlp
    # Each expert's place in this bank, or -1.
    places: Tensor


@jit()
def _read_places(
    ids: tl.tensor,
    places: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    routed: tl.tensor,
    top_k: tl.constexpr,
    slices: tl.constexpr,
) -> tl.tensor:
    """A token's rows are its `top_k` choices, then the shared expert's `slices`."""
    token, column = rows // (top_k + slices), rows % (top_k + slices)
    chosen = tl.load(ids + token * top_k + column, (rows < count) & (column < top_k), other=-1).to(tl.int32)
    chosen = tl.where(column < top_k, chosen, routed + column - top_k)
    return tl.load(places + chosen, (rows < count) & (chosen >= 0), other=-1)


@jit("count", "capacity")
def _sort(
    ids: tl.tensor,
    places: tl.tensor,
    schedule: Schedule,
    tally: tl.tensor,
    routed: tl.tensor,
    count: tl.tensor,
    capacity: tl.tensor,
    top_k: tl.constexpr,
    slices: tl.constexpr,
    height: tl.constexpr,
) -> None:
    """A program for each expert. Where its tiles go depends on timing, but no row's result does."""
    expert, steps = tl.program_id(0), tl.arange(0, _SORTED_AT_ONCE)
    hits = tl.full([_SORTED_AT_ONCE], 0, tl.int32)
    for first in range(0, count, _SORTED_AT_ONCE):
        found = _read_places(ids, places, first + steps, count, routed, top_k, slices)
        if expert == 0:
            tl.store(schedule.matrices + first + steps, found, first + steps < count)
        hits += (found == expert).to(tl.int32)
    own_rows = tl.sum(hits)
    own_tiles = (own_rows + height - 1) // height

    # One addition both claims tiles, in the high half, and counts the programs that have done so.
    before = tl.atomic_add(tally, (own_tiles.to(tl.int64) << 32) + 1, sem="relaxed")
    first_tile = (before >> 32).to(tl.int32)
    for first in range(0, own_tiles, _SORTED_AT_ONCE):
        tile = first + steps
        entries = schedule.tiles + 2 * (first_tile + tile)
        tl.store(entries, expert, tile < own_tiles)
        tl.store(entries + 1, tl.minimum(own_rows - tile * height, height), tile < own_tiles)
    if before.to(tl.int32) == tl.num_programs(0) - 1:
        tl.store(tally, 0)
        for first in range(first_tile + own_tiles, capacity, _SORTED_AT_ONCE):
            tl.store(schedule.tiles + 2 * (first + steps) + 1, 0, first + steps < capacity)

    filled = first_tile * height
    for first in range(0, tl.where(own_rows > 0, count, 0), _SORTED_AT_ONCE):
        hits = (_read_places(ids, places, first + steps, count, routed, top_k, slices) == expert).to(tl.int32)
        tl.store(schedule.rows + filled + tl.cumsum(hits, 0) - 1, first + steps, hits > 0)
        filled += tl.sum(hits)


@jit("tokens")
def _sum(
    rows: tl.tensor,
    choice: TopK,
    shared: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.constexpr,
    slices: tl.constexpr,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * _SUMMED_TOKENS + tl.arange(0, _SUMMED_TOKENS))[:, None]
    columns = (tl.program_id(1) * _SUMMED_COLUMNS + tl.arange(0, _SUMMED_COLUMNS))[None, :]
    live = (token < tokens) & (columns < width)
    total = tl.full(live.shape, 0, tl.float32)
    if shared is not None:
        total += tl.load(shared + token * width + columns, live).to(tl.float32)
    for index in tl.static_range(top_k + slices):
        places = rows + (token * (top_k + slices) + index) * width + columns
        if index < top_k:
            # A skipped choice's row was never written.
            is_used = tl.load(choice.ids + token * top_k + index, token < tokens, other=-1) >= 0
            weight = tl.load(choice.weights + token * top_k + index, is_used, other=0.0)
            total += weight * tl.load(places, live & is_used, other=0.0).to(tl.float32)
        else:
            total += tl.load(places, live).to(tl.float32)
    tl.store(out + token * width + columns, narrow(total, out.dtype.element_ty), live)


class Experts:
    def __init__(self, routed: Sequence[Expert], shared: Expert | None, limit: float, device: torch.device) -> None:
        members = [_mlp(expert) for expert in routed]
        slices = _slices(shared, members[0]) if shared and members else []
        self._routed, self._slices, self._limit = len(members), len(slices), float(limit)
        self._shared = _mlp(shared) if shared and not slices else None
        members += slices
        kinds = defaultdict[object, list[int]](list)
        for index, member in enumerate(members):
            kinds[member.kind].append(index)
        self._banks = [_bank(members, indices, device) for indices in kinds.values()]
        # Zero between launches.
        self._tally = torch.zeros(1, dtype=torch.int64, device=device)

    def __call__(self, products: Products, x: Tensor, choice: TopK | None) -> Tensor:
        if choice is None and self._slices:
            skipped = x.new_full((len(x), 1), -1, dtype=torch.int64)
            choice = TopK(skipped, skipped.float())
        shared = None if self._shared is None else self._run(products, x, self._shared)
        if choice is None:
            return torch.zeros_like(x) if shared is None else shared
        choice = TopK(choice.ids.contiguous(), choice.weights.contiguous())
        (tokens, width), top_k = x.shape, choice.ids.shape[1]
        rows, out = x.new_empty(tokens * (top_k + self._slices), width), x.new_empty(tokens, width)
        for bank in self._banks:
            self._run(products, x, bank.experts, self._schedule(choice.ids, bank, len(rows)), rows)
        grid = blocks_of(tokens, _SUMMED_TOKENS.value), blocks_of(width, _SUMMED_COLUMNS.value)
        launch(_sum, grid, rows, choice, shared, out, width, tokens, top_k, self._slices)
        return out

    def _schedule(self, ids: Tensor, bank: _Bank, count: int) -> Schedule:
        experts, height = bank.experts.down.count, tiles.expert_tile_rows(count, len(bank.places))
        # Enough however the rows fall: only an expert's last tile can be short.
        capacity = min(count, count // height + experts)
        shapes = (capacity, 2), (capacity, height), (count,)
        schedule = Schedule(*(bank.places.new_empty(shape) for shape in shapes))
        sizes = self._routed, count, capacity, ids.shape[1], self._slices, height
        launch(_sort, (experts,), ids, bank.places, schedule, self._tally, *sizes, warps=8)
        return schedule

    def _run(
        self, products: Products, x: Tensor, mlp: _Mlp, schedule: Schedule | None = None, out: Tensor | None = None
    ) -> Tensor:
        hidden = products.linear(x, mlp.gate_and_up, schedule=schedule)
        return products.linear(hidden, [mlp.down], self._limit, schedule, out)


def _mlp(expert: Expert) -> _Mlp:
    (gate,), (up,), (down,) = expert
    return _Mlp(join_outputs([gate, up]), down)


def _slices(shared: Expert, like: _Mlp) -> list[_Mlp]:
    """The shared expert as several that are `like` the routed ones, if it can be cut so. It then needs no launches."""
    (gate,), (up,), (down,) = shared
    whole, width = down.inputs, like.down.inputs
    if whole == width:
        slices = [_mlp(shared)]
    elif not whole % width and down.can_cut_inputs(width):
        cuts = (range(first, first + width) for first in range(0, whole, width))
        slices = [
            _Mlp(join_outputs([gate.cut_outputs(cut), up.cut_outputs(cut)]), down.cut_inputs(cut)) for cut in cuts
        ]
    else:
        return []
    return slices if all(piece.kind == like.kind for piece in slices) else []


def _bank(members: Sequence[_Mlp], indices: Sequence[int], device: torch.device) -> _Bank:
    own = [members[index] for index in indices]
    gate_and_up = [stack(parts) for parts in zip(*(member.gate_and_up for member in own), strict=True)]
    places = torch.full((len(members),), -1, dtype=torch.int32)
    places[list(indices)] = torch.arange(len(indices), dtype=torch.int32)
    return _Bank(_Mlp(gate_and_up, stack([member.down for member in own])), places.to(device))
