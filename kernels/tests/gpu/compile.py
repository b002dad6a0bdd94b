"""Compiles every kernel that real models launch in bfloat16, for GPUs that need not be here.

    compile.py [--verbose] [--model NAME]... [TARGET ...]

Fails on too much shared memory, and on a matrix kernel with no tensor-core instruction. Reports register spills.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from typing import NamedTuple

import torch
import triton

from dry_run import GPUS, dry_passes, launches
from op_cases import fp4, mixed_widths
from random_models import MISTRAL_7B, V2_LITE, V3, V4_FLASH, V32, shortened
from text_generation_server.shard import rehearsal

FP8_CACHE = {"cache_dtype": torch.float8_e4m3fn}
MODELS = {
    "v2-lite": (V2_LITE, {}),
    "v2-lite-fp8": (V2_LITE, {"quantize": "fp8"} | FP8_CACHE),
    "v2-lite-int4": (V2_LITE, {"quantize": "int4"}),
    "v2-lite-mxfp4": (V2_LITE, {"quantize": "mxfp4"}),
    "v3": (V3, {"quantize": "fp8", "shards": 8}),
    "v3.2": (V32, {"quantize": "fp8", "shards": 8}),
    "v4": (V4_FLASH, {"quantize": "v4"}),
    "v4-sharded": (V4_FLASH, {"quantize": "v4", "shards": 4} | FP8_CACHE),
    "mistral": (MISTRAL_7B, {}),
}
STEP_TOKENS = 4096
MATRIX_KERNELS = ("_multiply", "_attend", "_attend_sparsely", "_score_rows")
TENSOR_CORES = r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma)\S*"
# Blackwell's tensor memory, in columns.
MOST_TENSOR_MEMORY = 512


class Binary(NamedTuple):
    description: str
    shared_bytes: int
    registers: int
    spilled_bytes: int
    faults: list[str]

    def __str__(self):
        spills = f"spills {self.spilled_bytes} B" if self.spilled_bytes else ""
        return f"{self.shared_bytes >> 10:4} KB shared {self.registers:4} registers {spills:14} {self.description}"


def compile_for(models, target):
    gpu = GPUS[target]
    with launches(gpu, build=True) as seen:
        for config, options in map(MODELS.get, models):
            passes = dry_passes(shortened(config), gpu, **options)
            rehearsal.compile_kernels(passes, STEP_TOKENS, config["max_position_embeddings"])
        # What only stored formats have: zero points, inputs out of order, mixed and odd widths, and factors.
        ops = passes.backend
        for layout, rows in product((mixed_widths, fp4), (1, STEP_TOKENS)):
            ops.linear(torch.empty(rows, 1024, dtype=ops.dtype, device=ops.device), ops.pack_matrix(layout(256, 1024)))
    return [inspect(launch, gpu) for launch in {launch.kernel.hash: launch for launch in seen}.values()]


def inspect(launch, gpu):
    kernel, tile, faults = launch.kernel, launch.arguments.get("tile"), []
    code = kernel.asm["ptx" if gpu.platform == "cuda" else "amdgcn"]
    instructions = [match[0] for match in re.finditer(TENSOR_CORES, code)]
    if kernel.metadata.shared > gpu.shared_bytes:
        faults.append(f"it needs more than the {gpu.shared_bytes >> 10} KB of shared memory")
    if (getattr(kernel.metadata, "tmem_size", 0) or 0) > MOST_TENSOR_MEMORY:
        faults.append("it needs too much tensor memory")
    if launch.name in MATRIX_KERNELS and not instructions:
        faults.append("it has no tensor-core instruction")
    if getattr(tile, "in_fp8", False) and not any(re.search("e4m3|f8f6f4", name) for name in instructions):
        faults.append("it has no FP8 tensor-core instruction")
    return Binary(describe(launch), kernel.metadata.shared, *registers_and_spills(kernel, gpu), faults)


def describe(launch):
    given = launch.arguments
    if launch.name == "_multiply":
        form, tile = given["form"], given["tile"]
        weights = "dense" if form.encoding == "dense" else f"{form.encoding}/{form.widths[0]} by {form.group}"
        kind = "experts" if given["schedule"] else "product"
        return f"{kind} {given['x'].data.dtype} × {weights}, tile {tile.rows}×{tile.outputs}×{tile.inputs}"
    if launch.name in ("_attend", "_attend_sparsely"):
        shape, tile = given["shape"], given["tile"]
        heads = f"{shape.front + shape.back}/{shape.value} {shape.encoding or 'bf16'}"
        kind = "attention" if launch.name == "_attend" else "sparse attention"
        return f"{kind} {heads}, tile {tile.tokens}×{tile.heads} heads×{tile.keys} keys, {tile.stages} stages"
    return launch.name.lstrip("_")


def registers_and_spills(kernel, gpu):
    """For each thread."""
    if gpu.platform == "hip":
        report, patterns = kernel.asm["amdgcn"], (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    return [int(re.search(pattern, report)[1]) for pattern in patterns]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"any of {', '.join(GPUS)}; all by default")
    parser.add_argument("--verbose", action="store_true", help="list every kernel")
    parser.add_argument("--model", action="append", choices=MODELS, help="only this one; may be repeated")
    arguments = parser.parse_args()
    compile_models = partial(compile_for, arguments.model or list(MODELS))
    targets, failed = arguments.targets or list(GPUS), False
    if unknown := set(targets) - set(GPUS):
        parser.error(f"unknown target {unknown.pop()}")
    if triton.knobs.runtime.interpret:
        parser.error("nothing is compiled while TRITON_INTERPRET is set")
    with ProcessPoolExecutor(min(len(targets), len(os.sched_getaffinity(0))), get_context("spawn")) as pool:
        for target, binaries in zip(targets, pool.map(compile_models, targets), strict=True):
            spilling = sum(binary.spilled_bytes > 0 for binary in binaries)
            print(f"{target}: {len(binaries)} kernels, of which {spilling} spill registers", flush=True)
            for binary in sorted(binaries):
                if arguments.verbose or binary.spilled_bytes or binary.faults:
                    print(binary, *(f"\n     FAILED: {fault}" for fault in binary.faults))
                failed |= bool(binary.faults)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
