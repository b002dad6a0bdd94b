"""Graph capture and replay for the cpu back end: as with a CUDA graph, a replay runs none of the model's Python.

Consecutive native ops are captured as one native graph. Torch's own ops between those graphs are called again, except
the ones that only made a view or an empty tensor: a capture keeps all its tensors alive, so those results stay valid.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from text_generation_kernels import _native

# A captured forward pass is a list of segments. Each is a native graph, or a call of one torch op.
Segment = _native.Graph | Callable[[], object]

# These functions hand a tensor's values to Python, and what Python then does with them cannot be captured.
_VALUE_READERS = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}
# These functions make a new tensor that no replay needs to compute again.
_ALLOCATORS = {"empty", "empty_like", "new_empty", "tensor"}


def capture(engine: _native.Engine, run: Callable[[], object]) -> Callable[[_native.AttentionMetadata], None]:
    """Calls `run` once, and returns a function that replays its ops on the same tensors."""
    mode = _CaptureMode(engine)
    engine.begin_capture()
    try:
        # In-place writes are detected by tensors' version counters, which inference mode turns off.
        with torch.inference_mode(False), torch.no_grad(), mode:
            run()
    finally:
        mode.end_native_graph()

    def replay(metadata: _native.AttentionMetadata) -> None:
        for segment in mode.segments:
            if isinstance(segment, _native.Graph):
                engine.replay(segment, metadata)
            else:
                segment()

    return replay


def run_uncaptured(op: Callable[[], None]) -> None:
    """Calls `op`. A capture does not look inside it, but calls it again in each replay."""
    # With an argument that is not a tensor, this tells only whether a torch function mode is on.
    if has_torch_function((op,)):
        handle_torch_function(run_uncaptured, (), op)
    else:
        op()


class _CaptureMode(TorchFunctionMode):
    """A torch function mode that captures torch's ops, in order with the native graphs between them."""

    def __init__(self, engine: _native.Engine) -> None:
        self._engine = engine
        self.segments: list[Segment] = []

    def end_native_graph(self) -> None:
        graph = self._engine.end_capture()
        if graph is not None:
            self.segments.append(graph)

    def _add_torch_op(self, call: Callable[[], object]) -> None:
        self.end_native_graph()
        self.segments.append(call)
        self._engine.begin_capture()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is run_uncaptured:
            self.end_native_graph()
            self.segments.append(partial(func, *args))
            func(*args)
            return self._engine.begin_capture()
        if func.__name__ in _VALUE_READERS:
            raise RuntimeError(f"A forward pass that calls Tensor.{func.__name__} cannot be captured")
        kwargs = kwargs or {}
        call = partial(func, *args, **kwargs)
        inputs = list(_find_tensors([args, list(kwargs.values())]))
        versions_before = [tensor._version for tensor in inputs]
        result = call()

        outputs = list(_find_tensors(result))
        input_storages = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        has_new_storage = any(tensor.untyped_storage().data_ptr() not in input_storages for tensor in outputs)
        if has_new_storage and func.__name__ not in _ALLOCATORS:
            self._add_torch_op(partial(_recompute_into, outputs, call))
        elif versions_before != [tensor._version for tensor in inputs]:
            self._add_torch_op(call)
        return result


def _recompute_into(outputs: list[Tensor], call: Callable[[], object]) -> None:
    """Calls a torch op again, and copies its results into the captured `outputs`, which later segments read."""
    for output, value in zip(outputs, _find_tensors(call()), strict=True):
        output.copy_(value)


def _find_tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _find_tensors(item)
