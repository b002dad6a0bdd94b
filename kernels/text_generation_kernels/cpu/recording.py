"""Recording a forward pass on the cpu back end, to replay it without the model's Python, as CUDA graphs do.

Runs of native ops are replayed natively. Torch's own ops between them are called again, but for those that only
made a view or an empty tensor: a recording keeps all its tensors, so these are still good.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from text_generation_kernels import _native

Instruction = _native.Recording | Callable[[], object]

# What Python does with their results would not be recorded.
_READS_VALUES = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}
# Their results cannot change from one replay to the next.
_ALLOCATES = {"empty", "empty_like", "new_empty", "tensor"}


def record(engine: _native.Engine, run: Callable[[], object]) -> Callable[[_native.Spans], None]:
    recorder = _Recorder(engine)
    engine.cut_recording(record=True)
    try:
        # Inference mode has no version counters, which are how writes are noticed.
        with torch.inference_mode(False), torch.no_grad(), recorder:
            run()
    finally:
        recorder.cut(record=False)

    def replay(spans: _native.Spans) -> None:
        for instruction in recorder.instructions:
            if isinstance(instruction, _native.Recording):
                engine.replay(instruction, spans)
            else:
                instruction()

    return replay


class _Recorder(TorchFunctionMode):
    def __init__(self, engine: _native.Engine) -> None:
        self._engine = engine
        self.instructions: list[Instruction] = []

    def cut(self, record: bool) -> None:
        if native := self._engine.cut_recording(record):
            self.instructions.append(native)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in _READS_VALUES:
            raise RuntimeError(f"A pass that calls Tensor.{func.__name__} cannot be recorded")
        call = partial(func, *args, **kwargs or {})
        inputs = list(_tensors([args, list(call.keywords.values())]))
        versions = [tensor._version for tensor in inputs]
        result = call()
        storages = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        computed = any(tensor.untyped_storage().data_ptr() not in storages for tensor in _tensors(result))
        if computed and func.__name__ not in _ALLOCATES:
            self.cut(record=True)
            self.instructions.append(partial(_recompute, list(_tensors(result)), call))
        elif versions != [tensor._version for tensor in inputs]:
            self.cut(record=True)
            self.instructions.append(call)
        return result


def _recompute(outputs: list[Tensor], call: Callable[[], object]) -> None:
    for output, value in zip(outputs, _tensors(call()), strict=True):
        output.copy_(value)


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)
