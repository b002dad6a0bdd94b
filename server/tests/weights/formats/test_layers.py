"""One matrix in each stored format: any slice of it is read exactly, and without reading the rest."""

from random import Random

import pytest
import torch

from stored_formats import FORMATS, exl2, gptq, method, pack
from text_generation_kernels import bit_fields
from text_generation_kernels.cpu.backend import CpuBackend
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.weights import exl2 as exl2_loader
from text_generation_server.weights.loader import Weights

each_format = pytest.mark.parametrize("name", FORMATS)


def test_the_packer_that_the_other_tests_trust():
    assert pack(torch.arange(8)[None], 4).tolist() == [[0x76543210]]
    assert pack(torch.tensor([[0] * 10 + [0b101]]), 3).tolist() == [[1 << 30, 1]]
    assert pack(torch.tensor([[0] * 10 + [0b101]]), 3, straddle=False).tolist() == [[0, 0b101]]


@each_format
def test_any_slice_is_exact(store, random, monkeypatch, name):
    # Small slabs make these matrices take several, as real ones do.
    monkeypatch.setattr(bit_fields, "_SLAB_VALUES", 5000)
    monkeypatch.setattr(exl2_loader, "_SLAB_CODES", 5000)
    rng = Random(name)
    for _ in range(4):
        shape = rng.randint(8, 300), rng.randint(8, 400)
        tensors, weights = FORMATS[name].write(shape, random)
        layer = store(tensors, FORMATS[name].config, shape)
        assert set(layer.format.tensors) == set(layer.tensors.headers)
        layer.assert_holds(weights)
        whole = layer.read().dequantize()
        for _ in range(5):
            (top, bottom), (left, right) = (sorted(rng.sample(range(size + 1), 2)) for size in shape)
            part = layer.read(range(top, bottom), range(left, right))
            assert torch.equal(part.dequantize(), whole[top:bottom, left:right])


@each_format
def test_the_products_of_the_shards_add_up_to_the_whole(store, random, name):
    rng = Random(name)
    ops = CpuBackend(torch.float32, threads=1)
    for world_size in (2, 3, rng.randint(4, 8)):
        shape = rng.randint(8, 300), rng.randint(8, 400)
        tensors, weights = FORMATS[name].write(shape, random)
        layer = store(tensors, FORMATS[name].config, shape)
        x = torch.randn(3, shape[1], generator=random)
        column_products = []
        row_products = []
        for rank in range(world_size):
            checkpoint = Weights(layer.tensors, Ranks(rank, world_size))
            column_shard = layer.loader.get_weights_col(checkpoint, "layer", shape)
            column_products.append(ops.linear(x, ops.pack_matrix(column_shard)))

            inputs = checkpoint.ranks.shard_range(shape[1])
            row_shard = layer.loader.get_weights_row(checkpoint, "layer", shape, inputs)
            row_products.append(ops.linear(x[:, inputs.start : inputs.stop].contiguous(), ops.pack_matrix(row_shard)))
        for product in (torch.cat(column_products, 1), sum(row_products)):
            torch.testing.assert_close(product, x @ weights.T, rtol=0, atol=2e-5)


@each_format
def test_a_shard_reads_only_its_part(store, random, monkeypatch, name):
    shape = 512, 1024
    tensors, _ = FORMATS[name].write(shape, random)
    layer = store(tensors, FORMATS[name].config, shape)
    sizes = []
    read = layer.tensors.read

    def counted(*arguments):
        part = read(*arguments)
        sizes.append(part.nbytes)
        return part

    monkeypatch.setattr(layer.tensors, "read", counted)
    parts = [{"rows": range(130, 258)}]
    # exl2 permutes its inputs, so a range of them is scattered over all its words.
    if name != "exl2":
        parts.append({"columns": range(260, 516)})
    for part in parts:
        sizes.clear()
        layer.read(**part)
        # A shard reads a quarter of the codes, but with act-order it reads all the scales.
        assert sum(sizes) < 0.5 * sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize("name", [name for name in FORMATS if "fp4" in name or "mxfp8" in name or name == "exl2"])
def test_small_scales_stay_small(store, random, name):
    tensors, _ = FORMATS[name].write((64, 256), random)
    assert store(tensors, FORMATS[name].config, (64, 256)).read().unpack().scales.values.dtype == torch.bfloat16


@pytest.mark.parametrize("v2", [False, True])
def test_symmetric_gptq_has_centred_codes_and_no_zero_points(store, random, v2):
    tensors, _ = gptq((64, 128), random, 4, 32, symmetric=True, v2=v2)
    assert (tensors["qzeros"].view(torch.uint8) == (0x88 if v2 else 0x77)).all()
    layout = store(tensors, method("gptq", group_size=32, format="gptq_v2" if v2 else None), (64, 128)).read().unpack()
    assert (layout.codes.min(), layout.codes.max(), layout.zeros) == (-8, 7, None)


def test_exl2_offsets_are_unsigned(store, random):
    shape = 8, 160_000
    tensors, weights = exl2(shape, random, group_sizes=[12800], widths=[8])
    assert tensors["q_groups"].min() < 0
    store(tensors, {}, shape).assert_holds(weights)


@pytest.mark.parametrize("name", ["fp8 blocks", "ct fp8 blocks", "gptq without an index"])
@pytest.mark.parametrize("shape", [(576, 256), (192, 256), (10944, 64), (64, 10944)], ids=str)
def test_the_ragged_shapes_of_deepseek_v2_lite(store, random, name, shape):
    tensors, weights = FORMATS[name].write(shape, random)
    store(tensors, FORMATS[name].config, shape).assert_holds(weights)


@pytest.mark.parametrize(
    ("name", "described", "aliases"),
    [
        ("bf16", "BF16", ""),
        ("fp8 blocks", "FP8, 128×128 blocks", "fp8"),
        ("fp8 tensor", "FP8, per tensor", "fp8"),
        ("light e5m2 over an old config", "FP8 E5M2, per channel", "fp8 compressed-tensors"),
        ("ct mxfp8", "MXFP8", "mxfp8 fp8 compressed-tensors"),
        ("ct int3 asymmetric", "int3, groups of 32, zero points", "compressed-tensors"),
        ("ct int4 act-order", "int4, groups of 32, zero points, act-order", "int4 compressed-tensors"),
        ("gptq int4 act-order", "GPTQ int4, groups of 32, act-order", "gptq marlin int4"),
        ("awq", "AWQ int4, groups of 32", "awq marlin int4"),
        ("exl2", "exl2", "exl2"),
        ("modelopt nvfp4", "NVFP4", "nvfp4"),
        ("v4 mxfp4", "MXFP4", "mxfp4"),
    ],
)
def test_formats_are_named(store, random, name, described, aliases):
    stored = store(FORMATS[name].write((160, 288), random)[0], FORMATS[name].config, (160, 288)).format
    assert (stored.name, list(stored.aliases)) == (described, aliases.split())


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "fp8 oblong blocks"])
def test_packed_weights_take_little_more_than_on_disk(store, random, name):
    """The oblong blocks are left out, because a group whose size is not a multiple of 16 is padded."""
    tensors, _ = FORMATS[name].write((256, 768), random)
    matrix = CpuBackend(torch.bfloat16, threads=1).pack_matrix(store(tensors, FORMATS[name].config, (256, 768)).read())
    if "int7" in name:
        # Seven bits are widened to eight.
        max_ratio = 1.4
    elif "fp4" in name:
        max_ratio = 1.02
    else:
        max_ratio = 1.15
    assert matrix.whole.nbytes <= max_ratio * sum(tensor.nbytes for tensor in tensors.values())
