#!/usr/bin/env python3
"""Time each CPU kernel at DeepSeek-V2-Lite's shapes, as a share of what this machine can do.

    roofline.py [--instruction-set avx2]

A kernel on one row is compared with streaming memory, and one on many with bare multiply-adds. The machine's peaks are
measured anew before each kernel, since on a shared machine they drift. One-row kernels also take turns with int4's.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from text_generation_kernels.backend import Chunk
from text_generation_kernels.cpu.backend import CpuBackend, instruction_sets
from text_generation_kernels.layouts import Dense, Grid, GroupedInteger, Layout, ScaledFloat, Shape
from text_generation_kernels.moe import Expert, TopK
from text_generation_server.system.resources import usable_cores
from text_generation_server.weights.quantize.blocks import MXFP4, NVFP4, BlockQuantizer

HIDDEN, EXPERT_WIDTH, EXPERTS, TOP_K, PROMPT = 2048, 1408, 64, 6, 1024
# Read in turn by a decoding kernel, so that none of it is still in cache.
STREAMED_BYTES = 600e6
ROUNDS = 21


@dataclass(frozen=True)
class Kernel:
    name: str
    run: Callable[[], object]
    # One of the fields of `Peaks`, and how much of it a run does.
    limit: str
    work: float


def codes(shape: Shape, bits: int) -> torch.Tensor:
    return torch.randint(-(1 << bits - 1), 1 << bits - 1, shape, dtype=torch.int8)


def scales(shape: Shape, block: Shape, dtype: torch.dtype = torch.bfloat16) -> Grid:
    return Grid.of_blocks(torch.rand(shape[0] // block[0], shape[1] // block[1]).to(dtype) / 999, shape, block)


def fp8(shape: Shape) -> Layout:
    values = (torch.randn(shape) * 64).to(torch.float8_e4m3fn)
    return ScaledFloat(values.view(torch.uint8), scales(shape, (128, 128), torch.float32))


def symmetric(bits: int, shape: Shape) -> Layout:
    return GroupedInteger(codes(shape, bits), scales(shape, (1, 32)))


def with_zeros(shuffled: bool, shape: Shape) -> Layout:
    grid = scales(shape, (1, 128), torch.float16)
    groups = grid.columns[torch.randperm(shape[1])] if shuffled else grid.columns
    zeros = Grid.of_groups(codes((shape[0], shape[1] // 128), 2), groups)
    return GroupedInteger(codes(shape, 4), Grid.of_groups(grid.values, groups), zeros)


def exl2(shape: Shape) -> Layout:
    grid = scales(shape, (1, 64))
    grid = Grid.of_groups(grid.values, grid.columns[torch.randperm(shape[1])])
    # A quarter of the groups each at 6, 5, 3 and 2 bits.
    dropped = torch.tensor([2, 3, 5, 6], dtype=torch.int8)[grid.columns * 4 // grid.values.shape[1]]
    return GroupedInteger(codes(shape, 8) >> dropped, grid, factors=grid.with_factors(torch.tensor(0.5)))


def fp4(quantizer: BlockQuantizer, shape: Shape) -> Layout:
    return quantizer.quantize(torch.randn(shape))


# With their bits for each weight, as stored.
FORMATS: dict[str, tuple[Callable[[Shape], Layout], float]] = {
    "bf16": (lambda shape: Dense(torch.randn(shape).bfloat16()), 16),
    "fp8": (fp8, 8),
    "int8": (partial(symmetric, 8), 8.5),
    "int4": (partial(symmetric, 4), 4.5),
    "AWQ": (partial(with_zeros, False), 4.16),
    "GPTQ act-order": (partial(with_zeros, True), 4.16),
    "exl2": (exl2, 4.06),
    "MXFP4": (partial(fp4, MXFP4), 4.25),
    "NVFP4": (partial(fp4, NVFP4), 4.5),
}


def products(ops: CpuBackend, name: str) -> Iterator[Kernel]:
    make, bits = FORMATS[name]
    weight, size = make((3072, HIDDEN)), 3072 * HIDDEN
    copies = [ops.pack_matrix(weight) for _ in range(int(STREAMED_BYTES * 8 / bits / size))]
    row, rows = torch.randn(1, HIDDEN), torch.randn(PROMPT, HIDDEN)
    yield Kernel(
        f"{name}, 1 row", lambda: [ops.linear(row, copy) for copy in copies], "bytes", len(copies) * size * bits / 8
    )
    limit = "float_multiply_adds" if name == "bf16" else "int8_multiply_adds"
    yield Kernel(f"{name}, {PROMPT} rows", partial(ops.linear, rows, copies[0]), limit, PROMPT * size)


def mixture(ops: CpuBackend) -> Iterator[Kernel]:
    up, down, size = fp8((EXPERT_WIDTH, HIDDEN)), fp8((HIDDEN, EXPERT_WIDTH)), 3 * HIDDEN * EXPERT_WIDTH
    experts = ops.moe.pack_experts([Expert(*map(ops.pack_matrix, (up, up, down))) for _ in range(EXPERTS)], None)
    row, rows = torch.randn(1, HIDDEN), torch.randn(PROMPT, HIDDEN)
    turns = [TopK(ids[None], torch.ones(1, TOP_K)) for ids in torch.arange(60).view(-1, TOP_K)]
    yield Kernel(
        "fp8 experts, 1 row", lambda: [ops.moe.experts(row, experts, turn) for turn in turns], "bytes", 60 * size
    )
    choice = TopK(torch.rand(PROMPT, EXPERTS).topk(TOP_K).indices, torch.ones(PROMPT, TOP_K))
    run = partial(ops.moe.experts, rows, experts, choice)
    yield Kernel(f"fp8 experts, {PROMPT} rows", run, "int8_multiply_adds", PROMPT * TOP_K * size)


def attention(ops: CpuBackend) -> Iterator[Kernel]:
    latents = torch.randn(128, 1, 32, 576).bfloat16()
    last = ops.build_attention_metadata([Chunk(4095, 1, range(128))])
    run = partial(ops.attention, torch.randn(1, 16, 576), latents, latents[..., :512], last, 0.1)
    yield Kernel("absorbed attention, 4096 keys", run, "float_multiply_adds", 4096 * 16 * (576 + 512))
    queries, keys, values = (
        torch.randn(PROMPT, 16, 192),
        torch.randn(PROMPT, 16, 1, 192),
        torch.randn(PROMPT, 16, 1, 128),
    )
    run = partial(
        ops.attention, queries, keys, values, ops.build_attention_metadata([Chunk(0, PROMPT, range(PROMPT))]), 0.1
    )
    yield Kernel(f"expanded attention, {PROMPT} rows", run, "float_multiply_adds", PROMPT**2 / 2 * 16 * (192 + 128))
    caches = torch.randn(60, 128, 3, 32, 64).bfloat16()
    layers = [partial(ops.attention, torch.randn(1, 9, 64), k, v, last, 0.1) for k, v in caches.split(2)]
    yield Kernel("SmolLM2's attention, 4096 keys", lambda: [layer() for layer in layers], "bytes", caches.nbytes)


def rate(kernel: Kernel) -> float:
    start = time.perf_counter()
    kernel.run()
    return kernel.work / (time.perf_counter() - start)


def table_line(ops: CpuBackend, kernel: Kernel, int4: Kernel) -> str:
    peak = getattr(ops.measure_peaks(), kernel.limit)
    if kernel.limit == "bytes":
        ops.tune(kernel.run)
        pairs = [(rate(kernel), rate(int4)) for _ in range(ROUNDS)]
        median, unit = statistics.median(own for own, _ in pairs), "GB/s"
        beside = f"{statistics.median(own / other for own, other in pairs):.2f}"
    else:
        median = statistics.median(rate(kernel) for _ in range(ROUNDS))
        unit, beside = f"G {kernel.limit.partition('_')[0]} multiply-adds/s", ""
    return f"| {kernel.name} | {median / 1e9:.0f} {unit} | {median / peak:.0%} | {beside} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--instruction-set", choices=instruction_sets())
    parser.add_argument("--only", default="", help="kernels whose group has this in its name")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    ops = CpuBackend(torch.bfloat16, usable_cores(), args.instruction_set)
    groups = {name: partial(products, name=name) for name in FORMATS} | {"experts": mixture, "attention": attention}

    int4 = next(products(ops, "int4"))
    print(f"| Kernel ({ops.instruction_set}) | Rate | Share of the peak | Bytes/s ÷ int4's |\n|{' --- |' * 4}")
    for kernel in (kernel for name, group in groups.items() if args.only in name for kernel in group(ops)):
        print(table_line(ops, kernel, int4), flush=True)


if __name__ == "__main__":
    main()
