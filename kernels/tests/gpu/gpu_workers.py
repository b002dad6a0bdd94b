"""A pytest plugin for xdist workers that share a GPU. It frees idle memory, and ends a worker after a CUDA error."""

import gc
import os

import pytest
import torch

_MAX_IDLE_BYTES = 256 << 20


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown() -> None:
    if not torch.cuda.is_initialized():
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        # After an illegal access, every later test in this process would fail. xdist replaces a worker that exits.
        os._exit(1)
    if torch.cuda.memory_reserved() > _MAX_IDLE_BYTES:
        gc.collect()
        torch.cuda.empty_cache()
