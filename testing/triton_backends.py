"""The triton back end for tests: on the GPU, or on the CPU under TRITON_INTERPRET=1."""

import os
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.utils._pytree import tree_map_only

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
# The precision budget on a GPU with FP8 activations: the mean error in a log-probability.
FP8_ACTIVATIONS_BUDGET = 0.17

needs_triton = [
    pytest.mark.triton,
    pytest.mark.skipif(not (INTERPRETED or torch.cuda.is_available()), reason="needs a GPU or TRITON_INTERPRET=1"),
    # The interpreter computes with NumPy, also in the lanes that a mask leaves out.
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),
]


@cache
def _speed_up_interpreter():
    """Patches `triton.language` once. The interpreter otherwise spends most of its time doing so for each call."""
    import triton.language as tl
    from triton.runtime import interpreter

    interpreter._patch_lang(tl.sum.fn)
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
    # The interpreter computes its overflow checks even when it does not assert them.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def triton_backend(dtype, cache_dtype=None, **gpu):
    """Returns a triton back end. `gpu` overrides fields of the `Gpu` that its kernels are chosen for."""
    # These imports are late because not every platform has Triton.
    from text_generation_kernels.gpu.backend import TritonBackend
    from text_generation_kernels.gpu.device import Gpu

    if INTERPRETED:
        _speed_up_interpreter()
    return TritonBackend(DEVICE, dtype, cache_dtype, Gpu.current()._replace(**gpu))


class FromHost:
    """Wraps a back end so that its ops take and return CPU tensors. Strides, aliasing and in-place writes are kept."""

    def __init__(self, backend):
        self._backend = backend

    def __getattr__(self, name):
        op = getattr(self._backend, name)
        if name == "moe":
            return FromHost(op)
        if not callable(op) or name.startswith("pack_"):
            return op

        def call(*arguments, **keywords):
            device_copies = {}

            def to_device(x):
                if not x.is_cpu:
                    return x
                storage = x.untyped_storage()
                if storage not in device_copies:
                    device_copies[storage] = storage.to(device=DEVICE)
                return x.new_empty(0, device=DEVICE).set_(
                    device_copies[storage], x.storage_offset(), x.shape, x.stride()
                )

            arguments, keywords = tree_map_only(torch.Tensor, to_device, (arguments, keywords))
            result = op(*arguments, **keywords)
            for storage, copy in device_copies.items():
                storage.copy_(copy)
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)

        return call
