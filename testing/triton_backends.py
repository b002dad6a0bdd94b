"""The triton back end for tests: on the GPU, or on the CPU under TRITON_INTERPRET=1."""

import os
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.utils._pytree import tree_map_only

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")

needs_triton = [
    pytest.mark.triton,
    pytest.mark.skipif(not (INTERPRETED or torch.cuda.is_available()), reason="needs a GPU or TRITON_INTERPRET=1"),
    # The interpreter computes with NumPy, also in the lanes that a mask leaves out.
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),
]


@cache
def _quicken_interpreter():
    """It patches all of Triton's language anew for each call within a kernel, which takes most of its time."""
    import triton.language as tl
    from triton.runtime import interpreter

    interpreter._patch_lang(tl.sum.fn)
    interpreter.InterpretedFunction.__call__ = lambda self, *given, **named: self.rewrite()(*given, **named)
    # These checks are worked out even when they are not asserted.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def triton_backend(dtype, cache_dtype=None, **gpu):
    """`gpu` overrides fields of the `Gpu` that kernels are chosen for."""
    # Not every platform has Triton.
    from text_generation_kernels.gpu.backend import TritonBackend
    from text_generation_kernels.gpu.device import Gpu

    if INTERPRETED:
        _quicken_interpreter()
    return TritonBackend(DEVICE, dtype, cache_dtype, Gpu.current()._replace(**gpu))


class FromHost:
    """A back end whose ops take and give tensors on the CPU. Strides, aliasing and writes in place are all kept."""

    def __init__(self, backend):
        self._backend = backend

    def __getattr__(self, name):
        op = getattr(self._backend, name)
        if name == "moe":
            return FromHost(op)
        if not callable(op) or name.startswith("pack_"):
            return op

        def call(*arguments, **keywords):
            copies = {}

            def send(x):
                if not x.is_cpu:
                    return x
                storage = x.untyped_storage()
                if storage not in copies:
                    copies[storage] = storage.to(device=DEVICE)
                return x.new_empty(0, device=DEVICE).set_(copies[storage], x.storage_offset(), x.shape, x.stride())

            arguments, keywords = tree_map_only(torch.Tensor, send, (arguments, keywords))
            result = op(*arguments, **keywords)
            for storage, copy in copies.items():
                storage.copy_(copy)
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)

        return call
