"""Simulated CUDA graphs for Triton's interpreter, which are as strict as real ones.

Capturing runs nothing and keeps every argument as it was. A replay repeats the launches and torch's ops on the same
memory, without the Python that led to them.
"""

from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_ALLOCATING_OPS = {aten.empty, aten.new_empty, aten.empty_like}
# These read a value on the host, make a shape from values, or bring data from the host.
_UNCAPTURABLE_OPS = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.lift_fresh}


class SimulatedGraphs:
    """A stand-in for the triton back end's `Graphs`."""

    def capture(self, run):
        from triton.runtime.interpreter import InterpretedFunction

        recorder = _OpRecorder()
        real_launch = InterpretedFunction.run

        def record_launch(*arguments, **options):
            recorder.calls.append(partial(real_launch, *arguments, **options))

        refusal = AssertionError("A graph would not repeat a transfer from the host")
        with (
            patch.object(InterpretedFunction, "run", record_launch),
            patch("torch.frombuffer", side_effect=refusal),
            recorder,
        ):
            run()

        def replay():
            for call in recorder.calls:
                call()

        return replay


class _OpRecorder(TorchDispatchMode):
    """Records torch's ops as `calls` that repeat them on the same memory. An in-place op runs only in a replay."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        assert op.overloadpacket not in _UNCAPTURABLE_OPS, f"{op} cannot be captured"
        call = partial(op, *arguments, **(options or {}))
        if op._schema.is_mutable:
            self.calls.append(call)
            return arguments[0]
        result = call()
        if not op.is_view and op.overloadpacket not in _ALLOCATING_OPS:
            self.calls.append(partial(_recompute, tree_leaves(result), call))
        return result


def _recompute(outputs, call):
    for output, value in zip(outputs, tree_leaves(call()), strict=True):
        output.copy_(value)
