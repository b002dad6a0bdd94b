"""Random blocks of GGUF's quantised types. Any bytes with finite scales are a block, so no quantiser is needed.

This file relies only on the `gguf` package, so that it is independent of the code under test.
"""

from functools import cache

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

# The byte at which a block's float16 scale starts. IQ1_M spreads its scale over four words.
SCALE_AT = {
    **dict.fromkeys(["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "IQ4_NL", "IQ4_XS"], 0),
    **dict.fromkeys(["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"], 0),
    "Q2_K": 80,
    "Q3_K": 108,
    "Q6_K": 208,
}
# The same for the float16 that gives a block's offsets.
OFFSET_AT = {"Q4_1": 2, "Q5_1": 2, "Q2_K": 82, "Q4_K": 2, "Q5_K": 2}
QUANTIZED_TYPES = sorted([*SCALE_AT, "IQ1_M", "MXFP4", "NVFP4"])

# The statistics of a type are measured on this many weights.
_SAMPLE_WEIGHTS = 1 << 14
# The deviation of E2M1 values that are equally likely.
_FP4_STD = np.std(quants.MXFP4.kvalues) / 2


def dequantize(type_name, rows):
    """Returns the float32 weights that the `gguf` package finds in uint8 [..., a row's bytes]."""
    return quants.dequantize(rows, GGMLQuantizationType[type_name])


def random_blocks(type_name, shape, seed=0, std=1.0):
    """Returns uint8 [..., a row's bytes] for weights of `shape`, with about that deviation and a mean near zero.

    Scales vary from block to block, and take both signs if the type allows it. NVFP4 cannot go much below 0.005.
    """
    rng = np.random.default_rng(seed)
    blocks = _random_bytes(type_name, np.prod(shape), rng)
    sizes = rng.uniform(0.6, 1.35, len(blocks))
    if type_name == "MXFP4":
        blocks[:, 0] = np.round(127 + np.log2(std * sizes / _FP4_STD))
    elif type_name == "NVFP4":
        scales = std * rng.uniform(0.6, 1.35, (len(blocks), 4)) / _FP4_STD
        blocks[:, :4] = np.maximum(quants.NVFP4.fp32_to_ue4m3(scales), 1)
    else:
        unit_std, centring_offset = _statistics(type_name)
        scales = rng.choice([-1, 1], len(blocks)) * sizes * std / unit_std
        _set_scales(type_name, blocks, scales, scales * centring_offset * rng.uniform(0.9, 1.1, len(blocks)))
    return blocks.reshape(*shape[:-1], -1)


def extreme_blocks(type_name, shape, seed=0):
    """Returns blocks like `random_blocks`, with scales from the type's whole finite range, zeros and subnormals too."""
    rng = np.random.default_rng(seed)
    blocks = _random_bytes(type_name, np.prod(shape), rng)

    def halves():
        edges = np.array([0, -0.0, 2**-24, -(2**-24), 2**-14 - 2**-24, 2**-14, 65504, -65504], np.float16)
        anything = rng.integers(0, 1 << 16, len(blocks), np.uint16).view(np.float16)
        return np.where(
            np.isfinite(anything) & (rng.random(len(blocks)) < 0.7), anything, rng.choice(edges, len(blocks))
        )

    if type_name == "MXFP4":
        # The byte 255 is E8M0's NaN.
        blocks[:, 0] = rng.permutation(len(blocks)) % 255
    elif type_name == "NVFP4":
        blocks[:, :4] = rng.permutation(4 * len(blocks)).reshape(-1, 4) % 256
    else:
        _set_scales(type_name, blocks, halves(), halves())
    return blocks.reshape(*shape[:-1], -1)


def _random_bytes(type_name, num_weights, rng):
    block_weights, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    assert num_weights % block_weights == 0, f"{type_name} has blocks of {block_weights}"
    return rng.integers(0, 256, (num_weights // block_weights, block_bytes), np.uint8)


def _set_scales(type_name, blocks, scales, offsets):
    def as_bytes(values):
        return np.full(len(blocks), values, np.float16).view(np.uint8).reshape(-1, 2)

    if type_name == "IQ1_M":
        nibbles = (as_bytes(scales)[:, :, None] >> np.uint8([0, 4]) & 15).reshape(-1, 4)
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
        return
    for fields, values in [(SCALE_AT, scales), (OFFSET_AT, offsets)]:
        if type_name in fields:
            blocks[:, fields[type_name] : fields[type_name] + 2] = as_bytes(values)


@cache
def _statistics(type_name):
    """For blocks whose scale is 1, returns the weights' deviation, and the offset field that makes their mean zero."""
    blocks = _random_bytes(type_name, _SAMPLE_WEIGHTS, np.random.default_rng(0))

    def weights(scale, offset):
        _set_scales(type_name, blocks, scale, offset)
        return dequantize(type_name, blocks)

    offset = -weights(1, 0).mean() / weights(0, 1).mean() if type_name in OFFSET_AT else 0
    return weights(1, offset).std(), offset
