"""Compiles the kernels that real models launch, for GPUs that need not be here.

    compile.py [--verbose] [--floor] [--all | --case NAME...] [TARGET ...]

It fails on a compiler error, on too much shared memory, and on a 16-bit matrix kernel with no tensor-core instruction.
It also reports register spills.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import NamedTuple

import torch
import triton
from compile_cases import CASES, MAIN_MODELS

from dry_run import GPUS, launches
from text_generation_server.shard.startup.triton_check import OLDEST_TRITON
from text_generation_server.system.resources import usable_cores

GEMM_KERNEL = "_gemm_kernel"
ATTENTION_KERNELS = {"_paged_attention_kernel": "attention", "_sparse_attention_kernel": "sparse attention"}
MATRIX_KERNELS = (GEMM_KERNEL, *ATTENTION_KERNELS, "_indexer_scores_kernel")
TENSOR_CORE_INSTRUCTION = r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma)\S*"
# The size of Blackwell's tensor memory.
MAX_TENSOR_MEMORY_COLUMNS = 512


class Binary(NamedTuple):
    """What one compiled variant of a kernel uses, and what is wrong with it."""

    description: str
    shared_bytes: int
    registers: int
    spilled_bytes: int
    faults: list[str]

    def __str__(self):
        spills = f"spills {self.spilled_bytes} B" if self.spilled_bytes else ""
        return f"{self.shared_bytes >> 10:4} KB shared {self.registers:4} registers {spills:14} {self.description}"


def compile_case(target, owners, case):
    """Compiles a case's kernel variants. Cases share most of them, so a case first claims each in `owners`."""
    gpu = GPUS[target]
    with launches(gpu) as seen:
        CASES[case](gpu)
    variants = {launch.key: launch for launch in seen}
    binaries = []
    for key, launch in variants.items():
        if owners.setdefault(key, case) == case:
            binaries.append(compile_and_check(launch, gpu, case))
    return binaries


def compile_and_check(launch, gpu, case):
    description = f"{describe(launch)} ({case})"
    try:
        kernel = launch.compile()
    except Exception as error:
        # The first error has the line that Triton refused. The others only have the calls that led to it.
        while isinstance(error.__cause__, triton.CompilationError):
            error = error.__cause__
        return Binary(description, 0, 0, 0, [f"it does not compile: {error}"])
    code = kernel.asm["ptx" if gpu.platform == "cuda" else "amdgcn"]
    instructions = [match[0] for match in re.finditer(TENSOR_CORE_INSTRUCTION, code)]
    faults = []
    if kernel.metadata.shared > gpu.shared_memory_bytes:
        faults.append(f"it needs more than the {gpu.shared_memory_bytes >> 10} KB of shared memory")
    if (getattr(kernel.metadata, "tmem_size", 0) or 0) > MAX_TENSOR_MEMORY_COLUMNS:
        faults.append("it needs too much tensor memory")
    if launch.name in MATRIX_KERNELS and not instructions and not is_ieee_float32(launch):
        faults.append("it has no tensor-core instruction")
    uses_fp8_mma = launch.name == GEMM_KERNEL and launch.arguments["tile"].use_fp8_mma
    if uses_fp8_mma and not any(re.search("e4m3|f8f6f4", name) for name in instructions):
        faults.append("it has no FP8 tensor-core instruction")
    return Binary(description, kernel.metadata.shared, *registers_and_spills(kernel, gpu), faults)


def is_ieee_float32(launch):
    """Returns True if a matrix kernel multiplies in full float32 precision, which tensor cores cannot do."""
    arguments = launch.arguments
    if launch.name == GEMM_KERNEL:
        return arguments["x"].data.dtype == torch.float32 and arguments["tile"].precision == "ieee"
    return arguments["queries"].data.dtype == torch.float32


def describe(launch):
    if launch.name == GEMM_KERNEL:
        return describe_gemm(launch.arguments)
    if launch.name in ATTENTION_KERNELS:
        return f"{ATTENTION_KERNELS[launch.name]} {describe_attention(launch.arguments)}"
    return launch.name.removeprefix("_").removesuffix("_kernel")


def describe_gemm(arguments):
    weight_format = arguments["weight_format"]
    tile = arguments["tile"]
    weights = weight_format.encoding
    if weights != "dense":
        weights += f"/{weight_format.bit_widths[0]} by {weight_format.group_size}"
    kind = "grouped GEMM" if arguments["schedule"] else "GEMM"
    return f"{kind} {arguments['x'].data.dtype} × {weights}, tile {tile.BLOCK_M}×{tile.BLOCK_N}×{tile.BLOCK_K}"


def describe_attention(arguments):
    shape = arguments["shape"]
    tile = arguments["tile"]
    head_dims = f"{shape.main_dim + shape.tail_dim}/{shape.v_head_dim}"
    dtype = shape.encoding or arguments["queries"].data.dtype
    return (
        f"{head_dims} {dtype}, tile {tile.BLOCK_Q}×{tile.BLOCK_H} heads×{tile.BLOCK_N} keys, {tile.num_stages} stages"
    )


def registers_and_spills(kernel, gpu):
    """Returns the registers and the spilled bytes of each thread."""
    if gpu.platform == "hip":
        report = kernel.asm["amdgcn"]
        patterns = r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)"
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    return [int(re.search(pattern, report)[1]) for pattern in patterns]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"any of {', '.join(GPUS)}; all by default")
    parser.add_argument("--verbose", action="store_true", help="list every kernel")
    parser.add_argument("--floor", action="store_true", help=f"refuse any Triton but {OLDEST_TRITON}")
    cases = parser.add_mutually_exclusive_group()
    cases.add_argument("--all", action="store_true", help="every model, dtype and stored format")
    cases.add_argument("--case", action="append", choices=CASES, help="only this one; may be repeated")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(GPUS):
        parser.error(f"unknown target {unknown.pop()}")
    if triton.knobs.runtime.interpret:
        parser.error("nothing is compiled while TRITON_INTERPRET is set")
    if arguments.floor and triton.__version__ != OLDEST_TRITON:
        parser.error(f"--floor needs Triton {OLDEST_TRITON}, but {triton.__file__} is {triton.__version__}")
    return arguments


def main():
    arguments = parse_arguments()
    context = get_context("spawn")
    failed = False
    cases = list(dict.fromkeys(arguments.case or (CASES if arguments.all else MAIN_MODELS)))
    # The workers already take a core each.
    os.environ["OMP_NUM_THREADS"] = "1"
    with context.Manager() as manager, ProcessPoolExecutor(usable_cores(), context) as pool:
        targets = arguments.targets or GPUS
        results = {target: pool.map(partial(compile_case, target, manager.dict()), cases) for target in targets}
        for target, by_case in results.items():
            binaries = sorted(binary for case_binaries in by_case for binary in case_binaries)
            for binary in binaries:
                if arguments.verbose or binary.spilled_bytes or binary.faults:
                    print(binary, *(f"\n     FAILED: {fault}" for fault in binary.faults))
            faulty = sum(1 for binary in binaries if binary.faults)
            spilling = sum(1 for binary in binaries if binary.spilled_bytes)
            counts = f"{len(binaries)} kernels, of which {faulty} fail and {spilling} spill registers"
            print(f"{target}, Triton {triton.__version__}: {counts}", flush=True)
            failed |= faulty > 0
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
