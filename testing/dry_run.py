"""Dry runs: running a model on the triton back end with no GPU and no memory, to see what it would launch.

Tensors are on torch's meta device, where they have shapes but no values. So whatever reads a value on the host, or
makes a shape out of one, raises an error. Triton's own launcher specialises each kernel, for a fake driver.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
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
    "sm_80": Gpu("cuda", 80, num_sms=108, shared_memory_bytes=163 << 10, has_fp8=False),
    "sm_89": Gpu("cuda", 89, num_sms=142, shared_memory_bytes=99 << 10, has_fp8=True),
    "sm_90": Gpu("cuda", 90, num_sms=132, shared_memory_bytes=227 << 10, has_fp8=True),
    "sm_100": Gpu("cuda", 100, num_sms=148, shared_memory_bytes=227 << 10, has_fp8=True),
    "gfx942": Gpu("hip", "gfx942", num_sms=304, shared_memory_bytes=64 << 10, has_fp8=False),
}


class Launch(NamedTuple):
    """A kernel launch that was intercepted."""

    name: str
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    # Launches with the same key use the same compiled variant.
    key: tuple[str, str]
    # Compiles that variant, and returns Triton's `CompiledKernel`.
    compile: Callable[[], Any]


@contextmanager
def launches(gpu: Gpu) -> Iterator[list[Launch]]:
    """Intercepts every kernel launch, and yields the list that collects them. Nothing is compiled or run."""
    collected: list[Launch] = []
    cache_keys: list[str] = []
    real_run = triton.JITFunction.run
    warp_size = 32 if gpu.platform == "cuda" else 64
    target = GPUTarget(gpu.platform, gpu.architecture, warp_size)

    def fake_driver(purpose):
        # Triton caches kernels by device, and does not call the hook for a cached one. So each purpose is a device.
        driver = SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: (gpu, purpose), get_current_stream=lambda _: 0
        )
        return patch.object(triton.runtime.driver, "_active", driver)

    def skip_compilation(key, **_):
        cache_keys.append(key)
        return True

    def compile_variant(warm_up):
        with fake_driver("compiling"), triton.knobs.runtime.scope():
            triton.knobs.runtime.jit_cache_hook = None
            return warm_up()

    def intercept(function, *arguments, grid, warmup, **options):
        # Triton's warm-up specialises a kernel for its arguments, and calls the hook in place of compiling it.
        warm_up = partial(real_run, function, *arguments, grid=grid, warmup=True, **options)
        warm_up()
        launch = Launch(
            name=function.__name__,
            grid=grid,
            arguments=dict(zip(function.arg_names, arguments, strict=True)),
            key=(function.__name__, cache_keys.pop()),
            compile=partial(compile_variant, warm_up),
        )
        collected.append(launch)

    with fake_driver("intercepting"), patch.object(triton.JITFunction, "run", intercept), triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = skip_compilation
        yield collected


class Memory(TorchDispatchMode):
    """A memory profiler for meta tensors. `peak` is the most bytes that were allocated within it and alive at once."""

    def __init__(self):
        super().__init__()
        self.peak = 0
        self._live_bytes = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result = op(*arguments, **(options or {}))
        if not (op.is_view or op._schema.is_mutable):
            storages = [x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x) and x.is_meta]
            self._live_bytes.update((storage, storage.nbytes()) for storage in storages)
            self.peak = max(self.peak, sum(self._live_bytes.values()))
        return result


def dry_model_runner(config, gpu, quantize=None, cache_dtype=None, shards=1, dtype=torch.bfloat16):
    """Returns rank 0's model runner for a random model, on the meta device."""
    backend = _PackingOnce(torch.device("meta"), dtype, cache_dtype, gpu)
    model = random_model(config, backend, quantize, _Unconnected(0, shards))
    return ModelRunner(model, backend, kv_cache.allocate(model, backend, num_blocks=1 << 16))


class _PackingOnce(TritonBackend):
    """Packs each distinct weight once, to save time. On the meta device, a layer's experts share three weights."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._packed = {}

    def pack_matrix(self, weight, bias=None):
        if id(weight) not in self._packed:
            # Keeping the weight alive keeps its id from being reused.
            self._packed[id(weight)] = weight, super().pack_matrix(weight, bias)
        _, packed = self._packed[id(weight)]
        return packed


class _Unconnected(Ranks):
    """A rank with no peers. Its collectives only return tensors of the right shapes."""

    def all_reduce(self, x):
        return x

    def all_gather(self, x, total):
        return x.new_empty(len(x), total)
