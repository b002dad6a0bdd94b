#!/usr/bin/env python3
"""Time each CPU kernel at DeepSeek-V2-Lite's shapes, as a share of what this machine can do.

    roofline.py [--instruction-set avx2]

A kernel on one row is compared with the peak memory bandwidth, and a kernel on many rows with the peak rate of
multiply-adds. The peaks are measured again before each kernel, since on a shared machine they drift. Each one-row
kernel is also timed in alternation with the int4 GEMV.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch

from text_generation_kernels.backend import Chunk
from text_generation_kernels.cpu.backend import CpuBackend, instruction_sets
from text_generation_kernels.layouts import Dense, Grid, GroupedInteger, Layout, ScaledFloat, Shape
from text_generation_kernels.moe import Expert, TopK
from text_generation_server.system.resources import usable_cores
from text_generation_server.weights.quantize.blocks import MXFP4, NVFP4, BlockQuantizer

HIDDEN_SIZE = 2048
Q_PROJ_OUTPUTS = 3072
MOE_INTERMEDIATE_SIZE = 1408
NUM_EXPERTS = 64
TOP_K = 6
NUM_HEADS = 16
KV_LORA_RANK = 512
QK_ROPE_HEAD_DIM = 64
QK_HEAD_DIM = 192
V_HEAD_DIM = 128

PREFILL_TOKENS = 1024
CONTEXT_TOKENS = 4096
BLOCK_SIZE = 32
SOFTMAX_SCALE = 0.1
# A GEMV reads this many bytes of weights in turn, so that none of them is still in the CPU's cache.
GEMV_BYTES = 600e6
NUM_ROUNDS = 21

# The fields of `Peaks`.
Bound = Literal["bytes", "float_multiply_adds", "int8_multiply_adds"]


@dataclass(frozen=True)
class Kernel:
    """One benchmark case. A call of `run` does `work` units of the resource that it is bound by."""

    name: str
    run: Callable[[], object]
    bound: Bound
    work: float


class WeightFormat(NamedTuple):
    """A weight format: how to make a random weight in it, and the bits that it stores for each weight."""

    make: Callable[[Shape], Layout]
    bits_per_weight: float


def random_codes(shape: Shape, bits: int) -> torch.Tensor:
    limit = 2 ** (bits - 1)
    return torch.randint(-limit, limit, shape, dtype=torch.int8)


def random_scales(shape: Shape, block: Shape, dtype: torch.dtype = torch.bfloat16) -> Grid:
    values = torch.rand(shape[0] // block[0], shape[1] // block[1]).to(dtype) / 999
    return Grid.of_blocks(values, shape, block)


def bf16_weight(shape: Shape) -> Layout:
    return Dense(torch.randn(shape).bfloat16())


def fp8_weight(shape: Shape) -> Layout:
    values = (torch.randn(shape) * 64).to(torch.float8_e4m3fn)
    return ScaledFloat(values.view(torch.uint8), random_scales(shape, (128, 128), torch.float32))


def symmetric_weight(shape: Shape, bits: int) -> Layout:
    return GroupedInteger(random_codes(shape, bits), random_scales(shape, (1, 32)))


def asymmetric_int4_weight(shape: Shape, act_order: bool) -> Layout:
    num_outputs, num_inputs = shape
    scales = random_scales(shape, (1, 128), torch.float16)
    groups = scales.columns[torch.randperm(num_inputs)] if act_order else scales.columns
    zeros = Grid.of_groups(random_codes((num_outputs, num_inputs // 128), 2), groups)
    return GroupedInteger(random_codes(shape, 4), Grid.of_groups(scales.values, groups), zeros)


def exl2_weight(shape: Shape) -> Layout:
    """Returns a weight with permuted inputs, and a quarter of its groups each at 6, 5, 3 and 2 bits."""
    scales = random_scales(shape, (1, 64))
    scales = Grid.of_groups(scales.values, scales.columns[torch.randperm(shape[1])])
    quarter_of_input = scales.columns * 4 // scales.values.shape[1]
    bits_of_input = torch.tensor([6, 5, 3, 2], dtype=torch.int8)[quarter_of_input]
    codes = random_codes(shape, 8) >> (8 - bits_of_input)
    return GroupedInteger(codes, scales, factors=scales.with_factors(torch.tensor(0.5)))


def fp4_weight(shape: Shape, quantizer: BlockQuantizer) -> Layout:
    return quantizer.quantize(torch.randn(shape))


FORMATS = {
    "bf16": WeightFormat(bf16_weight, 16),
    "fp8": WeightFormat(fp8_weight, 8),
    "int8": WeightFormat(partial(symmetric_weight, bits=8), 8.5),
    "int4": WeightFormat(partial(symmetric_weight, bits=4), 4.5),
    "AWQ": WeightFormat(partial(asymmetric_int4_weight, act_order=False), 4.16),
    "GPTQ act-order": WeightFormat(partial(asymmetric_int4_weight, act_order=True), 4.16),
    "exl2": WeightFormat(exl2_weight, 4.06),
    "MXFP4": WeightFormat(partial(fp4_weight, quantizer=MXFP4), 4.25),
    "NVFP4": WeightFormat(partial(fp4_weight, quantizer=NVFP4), 4.5),
}


def gemm_kernels(ops: CpuBackend, name: str) -> Iterator[Kernel]:
    """Yields the GEMV and then the GEMM of one weight format."""
    weight_format = FORMATS[name]
    weight = weight_format.make((Q_PROJ_OUTPUTS, HIDDEN_SIZE))
    num_weights = Q_PROJ_OUTPUTS * HIDDEN_SIZE
    matrix_bytes = num_weights * weight_format.bits_per_weight / 8
    copies = [ops.pack_matrix(weight) for _ in range(int(GEMV_BYTES / matrix_bytes))]

    row = torch.randn(1, HIDDEN_SIZE)
    yield Kernel(
        f"{name}, 1 row", lambda: [ops.linear(row, copy) for copy in copies], "bytes", len(copies) * matrix_bytes
    )

    run = partial(ops.linear, torch.randn(PREFILL_TOKENS, HIDDEN_SIZE), copies[0])
    bound: Bound = "float_multiply_adds" if name == "bf16" else "int8_multiply_adds"
    yield Kernel(f"{name}, {PREFILL_TOKENS} rows", run, bound, PREFILL_TOKENS * num_weights)


def moe_kernels(ops: CpuBackend) -> Iterator[Kernel]:
    """Yields the fused MoE with FP8 experts, for decoding and then for prefill."""
    up = fp8_weight((MOE_INTERMEDIATE_SIZE, HIDDEN_SIZE))
    down = fp8_weight((HIDDEN_SIZE, MOE_INTERMEDIATE_SIZE))
    pack = ops.moe.pack_projection
    routed = [Expert(gate=pack(up), up=pack(up), down=pack(down)) for _ in range(NUM_EXPERTS)]
    experts = ops.moe.pack_experts(routed, None)
    weights_per_expert = 3 * HIDDEN_SIZE * MOE_INTERMEDIATE_SIZE

    # Each decoding step has experts of its own, so that none is still in the CPU's cache.
    num_used = NUM_EXPERTS // TOP_K * TOP_K
    steps = [TopK(ids[None], torch.ones(1, TOP_K)) for ids in torch.arange(num_used).view(-1, TOP_K)]
    row = torch.randn(1, HIDDEN_SIZE)
    num_bytes = num_used * weights_per_expert
    yield Kernel(
        "fp8 experts, 1 row", lambda: [ops.moe.experts(row, experts, topk) for topk in steps], "bytes", num_bytes
    )

    topk = TopK(torch.rand(PREFILL_TOKENS, NUM_EXPERTS).topk(TOP_K).indices, torch.ones(PREFILL_TOKENS, TOP_K))
    run = partial(ops.moe.experts, torch.randn(PREFILL_TOKENS, HIDDEN_SIZE), experts, topk)
    multiply_adds = PREFILL_TOKENS * TOP_K * weights_per_expert
    yield Kernel(f"fp8 experts, {PREFILL_TOKENS} rows", run, "int8_multiply_adds", multiply_adds)


def attention_kernels(ops: CpuBackend) -> Iterator[Kernel]:
    """Yields absorbed MLA for decoding, expanded MLA for prefill, and GQA for decoding."""
    num_blocks = CONTEXT_TOKENS // BLOCK_SIZE
    decode = ops.build_attention_metadata([Chunk(CONTEXT_TOKENS - 1, 1, range(num_blocks))])

    latent_dim = KV_LORA_RANK + QK_ROPE_HEAD_DIM
    queries = torch.randn(1, NUM_HEADS, latent_dim)
    latents = torch.randn(num_blocks, 1, BLOCK_SIZE, latent_dim).bfloat16()
    run = partial(ops.attention, queries, latents, latents[..., :KV_LORA_RANK], decode, SOFTMAX_SCALE)
    multiply_adds = CONTEXT_TOKENS * NUM_HEADS * (latent_dim + KV_LORA_RANK)
    yield Kernel(f"absorbed attention, {CONTEXT_TOKENS} keys", run, "float_multiply_adds", multiply_adds)

    # The expanded keys and values are a cache with one token in each block.
    prefill = ops.build_attention_metadata([Chunk(0, PREFILL_TOKENS, range(PREFILL_TOKENS))])
    queries = torch.randn(PREFILL_TOKENS, NUM_HEADS, QK_HEAD_DIM)
    keys = torch.randn(PREFILL_TOKENS, NUM_HEADS, 1, QK_HEAD_DIM)
    values = torch.randn(PREFILL_TOKENS, NUM_HEADS, 1, V_HEAD_DIM)
    run = partial(ops.attention, queries, keys, values, prefill, SOFTMAX_SCALE)
    multiply_adds = PREFILL_TOKENS**2 // 2 * NUM_HEADS * (QK_HEAD_DIM + V_HEAD_DIM)
    yield Kernel(f"expanded attention, {PREFILL_TOKENS} rows", run, "float_multiply_adds", multiply_adds)

    # SmolLM2-135M has 30 layers, each with 9 query heads and 3 KV heads of size 64.
    caches = torch.randn(30, 2, num_blocks, 3, BLOCK_SIZE, 64).bfloat16()
    layers = [partial(ops.attention, torch.randn(1, 9, 64), k, v, decode, SOFTMAX_SCALE) for k, v in caches]
    yield Kernel(
        f"SmolLM2's attention, {CONTEXT_TOKENS} keys", lambda: [layer() for layer in layers], "bytes", caches.nbytes
    )


def measure_rate(kernel: Kernel) -> float:
    start = time.perf_counter()
    kernel.run()
    return kernel.work / (time.perf_counter() - start)


def table_row(ops: CpuBackend, kernel: Kernel, int4_gemv: Kernel) -> str:
    peak = getattr(ops.measure_peaks(), kernel.bound)
    if kernel.bound == "bytes":
        ops.tune(kernel.run)
        pairs = [(measure_rate(kernel), measure_rate(int4_gemv)) for _ in range(NUM_ROUNDS)]
        median_rate = statistics.median(rate for rate, _ in pairs)
        unit = "GB/s"
        ratio_to_int4 = f"{statistics.median(rate / int4_rate for rate, int4_rate in pairs):.2f}"
    else:
        median_rate = statistics.median(measure_rate(kernel) for _ in range(NUM_ROUNDS))
        unit = f"G {kernel.bound.removesuffix('_multiply_adds')} multiply-adds/s"
        ratio_to_int4 = ""
    return f"| {kernel.name} | {median_rate / 1e9:.0f} {unit} | {median_rate / peak:.0%} | {ratio_to_int4} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--instruction-set", choices=instruction_sets())
    parser.add_argument("--only", default="", help="kernels whose group has this in its name")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    ops = CpuBackend(torch.bfloat16, usable_cores(), args.instruction_set)
    # The generators are lazy, so a group makes its weights only when its turn comes.
    groups = {name: gemm_kernels(ops, name) for name in FORMATS}
    groups["experts"] = moe_kernels(ops)
    groups["attention"] = attention_kernels(ops)

    int4_gemv = next(gemm_kernels(ops, "int4"))
    print(f"| Kernel ({ops.instruction_set}) | Rate | Share of the peak | Bytes/s ÷ int4's |")
    print("| --- | --- | --- | --- |")
    for name, kernels in groups.items():
        if args.only in name:
            for kernel in kernels:
                print(table_row(ops, kernel, int4_gemv), flush=True)


if __name__ == "__main__":
    main()
