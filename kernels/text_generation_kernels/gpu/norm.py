"""RMS normalisation, with the residual's addition, and layer normalisation."""

import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.device import Strided, blocks_of, jit, launch, power_of_two
from text_generation_kernels.gpu.numerics import narrow

# A program takes whole rows, and at least this many values.
_LEAST_VALUES = 2048


@jit("count")
def _norm(
    x: Strided,
    residual: Strided,
    gain: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    height: tl.constexpr,
    slots: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * height + tl.arange(0, height))[:, None]
    columns = tl.arange(0, slots)[None, :]
    live = (rows < count) & (columns < width)
    gains = tl.load(gain + columns, columns < width)
    values = tl.load(x.data + rows * x.token_stride + columns, live, other=0.0).to(tl.float32)
    if residual is not None:
        places = residual.data + rows * residual.token_stride + columns
        values += tl.load(places, live, other=0.0).to(tl.float32)
        tl.store(places, narrow(values, out.dtype.element_ty), live)
    if bias is not None:
        values = tl.where(live, values - tl.sum(values, 1)[:, None] / width, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values, 1) / width + eps)[:, None] * gains
    if bias is not None:
        values += tl.load(bias + columns, columns < width)
    tl.store(out + rows * width + columns, narrow(values, out.dtype.element_ty), live)


def normalize(x: Tensor, gain: Tensor, bias: Tensor | None, eps: float, residual: Tensor | None) -> Tensor:
    """With a `bias`, rows are centred first."""
    (count, width), out = x.shape, x.new_empty(x.shape)
    slots = power_of_two(width)
    height = blocks_of(_LEAST_VALUES, slots)
    tensors = Strided.of(x), None if residual is None else Strided.of(residual), gain, bias, out
    warps = min(height * slots // 512, 16)
    launch(_norm, (blocks_of(count, height),), *tensors, float(eps), width, count, height, slots, warps=warps)
    return out
