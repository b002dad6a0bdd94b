"""Graph capture and replay on the cpu back end."""

import pytest
import torch

from text_generation_kernels.cpu.backend import CpuBackend
from text_generation_kernels.layouts import Dense

OPS = CpuBackend(torch.float32, threads=1)


def test_a_replay_repeats_native_and_torch_ops_on_new_values():
    matrix = OPS.pack_matrix(Dense(torch.randn(6, 6)))
    x = torch.randn(3, 6)
    outputs = []

    def run():
        total = torch.zeros_like(x)
        y = OPS.linear(x.sin(), matrix)
        y[:, :2] = x[:, 4:]
        total += y
        # `reshape` copies or makes a view, depending on its input's strides.
        copied = total[:, :4].reshape(2, 6)
        viewed = total.reshape(1, 3, 6)
        outputs.append(OPS.linear(torch.cat([copied, viewed[0]]), matrix))

    replay = OPS.capture(run)
    (captured_output,) = outputs
    for _ in range(2):
        x.normal_()
        replay(OPS.build_attention_metadata([]))
        run()
        assert torch.equal(captured_output, outputs[-1])


def test_a_pass_that_branches_on_values_is_refused():
    with pytest.raises(RuntimeError, match="__bool__ cannot be captured"):
        OPS.capture(lambda: bool(torch.ones(1).sum()))
