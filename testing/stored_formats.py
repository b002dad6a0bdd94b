"""Random matrices in every stored format, written from the formats' definitions and sharing no code with the loaders.

A writer takes a shape and a generator. It returns the layer's tensors by suffix, and the weights that they stand for.
"""

import math
import re
import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy
import torch
from torch.nn import functional

from tiny_models import edit_config, read_tensors, write_tensors

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Blocks that cover a whole axis, however long.
CHANNEL, TENSOR = (1, 10**6), (10**6, 10**6)
_COMPRESSOR = re.compile(r"\.compressor\.(indexer\.)?(wkv|kv_proj|gate_proj)$")


def pack(codes, bits, straddle=True, word=numpy.int32):
    """Writes out each row's bits one by one, lowest first, and cuts them into words."""
    width = 8 * numpy.dtype(word).itemsize
    stream = (codes.long()[..., None] >> torch.arange(bits) & 1).flatten(1)
    used = width if straddle else width // bits * bits
    words = functional.pad(stream, (0, -stream.shape[1] % used)).reshape(len(codes), -1, used)
    stream = functional.pad(words, (0, width - used)).flatten(1)
    return torch.from_numpy(numpy.ascontiguousarray(numpy.packbits(stream.numpy(), 1, bitorder="little")).view(word))


def _codes(count, shape, random):
    return torch.randint(count, shape, generator=random)


def _scales(shape, block, typical_code, random):
    """Unequal, and such that the weights are about as large as a model's."""
    grid = math.ceil(shape[0] / block[0]), math.ceil(shape[1] / block[1])
    return (0.3 + torch.rand(grid, generator=random)) / typical_code / shape[1] ** 0.5


def _spread(grid, shape, block, groups=None):
    groups = torch.arange(shape[1]) // block[1] if groups is None else groups
    return grid.float()[torch.arange(shape[0]) // block[0]][:, groups]


def _exponents(scales, dtype):
    """The nearest powers of two: as stored, and as numbers."""
    exponents = scales.log2().round()
    return (exponents + 127).byte().view(dtype), 2**exponents


def _groups(inputs, size, shuffled, random):
    groups = (torch.arange(inputs) // size).int()
    return groups[torch.randperm(inputs, generator=random)] if shuffled else groups


def fp8(shape, random, block, name="weight_scale", dtype=torch.float32, codes=torch.float8_e4m3fn, view=None):
    """`view` gives the shape that the grid of scales is stored in."""
    weight = (torch.randn(shape, generator=random) * 64).clamp(-448, 448).to(codes)
    scales = _scales(shape, block, 64, random)
    stored, scales = _exponents(scales, dtype) if dtype.itemsize == 1 else (scales.to(dtype),) * 2
    stored = stored.reshape(view(*stored.shape)) if view else stored
    return {"weight": weight, name: stored}, weight.float() * _spread(scales, shape, block)


def mxfp4(shape, random, name, scale, codes_dtype=torch.uint8, dtype=torch.uint8):
    codes = _codes(16, shape, random)
    stored, scales = _exponents(_scales(shape, (1, 32), 3, random), dtype)
    tensors = {name: pack(codes, 4, word=numpy.uint8).view(codes_dtype), scale: stored}
    return tensors, FP4_VALUES[codes] * _spread(scales, shape, (1, 32))


def nvfp4(shape, random, modelopt):
    codes, overall = _codes(16, shape, random), 2000 + 1000 * torch.rand((), generator=random)
    scales = (_scales(shape, (1, 16), 3, random) * overall).to(torch.float8_e4m3fn)
    packed = pack(codes, 4, word=numpy.uint8)
    if modelopt:
        tensors = {"weight": packed, "weight_scale_2": 1 / overall, "input_scale": torch.ones(())}
    else:
        tensors = {"weight_packed": packed, "weight_global_scale": overall[None], "input_global_scale": torch.ones(1)}
    return tensors | {"weight_scale": scales}, FP4_VALUES[codes] * _spread(scales, shape, (1, 16)) / overall


def _integers(shape, random, bits, block, symmetric, dtype, groups=None):
    """Unsigned codes and zero points, the scales, and the weights."""
    codes, scales = _codes(2**bits, shape, random), _scales(shape, block, 2**bits / 3, random).to(dtype)
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if symmetric else _codes(2**bits, scales.shape, random)
    return codes, zeros, scales, (codes - _spread(zeros, shape, block, groups)) * _spread(scales, shape, block, groups)


def plain_integers(shape, random, bits, block, symmetric=True, dtype=torch.int8):
    codes, zeros, scales, weights = _integers(shape, random, bits, block, symmetric, torch.bfloat16)
    if block == TENSOR:
        zeros, scales = zeros[0], scales[0]
    tensors = {"weight": (codes - 2 ** (bits - 1)).to(dtype), "weight_scale": scales}
    return tensors if symmetric else tensors | {"weight_zero_point": (zeros - 2 ** (bits - 1)).char()}, weights


def packed_integers(shape, random, bits, block, symmetric=True, shuffled=False, straddle=True, with_shape=True):
    groups = _groups(shape[1], block[1], shuffled, random)
    codes, zeros, scales, weights = _integers(shape, random, bits, block, symmetric, torch.bfloat16, groups)
    tensors = {"weight_packed": pack(codes, bits, straddle), "weight_scale": scales}
    if with_shape:
        tensors["weight_shape"] = torch.tensor(shape)
    if not symmetric:
        tensors["weight_zero_point"] = pack(zeros.T, bits, straddle).T
    if shuffled:
        tensors["weight_g_idx"] = groups
    return tensors, weights


def gptq(shape, random, bits, size, symmetric=False, shuffled=False, v2=False, with_index=True):
    groups = _groups(shape[1], size, shuffled, random)
    codes, zeros, scales, weights = _integers(shape, random, bits, (1, size), symmetric, torch.float16, groups)
    if v2:
        qzeros = pack(zeros.T, bits)
    elif bits == 3:
        qzeros = pack((zeros.T - 1) % 8, bits)
    else:
        qzeros = pack(zeros.T, bits) - pack(torch.ones(1, 32 // bits), bits)
    tensors = {"qweight": pack(codes, bits).T, "qzeros": qzeros, "scales": scales.T}
    return tensors | {"g_idx": groups} if with_index else tensors, weights


def awq(shape, random, size):
    def interleaved(codes):
        eights = functional.pad(codes.T, (0, -len(codes) % 8)).unflatten(1, (-1, 8))
        return pack(eights[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    codes, zeros, scales, weights = _integers(shape, random, 4, (1, size), False, torch.float16)
    return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, weights


def exl2(shape, random, group_sizes=(32, 32, 64, 128), widths=(2, 3, 4, 5, 6, 8)):
    outputs, inputs = shape[0] + -shape[0] % 32, shape[1]
    sizes = []
    while sum(sizes) < inputs:
        sizes.append(min(group_sizes[_codes(len(group_sizes), (), random)], inputs - sum(sizes)))
    plan = sorted((widths[_codes(len(widths), (), random)] for _ in sizes), reverse=True)
    words, table, steps, largest, stored = [], [], [], [], []
    for size, bits in zip(sizes, plan, strict=True):
        codes = _codes(2**bits, (outputs, size), random)
        table += [bits, sum(map(len, words))]
        words.append(pack(codes, bits).T)
        steps.append(_codes(16, (outputs,), random))
        largest.append(((6 + torch.rand((), generator=random)) / 2**bits / inputs**0.5).half())
        stored.append((codes - 2 ** (bits - 1)) * ((steps[-1][:, None] + 1) ** 2 * largest[-1].float() / 256))
    places = torch.randperm(inputs, generator=random)
    tensors = {
        "q_weight": torch.cat(words),
        "q_groups": torch.tensor(table).short(),
        "q_scale": pack(torch.stack(steps), 4),
        "q_scale_max": torch.stack(largest),
        "q_invperm": places.int(),
    }
    return tensors, torch.cat(stored, 1)[: shape[0], places]


def unquantized(shape, random):
    weight = (torch.randn(shape, generator=random) / shape[1] ** 0.5).bfloat16()
    return {"weight": weight}, weight.float()


def method(name, **settings):
    return {"quantization_config": {"quant_method": name, **settings}}


def compressed(stored_as, kind, bits, strategy, version="0.20.1", **weights):
    group = {"targets": ["Linear"], "weights": {"type": kind, "num_bits": bits, "strategy": strategy, **weights}}
    return method("compressed-tensors", format=stored_as, config_groups={"group_0": group}, version=version)


def lightcompress(*arguments, **weights):
    return {"compression_config": compressed(*arguments, version=None, **weights)["quantization_config"]}


class StoredFormat(NamedTuple):
    write: Callable
    # What it adds to config.json.
    config: dict


def _format(config, writer, **options):
    return StoredFormat(partial(writer, **options), config)


def _packed(bits, symmetric=True, shuffled=False, straddle=True):
    settings = {"group_size": 32, "symmetric": symmetric, "actorder": "group" if shuffled else None}
    config = compressed("pack-quantized", "int", bits, "group", "0.20.1" if straddle else "0.13.0", **settings)
    options = {"symmetric": symmetric, "shuffled": shuffled, "straddle": straddle}
    return _format(config, packed_integers, bits=bits, block=(1, 32), **options)


def _gptq(bits, size, v2=False, shuffled=False, **options):
    stored_as = "gptq_v2" if v2 else "gptq"
    config = method("gptq", bits=bits, group_size=size, desc_act=shuffled, checkpoint_format=stored_as)
    return _format(config, gptq, bits=bits, size=size if size > 0 else CHANNEL[1], v2=v2, shuffled=shuffled, **options)


_DEEPSEEK = method("fp8", weight_block_size=[128, 128])
_BLOCKS = {"block": (128, 128), "name": "weight_scale_inv"}
_LIGHT_FP8 = lightcompress("float-quantized", "float", 8, "channel")
_E8M0 = torch.float8_e8m0fnu

FORMATS = {
    "bf16": _format({}, unquantized),
    "fp8 blocks": _format(_DEEPSEEK, fp8, **_BLOCKS),
    "fp8 oblong blocks": _format(method("fp8", weight_block_size=[48, 20]), fp8, block=(48, 20)),
    "fp8 ue8m0": _format(_DEEPSEEK, fp8, **_BLOCKS, dtype=_E8M0),
    "fp8 tensor": _format(method("fp8"), fp8, block=TENSOR, view=lambda *_: ()),
    "fp8 tensor, transformers": _format(method("fp8"), fp8, block=TENSOR, name="weight_scale_inv", view=lambda *_: [1]),
    "fp8 channel vector": _format(method("fp8"), fp8, block=CHANNEL, view=lambda rows, _: [rows]),
    "fbgemm": _format(method("fbgemm_fp8", activation_scale_ub=1200.0), fp8, block=CHANNEL),
    "light fp8 tensor called channel": _format(_LIGHT_FP8, fp8, block=TENSOR, view=lambda *_: [1]),
    "light fp8 blocks called channel": _format(_LIGHT_FP8, fp8, **_BLOCKS),
    "light fp8 channel called blocks": _format(_DEEPSEEK, fp8, block=CHANNEL),
    "light fp8 blocks called static": _format(method("fp8", ignored_layers=[["lm_head"]]), fp8, **_BLOCKS),
    "light e5m2 over an old config": _format(_DEEPSEEK | _LIGHT_FP8, fp8, block=CHANNEL, codes=torch.float8_e5m2),
    "light int8 tensor": _format(
        lightcompress("int-quantized", "int", 8, "channel"), plain_integers, bits=8, block=TENSOR
    ),
    "light int4 unpacked": _format(
        lightcompress("int-quantized", "int", 4, "group", group_size=24),
        plain_integers,
        bits=4,
        block=(1, 24),
        dtype=torch.int32,
    ),
    "light int8 packed": _format(
        lightcompress("pack-quantized", "int", 8, "channel"), packed_integers, bits=8, block=CHANNEL, with_shape=False
    ),
    "ct fp8 blocks": _format(
        compressed("float-quantized", "float", 8, "block", block_structure="64x32"),
        fp8,
        block=(64, 32),
        dtype=torch.bfloat16,
    ),
    "ct fp8 groups": _format(compressed("naive-quantized", "float", 8, None, group_size=48), fp8, block=(1, 48)),
    "ct int8 asymmetric": _format(
        compressed("int-quantized", "int", 8, "channel", symmetric=False),
        plain_integers,
        bits=8,
        block=CHANNEL,
        symmetric=False,
    ),
    **{f"ct int{bits} asymmetric": _packed(bits, symmetric=False) for bits in (2, 3, 5, 6, 7)},
    **{f"ct int{bits} old packing": _packed(bits, symmetric=False, straddle=False) for bits in (3, 5, 6, 7)},
    "ct int4": _packed(4),
    "ct int4 act-order": _packed(4, symmetric=False, shuffled=True),
    "ct nvfp4": _format(
        compressed("nvfp4-pack-quantized", "float", 4, "tensor_group", group_size=16), nvfp4, modelopt=False
    ),
    "ct mxfp4": _format(
        compressed("mxfp4-pack-quantized", "float", 4, "group", group_size=32),
        mxfp4,
        name="weight_packed",
        scale="weight_scale",
    ),
    "ct mxfp8": _format(
        compressed("mxfp8-quantized", "float", 8, "group", group_size=32), fp8, block=(1, 32), dtype=torch.uint8
    ),
    **{f"gptq int{bits} act-order": _gptq(bits, 32, shuffled=True) for bits in (2, 3, 4, 8)},
    "gptq v2": _gptq(4, 64, v2=True),
    "gptq one group": _gptq(4, -1, symmetric=True),
    "gptq without an index": _gptq(4, 128, with_index=False),
    "awq": _format(method("awq", bits=4, group_size=32, version="GEMM", zero_point=True), awq, size=32),
    "exl2": _format(method("exl2", bits=4.65), exl2),
    "modelopt nvfp4": _format(method("modelopt", quant_algo="NVFP4", group_size=16), nvfp4, modelopt=True),
    "modelopt fp8 blocks": _format(
        method("modelopt", quant_algo="FP8_PB_WO"),
        fp8,
        block=(128, 128),
        view=lambda rows, columns: [rows, 1, columns, 1],
    ),
    "v4 fp8": _format(_DEEPSEEK, fp8, block=(128, 128), name="scale", dtype=_E8M0),
    "v4 mxfp8": _format(_DEEPSEEK, fp8, block=(1, 32), name="scale", dtype=_E8M0),
    "v4 mxfp4": _format(_DEEPSEEK, mxfp4, name="weight", scale="scale", codes_dtype=torch.int8, dtype=_E8M0),
}


def write_twins(source, scratch, config, writer_for, seed=0):
    """Copies a checkpoint twice with new matrices: as `writer_for(layer)` stores them, and in float32.

    A layer for which it gives None is kept.
    """
    random, stored, plain = torch.Generator().manual_seed(seed), read_tensors(source), read_tensors(source)
    for name in sorted(name for name, tensor in plain.items() if tensor.dim() == 2):
        layer = name.removesuffix(".weight")
        if write := writer_for(layer):
            tensors, plain[name] = write(tuple(stored.pop(name).shape), random)
            stored |= {f"{layer}.{suffix}": tensor.contiguous() for suffix, tensor in tensors.items()}
    folders = [shutil.copytree(source, scratch / name) for name in ("stored", "dequantized")]
    write_tensors(folders[0], stored)
    write_tensors(folders[1], {name: tensor.contiguous() for name, tensor in plain.items()})
    edit_config(folders[0], **config)
    return folders


def projections(write):
    """For `write_twins`: what quantisers convert unless told otherwise."""
    return lambda layer: write if is_projection(layer) else None


def is_projection(layer):
    """By any model's names. Compressors and the indexer's head weights are published unquantised."""
    return bool(re.search(r"(?<!weights)_proj|\.w([123k]|q_[ab]|o_[ab]|kv)$", layer)) and not _COMPRESSOR.search(layer)


def write_published_v4_twins(source, scratch):
    """FP8 blocks with exponents for scales, and routed experts in MXFP4."""

    def writer_for(layer):
        return is_projection(layer) and FORMATS["v4 mxfp4" if ".experts." in layer else "v4 fp8"].write

    config = method("fp8", fmt="e4m3", scale_fmt="ue8m0", weight_block_size=[128, 128]) | {"expert_dtype": "fp4"}
    return write_twins(source, scratch, config, writer_for)
