"""Running a model on the triton back end with no GPU and no memory, to see what it would launch.

Tensors are on torch's meta device, where they have shapes but no values. So whatever reads a value on the host, or
makes a shape out of one, raises an error. Triton's own launcher specialises each kernel, for a driver that is made up.
"""

import weakref
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from random_models import random_model
from text_generation_kernels.gpu.backend import TritonBackend
from text_generation_kernels.gpu.device import Gpu
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.shard import kv_cache
from text_generation_server.shard.model_runner import ModelRunner

# An A100, an L40S, an H100, a B200 and an MI300X.
GPUS = {
    "sm_80": Gpu("cuda", 80, 108, 163 << 10, has_fp8=False),
    "sm_89": Gpu("cuda", 89, 142, 99 << 10, has_fp8=True),
    "sm_90": Gpu("cuda", 90, 132, 227 << 10, has_fp8=True),
    "sm_100": Gpu("cuda", 100, 148, 227 << 10, has_fp8=True),
    "gfx942": Gpu("hip", "gfx942", 304, 64 << 10, has_fp8=False),
}


@contextmanager
def launches(gpu):
    """Yields a list that gets each launch: its `name`, `grid` and `arguments`, and the `key` of its variant.

    Nothing is compiled until a launch's `compile` is called, which returns the kernel.
    """
    seen, keys, run = [], [], triton.JITFunction.run
    target = GPUTarget(gpu.platform, gpu.architecture, 32 if gpu.platform == "cuda" else 64)

    def driver(purpose):
        # Triton keeps its kernels by device, and does not call the hook for one that it has compiled there.
        made_up = SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: (gpu, purpose), get_current_stream=lambda _: 0
        )
        return patch.object(triton.runtime.driver, "_active", made_up)

    def build(warm_up):
        with driver("compiling"), triton.knobs.runtime.scope():
            triton.knobs.runtime.jit_cache_hook = None
            return warm_up()

    def note(function, *arguments, grid, warmup, **options):
        warm_up = partial(run, function, *arguments, grid=grid, warmup=True, **options)
        warm_up()
        name, named = function.__name__, dict(zip(function.arg_names, arguments, strict=True))
        key = name, keys.pop()
        seen.append(SimpleNamespace(name=name, grid=grid, arguments=named, key=key, compile=partial(build, warm_up)))

    with driver("noting"), patch.object(triton.JITFunction, "run", note), triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = lambda key, **_: keys.append(key) or True
        yield seen


class Memory(TorchDispatchMode):
    """Notes the `peak` of the bytes that are allocated within it and held at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._held = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result = op(*arguments, **options or {})
        if not (op.is_view or op._schema.is_mutable):
            storages = [x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x) and x.is_meta]
            self._held.update((storage, storage.nbytes()) for storage in storages)
            self.peak = max(self.peak, sum(self._held.values()))
        return result


def dry_model_runner(config, gpu, quantize=None, cache_dtype=None, shards=1, dtype=torch.bfloat16):
    """The first rank's."""
    backend = _PackingOnce(torch.device("meta"), dtype, cache_dtype, gpu)
    model = random_model(config, backend, quantize, _Unconnected(0, shards))
    return ModelRunner(model, backend, kv_cache.allocate(model, backend, blocks=1 << 16))


class _PackingOnce(TritonBackend):
    """With no values, all of a layer's experts are the same three matrices."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._packed = {}

    def pack_matrix(self, weight, bias=None):
        if id(weight) not in self._packed:
            self._packed[id(weight)] = weight, super().pack_matrix(weight, bias)
        return self._packed[id(weight)][1]


class _Unconnected(Ranks):
    def all_reduce(self, x):
        return x

    def all_gather(self, x, total):
        return x.new_empty(len(x), total)
