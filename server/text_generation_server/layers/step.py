"""One forward pass's inputs."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from text_generation_kernels.backend import Backend, PackedSpans, Span

T = TypeVar("T")


class CacheShape(NamedTuple):
    """What a layer caches for each token in one paged tensor, which is [blocks, heads, block size, width]."""

    heads: int
    width: int


LayerCache = Sequence[Tensor]


class Step:
    """A chunk of each of several sequences. Their tokens are the rows of every activation, end to end."""

    def __init__(
        self,
        backend: Backend,
        block_size: int,
        spans: Sequence[Span],
        token_ids: Sequence[int],
        output_rows: Sequence[int],
    ) -> None:
        self.backend, self.block_size, self.spans = backend, block_size, spans
        # Kernels are compiled for their pointers' alignment, and an even length keeps that the same for all three.
        self._length = len(token_ids) + len(token_ids) % 2
        self._on_host = self._gather_inputs(token_ids)
        self._inputs = backend.upload(self._on_host, torch.int64)
        self._is_on_host = self._inputs.data_ptr() == self._on_host.buffer_info()[0]
        self.token_ids, self.positions, self.slots = self._inputs.view(3, -1)[:, : len(token_ids)]
        # The rows whose logits are needed, in order, if that is not all of them.
        self.output_rows = self.tensor(output_rows) if len(output_rows) < len(token_ids) else None
        self._shared: dict[object, Any] = {}

    def refill(self, spans: Sequence[Span], token_ids: Sequence[int]) -> None:
        """Puts new tokens into the same tensors, which a recorded pass reads. Spare rows get the slot -1."""
        self.spans = spans
        self._on_host[:] = self._gather_inputs(token_ids)
        if not self._is_on_host:
            self._inputs.copy_(self.backend.upload(self._on_host, torch.int64))

    def _gather_inputs(self, token_ids: Sequence[int]) -> "array[int]":
        positions = [position for span in self.spans for position in range(span.start, span.end)]
        slots, spare = self.slots_of([(span, span.start) for span in self.spans]), self._length - len(token_ids)
        return array("q", [*token_ids, *[0] * spare, *positions, *[0] * spare, *slots, *[-1] * spare])

    def tensor(self, integers: Sequence[int]) -> Tensor:
        """A replay would not repeat this, so a step of lone tokens must not need it."""
        return self.backend.upload(array("q", integers), torch.int64)

    def slots_of(self, spans: Sequence[tuple[Span, int]]) -> list[int]:
        """Where each span's sequence is cached, from the position paired with it to the span's end."""
        size = self.block_size
        return [span.blocks[at // size] * size + at % size for span, first in spans for at in range(first, span.end)]

    def shared(self, compute: Callable[["Step"], T]) -> T:
        """`compute(self)`, worked out for the first layer that asks and kept for the others."""
        if compute not in self._shared:
            self._shared[compute] = compute(self)
        result: T = self._shared[compute]
        return result

    def forget_shared(self) -> None:
        self._shared.clear()

    def pack_spans(self) -> PackedSpans:
        return self.backend.pack_spans(self.spans)
