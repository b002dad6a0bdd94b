"""A step's spans, with their plans on the device."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from text_generation_kernels.backend import Chunk
from text_generation_kernels.gpu.attention import split_kv
from text_generation_kernels.gpu.attention.split_kv import Division, Room

_PADDING = Chunk(0, 1, ())


def pinned(values: "array[Any]", dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy that can be sent to `device` without waiting for it.

    torch keeps a pool of pinned buffers, and reuses one only once the transfers that read it have finished.
    """
    if not values:
        return torch.empty(0, dtype=dtype)
    source = torch.frombuffer(values, dtype=dtype)
    return torch.empty(len(source), dtype=dtype, pin_memory=device.type == "cuda").copy_(source)


class Spans:
    """A plan is made for the first layer that needs it, and kept for the others."""

    def __init__(self, spans: Sequence[Chunk], device: torch.device) -> None:
        self.spans, self._device = spans, device
        # Whether there are spans of one token, and whether there are longer ones.
        self.kinds = sorted({span.length == 1 for span in spans})
        self.are_ranges = all(isinstance(span.block_table, range) and span.block_table.step == 1 for span in spans)
        self._plans: dict[Division, tuple[Tensor, Room]] = {}

    def plan(self, division: Division) -> tuple[Tensor, Room]:
        if division not in self._plans:
            self._plans[division] = self._make_plan(division)
        return self._plans[division]

    def _make_plan(self, division: Division) -> tuple[Tensor, Room]:
        fields, room = split_kv.plan(self.spans, division)
        return pinned(fields, torch.int32, self._device).to(self._device, non_blocking=True), room


class RecordedSpans(Spans):
    """Its plans have a fixed size and address, so that a graph can be replayed over other spans."""

    def __init__(self, spans: Sequence[Chunk], device: torch.device) -> None:
        super().__init__(spans, device)
        self.are_ranges = False

    def refill(self, spans: Sequence[Chunk]) -> None:
        padded = [*spans, *[_PADDING] * (len(self.spans) - len(spans))]
        for division, (plan, room) in self._plans.items():
            self._fill(plan, padded, division, room)

    def _make_plan(self, division: Division) -> tuple[Tensor, Room]:
        room = Room.for_replays(self.spans, division)
        plan = torch.empty(room.first_block + room.blocks, dtype=torch.int32, device=self._device)
        self._fill(plan, self.spans, division, room)
        return plan, room

    def _fill(self, plan: Tensor, spans: Sequence[Chunk], division: Division, room: Room) -> None:
        fields, _ = split_kv.plan(spans, division, room)
        plan[: len(fields)].copy_(pinned(fields, torch.int32, self._device), non_blocking=True)
