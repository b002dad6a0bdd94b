"""Proves and times the triton back end on this machine's GPU. It needs only torch, triton and pytest, and no build.

    run.py [--tests-only | --timing-only]

Exits with 1 if a test fails. The timings are reported beside their aims, and fail nothing.
"""

import argparse
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parents[2] / folder) for folder in ("server", "kernels", "kernels/tests", "testing")]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--tests-only", action="store_true")
    only.add_argument("--timing-only", action="store_true")
    arguments = parser.parse_args()

    import pytest
    import torch

    from triton_backends import INTERPRETED

    if INTERPRETED or not torch.cuda.is_available():
        parser.error("this needs a GPU that torch can see, and TRITON_INTERPRET unset")
    failed = False
    if not arguments.timing_only:
        paths = HERE.parent / "test_ops.py", HERE.parent / "test_sparse_ops.py", HERE
        failed = pytest.main(["-m", "triton", *map(str, paths)]) != pytest.ExitCode.OK
    if not arguments.tests_only:
        from timing import report

        report()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
