"""Writers of random matrices in every stored format, against which the weight loaders are tested.

They follow the formats' definitions, and share no code with the loaders. A writer takes a shape, [outputs, inputs], and
a torch generator. It returns the layer's tensors by suffix, and the float32 weights that they encode.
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
# A block is the [rows, columns] that share a scale. These two are longer than any axis, so they give one scale for each
# output channel, and one for the whole tensor.
_WHOLE_AXIS = 10**6
CHANNEL = (1, _WHOLE_AXIS)
TENSOR = (_WHOLE_AXIS, _WHOLE_AXIS)

_E8M0_BIAS = 127
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
_PROJECTION = re.compile(r"(?<!weights)_proj|\.w([123k]|q_[ab]|o_[ab]|kv)$")
_COMPRESSOR = re.compile(r"\.compressor\.(indexer\.)?(wkv|kv_proj|gate_proj)$")


def pack(codes, bits, straddle=True, word=numpy.int32):
    """Packs each row of codes into words, lowest bit first.

    With `straddle`, a code may continue in the next word. Without it, each word holds whole codes and then zeros.
    """
    word_bits = 8 * numpy.dtype(word).itemsize
    used_bits = word_bits if straddle else word_bits // bits * bits
    # Each element of these tensors is one bit.
    rows = ((codes.long()[..., None] >> torch.arange(bits)) & 1).flatten(1)
    words = _pad_columns(rows, used_bits).reshape(len(codes), -1, used_bits)
    rows = functional.pad(words, (0, word_bits - used_bits)).flatten(1)
    packed_bytes = numpy.packbits(rows.numpy(), 1, bitorder="little")
    return torch.from_numpy(numpy.ascontiguousarray(packed_bytes).view(word))


def _round_up(number, multiple):
    return math.ceil(number / multiple) * multiple


def _pad_columns(matrix, multiple):
    num_columns = matrix.shape[1]
    return functional.pad(matrix, (0, _round_up(num_columns, multiple) - num_columns))


def _random_codes(num_values, shape, random):
    return torch.randint(num_values, shape, generator=random)


def _random_choice(options, random):
    return options[_random_codes(len(options), (), random)]


def _random_scales(shape, block, typical_code, random):
    """Returns a different scale for each block, sized so that the weights are about as large as a model's."""
    num_outputs, num_inputs = shape
    block_rows, block_columns = block
    grid_shape = math.ceil(num_outputs / block_rows), math.ceil(num_inputs / block_columns)
    return (0.3 + torch.rand(grid_shape, generator=random)) / typical_code / num_inputs**0.5


def _expand(grid, shape, block, groups=None):
    """Expands a value for each block to one for each weight. `groups` gives each input's column of the grid."""
    num_outputs, num_inputs = shape
    block_rows, block_columns = block
    if groups is None:
        groups = torch.arange(num_inputs) // block_columns
    return grid.float()[torch.arange(num_outputs) // block_rows][:, groups]


def _to_e8m0(scales, dtype):
    """Rounds scales to powers of two. Returns their E8M0 bytes, viewed as `dtype`, and their values."""
    exponents = scales.log2().round()
    return (exponents + _E8M0_BIAS).byte().view(dtype), 2**exponents


def _group_index(num_inputs, group_size, shuffled, random):
    """Returns the group of each input. Act-order checkpoints have them shuffled."""
    groups = (torch.arange(num_inputs) // group_size).int()
    return groups[torch.randperm(num_inputs, generator=random)] if shuffled else groups


def fp8(shape, random, block, name="weight_scale", dtype=torch.float32, codes=torch.float8_e4m3fn, view=None):
    """Writes FP8 weights of dtype `codes`, with a scale for each block.

    `name` and `dtype` are the scale tensor's, and a one-byte dtype means E8M0. `view(rows, columns)` maps the shape of
    the grid of scales to the shape that it is stored in.
    """
    weight = (torch.randn(shape, generator=random) * 64).clamp(-448, 448).to(codes)
    scales = _random_scales(shape, block, 64, random)
    if dtype.itemsize == 1:
        stored_scales, scales = _to_e8m0(scales, dtype)
    else:
        stored_scales = scales = scales.to(dtype)
    if view:
        stored_scales = stored_scales.reshape(view(*stored_scales.shape))
    return {"weight": weight, name: stored_scales}, weight.float() * _expand(scales, shape, block)


def mxfp4(shape, random, name, scale, codes_dtype=torch.uint8, dtype=torch.uint8):
    """Writes FP4 codes under the suffix `name`, and an E8M0 scale for every 32 inputs under the suffix `scale`."""
    block = (1, 32)
    codes = _random_codes(16, shape, random)
    stored_scales, scales = _to_e8m0(_random_scales(shape, block, 3, random), dtype)
    tensors = {name: pack(codes, 4, word=numpy.uint8).view(codes_dtype), scale: stored_scales}
    return tensors, FP4_VALUES[codes] * _expand(scales, shape, block)


def nvfp4(shape, random, modelopt):
    """Writes FP4 codes, an FP8 scale for every 16 inputs, and a global scale, as ModelOpt or compressed-tensors does.

    compressed-tensors divides by its global scale, and ModelOpt stores the reciprocal.
    """
    block = (1, 16)
    codes = _random_codes(16, shape, random)
    global_scale = 2000 + 1000 * torch.rand((), generator=random)
    scales = (_random_scales(shape, block, 3, random) * global_scale).to(torch.float8_e4m3fn)
    packed = pack(codes, 4, word=numpy.uint8)
    if modelopt:
        tensors = {"weight": packed, "weight_scale_2": 1 / global_scale, "input_scale": torch.ones(())}
    else:
        tensors = {
            "weight_packed": packed,
            "weight_global_scale": global_scale[None],
            "input_global_scale": torch.ones(1),
        }
    tensors["weight_scale"] = scales
    return tensors, FP4_VALUES[codes] * _expand(scales, shape, block) / global_scale


def _random_integers(shape, random, bits, block, symmetric, dtype, groups=None):
    """Returns unsigned codes, unsigned zero points, scales, and the weights, which are (code - zero) * scale."""
    codes = _random_codes(2**bits, shape, random)
    scales = _random_scales(shape, block, 2**bits / 3, random).to(dtype)
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if symmetric else _random_codes(2**bits, scales.shape, random)
    weights = (codes - _expand(zeros, shape, block, groups)) * _expand(scales, shape, block, groups)
    return codes, zeros, scales, weights


def plain_integers(shape, random, bits, block, symmetric=True, dtype=torch.int8):
    """Writes compressed-tensors' `int-quantized` format, which has one signed code in each element."""
    codes, zeros, scales, weights = _random_integers(shape, random, bits, block, symmetric, torch.bfloat16)
    if block == TENSOR:
        zeros, scales = zeros[0], scales[0]
    midpoint = 2 ** (bits - 1)
    tensors = {"weight": (codes - midpoint).to(dtype), "weight_scale": scales}
    if not symmetric:
        tensors["weight_zero_point"] = (zeros - midpoint).char()
    return tensors, weights


def packed_integers(shape, random, bits, block, symmetric=True, shuffled=False, straddle=True, with_shape=True):
    """Writes compressed-tensors' `pack-quantized` format, which packs unsigned codes into int32 words."""
    groups = _group_index(shape[1], block[1], shuffled, random)
    codes, zeros, scales, weights = _random_integers(shape, random, bits, block, symmetric, torch.bfloat16, groups)
    tensors = {"weight_packed": pack(codes, bits, straddle), "weight_scale": scales}
    if with_shape:
        tensors["weight_shape"] = torch.tensor(shape)
    if not symmetric:
        tensors["weight_zero_point"] = pack(zeros.T, bits, straddle).T
    if shuffled:
        tensors["weight_g_idx"] = groups
    return tensors, weights


def gptq(shape, random, bits, size, symmetric=False, shuffled=False, v2=False, with_index=True):
    """Writes GPTQ with groups of `size` inputs. Version 1 stores each zero point minus one, and `v2` does not."""
    groups = _group_index(shape[1], size, shuffled, random)
    codes, zeros, scales, weights = _random_integers(shape, random, bits, (1, size), symmetric, torch.float16, groups)
    if v2:
        qzeros = pack(zeros.T, bits)
    elif bits == 3:
        qzeros = pack((zeros.T - 1) % 8, bits)
    else:
        # The ones are subtracted from whole words, so a zero point of 0 borrows from its neighbour.
        qzeros = pack(zeros.T, bits) - pack(torch.ones(1, 32 // bits), bits)
    tensors = {"qweight": pack(codes, bits).T, "qzeros": qzeros, "scales": scales.T}
    if with_index:
        tensors["g_idx"] = groups
    return tensors, weights


def awq(shape, random, size):
    """Writes AWQ's GEMM format with groups of `size` inputs. A word holds the 4-bit codes of eight outputs."""

    def pack_interleaved(codes):
        words = _pad_columns(codes.T, 8).unflatten(1, (-1, 8))
        return pack(words[:, :, _AWQ_ORDER].flatten(1), 4)

    codes, zeros, scales, weights = _random_integers(shape, random, 4, (1, size), False, torch.float16)
    return {"qweight": pack_interleaved(codes), "qzeros": pack_interleaved(zeros), "scales": scales.T}, weights


def exl2(shape, random, group_sizes=(32, 32, 64, 128), widths=(2, 3, 4, 5, 6, 8)):
    """Writes exl2, whose inputs are permuted. Each group draws a size from `group_sizes` and bits from `widths`."""
    num_outputs, num_inputs = shape
    padded_outputs = _round_up(num_outputs, 32)
    sizes = []
    while sum(sizes) < num_inputs:
        sizes.append(min(_random_choice(group_sizes, random), num_inputs - sum(sizes)))
    bits_of_groups = sorted((_random_choice(widths, random) for _ in sizes), reverse=True)

    packed_groups = []
    group_table = []
    scale_codes = []
    max_scales = []
    group_weights = []
    for size, bits in zip(sizes, bits_of_groups, strict=True):
        codes = _random_codes(2**bits, (padded_outputs, size), random)
        scale_code = _random_codes(16, (padded_outputs,), random)
        max_scale = ((6 + torch.rand((), generator=random)) / 2**bits / num_inputs**0.5).half()
        scale = (scale_code[:, None] + 1) ** 2 * max_scale.float() / 256
        first_row = sum(len(group) for group in packed_groups)
        group_table += [bits, first_row]
        packed_groups.append(pack(codes, bits).T)
        scale_codes.append(scale_code)
        max_scales.append(max_scale)
        group_weights.append((codes - 2 ** (bits - 1)) * scale)

    inverse_permutation = torch.randperm(num_inputs, generator=random)
    tensors = {
        "q_weight": torch.cat(packed_groups),
        "q_groups": torch.tensor(group_table).short(),
        "q_scale": pack(torch.stack(scale_codes), 4),
        "q_scale_max": torch.stack(max_scales),
        "q_invperm": inverse_permutation.int(),
    }
    return tensors, torch.cat(group_weights, 1)[:num_outputs, inverse_permutation]


def unquantized(shape, random):
    weight = (torch.randn(shape, generator=random) / shape[1] ** 0.5).bfloat16()
    return {"weight": weight}, weight.float()


def method(name, **settings):
    """Returns the config.json entry that declares a quantisation method."""
    return {"quantization_config": {"quant_method": name, **settings}}


def compressed(stored_as, kind, bits, strategy, version="0.20.1", **weights):
    """Returns the config.json entry of compressed-tensors, with one scheme for every linear layer."""
    group = {"targets": ["Linear"], "weights": {"type": kind, "num_bits": bits, "strategy": strategy, **weights}}
    return method("compressed-tensors", format=stored_as, config_groups={"group_0": group}, version=version)


def lightcompress(*arguments, **weights):
    """Returns the same entry as LightCompress writes it: under `compression_config`, and with no version."""
    return {"compression_config": compressed(*arguments, version=None, **weights)["quantization_config"]}


class StoredFormat(NamedTuple):
    """A stored format: its writer, and the entries that it adds to config.json."""

    write: Callable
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
    # A group size of -1 means one group over all inputs.
    group_size = size if size > 0 else _WHOLE_AXIS
    return _format(config, gptq, bits=bits, size=group_size, v2=v2, shuffled=shuffled, **options)


_DEEPSEEK = method("fp8", weight_block_size=[128, 128])
_BLOCKS = {"block": (128, 128), "name": "weight_scale_inv"}
_LIGHT_FP8 = lightcompress("float-quantized", "float", 8, "channel")
_E8M0 = torch.float8_e8m0fnu

# In these names, "ct" is compressed-tensors, "light" is LightCompress and "v4" is DeepSeek-V4. "X called Y" stores X
# under a config that declares Y.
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
    """Copies a checkpoint twice with new random matrices, and returns the stored copy and the dequantised one.

    `writer_for(layer)` gives the writer of each layer, or None to leave that layer as it is. `config` is added to the
    stored copy's config.json.
    """
    random = torch.Generator().manual_seed(seed)
    stored = read_tensors(source)
    dequantized = read_tensors(source)
    for name in sorted(name for name, tensor in dequantized.items() if tensor.dim() == 2):
        layer = name.removesuffix(".weight")
        if write := writer_for(layer):
            shape = tuple(stored.pop(name).shape)
            tensors, dequantized[name] = write(shape, random)
            stored |= {f"{layer}.{suffix}": tensor.contiguous() for suffix, tensor in tensors.items()}

    stored_folder = shutil.copytree(source, scratch / "stored")
    write_tensors(stored_folder, stored)
    edit_config(stored_folder, **config)
    dequantized_folder = shutil.copytree(source, scratch / "dequantized")
    write_tensors(dequantized_folder, {name: tensor.contiguous() for name, tensor in dequantized.items()})
    return [stored_folder, dequantized_folder]


def projections(write):
    """Returns a `writer_for` that applies `write` to the projections, which quantisers convert by default."""
    return lambda layer: write if is_projection(layer) else None


def is_projection(layer):
    """Returns True for a projection that published checkpoints quantise, under any model's names.

    They leave the compressors and the indexer's head weights unquantised.
    """
    return bool(_PROJECTION.search(layer)) and not _COMPRESSOR.search(layer)


def write_published_v4_twins(source, scratch):
    """Runs `write_twins` with DeepSeek-V4's formats: MXFP4 routed experts, and elsewhere FP8 with E8M0 block scales."""

    def writer_for(layer):
        if not is_projection(layer):
            return None
        return FORMATS["v4 mxfp4" if ".experts." in layer else "v4 fp8"].write

    config = method("fp8", fmt="e4m3", scale_fmt="ue8m0", weight_block_size=[128, 128]) | {"expert_dtype": "fp4"}
    return write_twins(source, scratch, config, writer_for)
