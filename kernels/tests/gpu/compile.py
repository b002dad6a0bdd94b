"""Compiles the kernels that real models launch, for GPUs that need not be here.

    compile.py [--verbose] [--floor] [--all | --case NAME...] [TARGET ...]

Fails on a compiler's error, on too much shared memory, and on a 16-bit matrix kernel with no tensor-core instruction.
Reports register spills.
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


def compile_case(target, owners, case):
    """Cases share most of their variants. Each is compiled by the first case that enters it in `owners`."""
    gpu = GPUS[target]
    with launches(gpu) as seen:
        CASES[case](gpu)
    variants = {launch.key: launch for launch in seen}
    return [inspect(launch, gpu, case) for key, launch in variants.items() if owners.setdefault(key, case) == case]


def inspect(launch, gpu, case):
    description, tile, faults = f"{describe(launch)} ({case})", launch.arguments.get("tile"), []
    try:
        kernel = launch.compile()
    except Exception as error:
        # The first error has the line that Triton refused. The others only have the calls that led to it.
        while isinstance(error.__cause__, triton.CompilationError):
            error = error.__cause__
        return Binary(description, 0, 0, 0, [f"it does not compile: {error}"])
    code = kernel.asm["ptx" if gpu.platform == "cuda" else "amdgcn"]
    instructions = [match[0] for match in re.finditer(TENSOR_CORES, code)]
    if kernel.metadata.shared > gpu.shared_bytes:
        faults.append(f"it needs more than the {gpu.shared_bytes >> 10} KB of shared memory")
    if (getattr(kernel.metadata, "tmem_size", 0) or 0) > MOST_TENSOR_MEMORY:
        faults.append("it needs too much tensor memory")
    if launch.name in MATRIX_KERNELS and not instructions and not is_exact(launch):
        faults.append("it has no tensor-core instruction")
    if getattr(tile, "in_fp8", False) and not any(re.search("e4m3|f8f6f4", name) for name in instructions):
        faults.append("it has no FP8 tensor-core instruction")
    return Binary(description, kernel.metadata.shared, *registers_and_spills(kernel, gpu), faults)


def is_exact(launch):
    """Whether a matrix kernel multiplies whole float32 numbers, which tensor cores cannot."""
    given = launch.arguments
    if launch.name == "_multiply":
        return given["x"].data.dtype == torch.float32 and given["tile"].precision == "ieee"
    return given["queries"].data.dtype == torch.float32


def describe(launch):
    given = launch.arguments
    if launch.name == "_multiply":
        form, tile = given["form"], given["tile"]
        weights = "dense" if form.encoding == "dense" else f"{form.encoding}/{form.widths[0]} by {form.group}"
        kind = "experts" if given["schedule"] else "product"
        return f"{kind} {given['x'].data.dtype} × {weights}, tile {tile.rows}×{tile.outputs}×{tile.inputs}"
    if launch.name in ("_attend", "_attend_sparsely"):
        shape, tile = given["shape"], given["tile"]
        heads = f"{shape.front + shape.back}/{shape.value_width} {shape.encoding or given['queries'].data.dtype}"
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
    arguments, context, failed = parse_arguments(), get_context("spawn"), False
    cases = list(dict.fromkeys(arguments.case or (CASES if arguments.all else MAIN_MODELS)))
    # The workers already take a core each.
    os.environ["OMP_NUM_THREADS"] = "1"
    with context.Manager() as manager, ProcessPoolExecutor(usable_cores(), context) as pool:
        targets = arguments.targets or GPUS
        results = {target: pool.map(partial(compile_case, target, manager.dict()), cases) for target in targets}
        for target, by_case in results.items():
            binaries = sorted(binary for own in by_case for binary in own)
            for binary in binaries:
                if arguments.verbose or binary.spilled_bytes or binary.faults:
                    print(binary, *(f"\n     FAILED: {fault}" for fault in binary.faults))
            faulty, spilling = sum(bool(b.faults) for b in binaries), sum(b.spilled_bytes > 0 for b in binaries)
            counts = f"{len(binaries)} kernels, of which {faulty} fail and {spilling} spill registers"
            print(f"{target}, Triton {triton.__version__}: {counts}", flush=True)
            failed |= faulty > 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
