"""CUDA graphs for the interpreter, as strict as the real ones.

Capturing runs nothing and keeps every argument as it was. A replay repeats the launches and torch's ops on the same
memory, without the Python that led to them.
"""

from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_ALLOCATES = {aten.empty, aten.new_empty, aten.empty_like}
# A value read on the host, a shape that depends on values, or data that comes from the host.
_FORBIDDEN = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.lift_fresh}


class SimulatedGraphs:
    def capture(self, run):
        from triton.runtime.interpreter import InterpretedFunction

        recorder, launch = _Recorder(), InterpretedFunction.run

        def note(*arguments, **options):
            recorder.calls.append(partial(launch, *arguments, **options))

        refuse = AssertionError("A graph would not repeat a transfer from the host")
        with patch.object(InterpretedFunction, "run", note), patch("torch.frombuffer", side_effect=refuse), recorder:
            run()

        def replay():
            for call in recorder.calls:
                call()

        return replay


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        assert op.overloadpacket not in _FORBIDDEN, f"{op} cannot be captured"
        call = partial(op, *arguments, **options or {})
        if op._schema.is_mutable:
            self.calls.append(call)
            return arguments[0]
        result = call()
        if not op.is_view and op.overloadpacket not in _ALLOCATES:
            self.calls.append(partial(_recompute, tree_leaves(result), call))
        return result


def _recompute(outputs, call):
    for output, value in zip(outputs, tree_leaves(call()), strict=True):
        output.copy_(value)
