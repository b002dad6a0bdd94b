"""Checkpoints outlive releases. If one of these fails, the code is wrong: the expectations are never updated.

The bytes were worked out from each format's definition, for a layer whose rows all repeat four given values.
"""

import json
import struct

import pytest
import torch

from text_generation_server.model_loader.source import ModelSource
from text_generation_server.weights.tensors import Tensors
from tiny_models import read_tensors, write_llama, write_tensors

LAYER, SHAPE = "model.layers.0.mlp.down_proj", (160, 288)
CT = "compressed-tensors"
UNQUANTIZED = ["lm_head", "model.embed_tokens"]

FP8_ROW, FP8_CODES = [224, -0.5, 1, 0], bytes([0x7E, 0xB8, 0x40, 0x00])
FP4_ROW, FP4_CODES = [3, -0.25, 1, 0], bytes([0x97, 0x04])
INT8_ROW = [63.5, -0.5, 1, 0]
HALF_F32, HALF_BF16, HALF_E8M0 = struct.pack("<f", 0.5), bytes([0x00, 0x3F]), bytes([126])
WEIGHT_SHAPE = ("I64", (2,), struct.pack("<2q", *SHAPE))

FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
FP4, INT8, INT4 = FP8 | {"num_bits": 4}, FP8 | {"type": "int"}, FP8 | {"type": "int", "num_bits": 4}
GROUPS, ROWS, TOKENS = {"strategy": "group", "group_size": 32}, {"strategy": "channel"}, {"strategy": "token"}
BLOCKS = {"strategy": "block", "block_structure": [128, 128]}
MX = GROUPS | {"scale_dtype": "torch.uint8"}


def compressed(format, weights, activations=None):
    group = {
        "targets": ["Linear"],
        "format": format,
        "weights": weights | {"dynamic": False},
        "input_activations": activations and activations | {"dynamic": True},
        "output_activations": None,
    }
    return {
        "quant_method": CT,
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": UNQUANTIZED,
        "kv_cache_scheme": None,
    }


FP8_BLOCK_TENSORS = {"weight": ("F8_E4M3", SHAPE, FP8_CODES), "weight_scale": ("F32", (2, 3), HALF_F32)}
# Each key is the command's scheme, format and activations. Each value is the source's row, the dtype, shape and
# repeating bytes of every written tensor, and the written config.
FORMATS = {
    ("fp8-block",): (
        FP8_ROW,
        {"weight": ("F8_E4M3", SHAPE, FP8_CODES), "weight_scale_inv": ("F32", (2, 3), HALF_F32)},
        {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": UNQUANTIZED,
            "ignored_layers": UNQUANTIZED,
        },
    ),
    ("fp8-block", CT): (
        FP8_ROW,
        FP8_BLOCK_TENSORS,
        compressed("float-quantized", FP8 | BLOCKS, FP8 | GROUPS | {"group_size": 128}),
    ),
    ("fp8-block", CT, "token"): (FP8_ROW, FP8_BLOCK_TENSORS, compressed("float-quantized", FP8 | BLOCKS, FP8 | TOKENS)),
    ("fp8-block", CT, "none"): (FP8_ROW, FP8_BLOCK_TENSORS, compressed("naive-quantized", FP8 | BLOCKS)),
    ("fp8-dynamic",): (
        FP8_ROW,
        {"weight": ("F8_E4M3", SHAPE, FP8_CODES), "weight_scale": ("F32", (160, 1), HALF_F32)},
        compressed("float-quantized", FP8 | ROWS, FP8 | TOKENS),
    ),
    ("int8",): (
        INT8_ROW,
        {
            "weight_packed": ("I32", (160, 72), bytes([0xFF, 0x7F, 0x82, 0x80])),
            "weight_scale": ("BF16", (160, 9), HALF_BF16),
            "weight_shape": WEIGHT_SHAPE,
        },
        compressed("pack-quantized", INT8 | GROUPS),
    ),
    ("int8", CT, "token"): (
        INT8_ROW,
        {"weight": ("I8", SHAPE, bytes([0x7F, 0xFF, 0x02, 0x00])), "weight_scale": ("F32", (160, 1), HALF_F32)},
        compressed("int-quantized", INT8 | ROWS, INT8 | TOKENS),
    ),
    ("int4",): (
        [-4, 3.5, 1, 0],
        {
            "weight_packed": ("I32", (160, 36), bytes([0xF0, 0x8A])),
            "weight_scale": ("BF16", (160, 9), HALF_BF16),
            "weight_shape": WEIGHT_SHAPE,
        },
        compressed("pack-quantized", INT4 | GROUPS),
    ),
    ("mxfp8",): (
        FP8_ROW,
        {"weight": ("F8_E4M3", SHAPE, FP8_CODES), "weight_scale": ("U8", (160, 9), HALF_E8M0)},
        compressed("mxfp8-quantized", FP8 | MX, FP8 | MX),
    ),
    ("mxfp4",): (
        FP4_ROW,
        {"weight_packed": ("U8", (160, 144), FP4_CODES), "weight_scale": ("U8", (160, 9), HALF_E8M0)},
        compressed("mxfp4-pack-quantized", FP4 | MX),
    ),
    ("nvfp4",): (
        FP4_ROW,
        {
            "weight_packed": ("U8", (160, 144), FP4_CODES),
            # 0x78 is 256, which the global scale divides down to a half.
            "weight_scale": ("F8_E4M3", (160, 18), bytes([0x78])),
            "weight_global_scale": ("F32", (1,), struct.pack("<f", 512)),
        },
        compressed(
            "nvfp4-pack-quantized",
            FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
        ),
    ),
}


def stored_layer(file):
    """Returns the dtype, shape and bytes of each of LAYER's tensors. It parses the file with no library."""
    content = file.read_bytes()
    data_start = 8 + int.from_bytes(content[:8], "little")
    header, data = json.loads(content[8:data_start]), content[data_start:]
    assert header["__metadata__"] == {"format": "pt"}
    tensors = {}
    for name, entry in header.items():
        if name.startswith(LAYER):
            start, end = entry["data_offsets"]
            tensors[name.removeprefix(f"{LAYER}.")] = (entry["dtype"], tuple(entry["shape"]), data[start:end])
    return tensors


@pytest.mark.parametrize("arguments", FORMATS, ids=" ".join)
def test_names_dtypes_shapes_bytes_and_config(tmp_path, quantize, arguments):
    row, tensors, config = FORMATS[arguments]
    source = write_llama(tmp_path / "source", hidden_size=160, head_dim=32, num_hidden_layers=1)
    weight = torch.tensor(row).repeat(SHAPE[0], SHAPE[1] // len(row))
    write_tensors(source, read_tensors(source) | {f"{LAYER}.weight": weight.bfloat16()})
    out, _ = quantize(source, *arguments)

    assert json.loads((out / "config.json").read_text())["quantization_config"] == config
    stored = stored_layer(out / "model.safetensors")
    assert stored.keys() == tensors.keys()
    for name, (dtype, shape, pattern) in tensors.items():
        content = stored[name][2]
        assert stored[name] == (dtype, shape, pattern * (len(content) // len(pattern)))
    written = ModelSource.open(out)
    read_back = written.loader.read(Tensors(written.headers), LAYER, SHAPE, *map(range, SHAPE))
    assert torch.equal(read_back.dequantize(), weight)
