"""Pooling a run of cached tokens into one entry."""

from typing import NamedTuple

import triton.language as tl

from text_generation_kernels.backend import CompressorWeights, Rotation
from text_generation_kernels.gpu.attention.kv_cache import read, store
from text_generation_kernels.gpu.attention.online_softmax import NO_PEAK
from text_generation_kernels.gpu.attention.paged_cache import Form, Source, locate
from text_generation_kernels.gpu.device import blocks_of, jit, launch, power_of_two
from text_generation_kernels.paging import PagedCache

# A turn takes whole rows, and up to about this many values.
_VALUES = 8192


class _Shape(NamedTuple):
    runs: int
    width: int
    slots: int
    # The positions of a turn.
    height: int
    pairs: int
    style: str


@jit()
def _pool(
    source: Source,
    token: tl.tensor,
    end: tl.tensor,
    bias: tl.tensor,
    run: tl.constexpr,
    form: tl.constexpr,
    shape: tl.constexpr,
) -> tl.tensor:
    """A softmax for each channel, over the positions before `end`."""
    table, length = tl.load(source.firsts + token), shape.runs * run
    peak = tl.full([shape.slots], NO_PEAK, tl.float32)
    weight, total = tl.full([shape.slots], 0, tl.float32), tl.full([shape.slots], 0, tl.float32)
    for first in range(0, length, shape.height):
        at = first + tl.arange(0, shape.height)
        live, half = (at < length) & (at >= length - end), at // run * shape.width
        rows = source.cache.data + locate(source, table, end - length + at, live, form) + half
        values = read(rows, live, 0, shape.width, shape.slots).to(tl.float32)
        gates = read(rows, live, shape.runs * shape.width, shape.width, shape.slots).to(tl.float32)
        gates += read(bias + at % run * (shape.runs * shape.width) + half, live, 0, shape.width, shape.slots)
        gates = tl.where(live[:, None], gates, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(gates, 0))
        weights, decay = tl.exp(gates - new_peak[None, :]), tl.exp(peak - new_peak)
        peak, weight, total = new_peak, weight * decay + tl.sum(weights, 0), total * decay + tl.sum(weights * values, 0)
    return total / weight


@jit()
def _turn(entry: tl.tensor, cos: tl.tensor, sin: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """Turns its last values."""
    columns = tl.arange(0, shape.slots)
    at = columns - (shape.width - 2 * shape.pairs)
    is_turned = (at >= 0) & (columns < shape.width)
    if shape.style == "interleaved":
        angle, side, apart = at // 2, at % 2, 1
    else:
        angle, side, apart = at % shape.pairs, at // shape.pairs, shape.pairs
    sign = tl.where(is_turned, 2 * side - 1, 0)
    partner = tl.gather(entry, columns - sign * apart, 0) * sign
    return entry * tl.load(cos + angle, is_turned, other=1.0) + partner * tl.load(sin + angle, is_turned, other=0.0)


@jit()
def _compress(
    projections: Source,
    entries: Source,
    pooling: CompressorWeights,
    cos: tl.tensor,
    sin: tl.tensor,
    projected: tl.constexpr,
    form: tl.constexpr,
    shape: tl.constexpr,
) -> None:
    """A program for each token."""
    encoding: tl.constexpr = form.encoding
    token = tl.program_id(0).to(tl.int64)
    end = tl.load(entries.ends + token).to(tl.int32)
    if (end == 0) | (end % form.stride != 0):
        return
    entry = _pool(projections, token, end, pooling.bias, form.stride, projected, shape)
    columns = tl.arange(0, shape.slots)
    entry *= tl.rsqrt(tl.sum(entry * entry) / shape.width + pooling.eps)
    entry *= tl.load(pooling.weight + columns, columns < shape.width, other=0.0)
    entry = _turn(entry, cos + token * shape.pairs, sin + token * shape.pairs, shape)
    row = entries.cache.data + locate(entries, tl.load(entries.firsts + token), end // form.stride - 1, True, form)
    store(row + columns, entry, columns < shape.width, encoding)


def compress(projections: PagedCache, pooling: CompressorWeights, rotation: Rotation, entries: PagedCache) -> None:
    (tokens, pairs), (run, channels), width = rotation.cos.shape, pooling.bias.shape, len(pooling.weight)
    runs, slots = channels // width, power_of_two(width)
    height = min(power_of_two(runs * run), blocks_of(_VALUES, slots))
    pooling = CompressorWeights(pooling.bias.contiguous(), pooling.weight, float(pooling.eps))
    tensors = Source.of(projections), Source.of(entries), pooling, rotation.cos, rotation.sin
    constants = Form.of(projections), Form.of(entries), _Shape(runs, width, slots, height, pairs, rotation.style)
    launch(_compress, (tokens,), *tensors, *constants, warps=8 if height * slots > 2048 else 4)
