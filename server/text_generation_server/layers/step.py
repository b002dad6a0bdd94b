"""One forward pass's inputs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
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
        self._on_host = np.array(self._gather_inputs(token_ids), np.int64)
        self._inputs = torch.from_numpy(self._on_host).to(backend.device)
        self.token_ids, self.positions, self.slots = self._inputs
        # The rows whose logits are needed, in order, if that is not all of them.
        self.output_rows = self.tensor(output_rows) if len(output_rows) < len(token_ids) else None
        self._shared: dict[object, Any] = {}

    def refill(self, spans: Sequence[Span], token_ids: Sequence[int]) -> None:
        """Puts as many new tokens into the same tensors, which a recorded pass reads."""
        self.spans = spans
        self._on_host[:] = self._gather_inputs(token_ids)
        if not self._inputs.is_cpu:
            self._inputs.copy_(torch.from_numpy(self._on_host))

    def _gather_inputs(self, token_ids: Sequence[int]) -> list[Sequence[int]]:
        positions = [position for span in self.spans for position in range(span.start, span.end)]
        return [token_ids, positions, self.slots_of([(span, span.start) for span in self.spans])]

    def tensor(self, integers: Sequence[int]) -> Tensor:
        return torch.tensor(integers, dtype=torch.int64, device=self.backend.device)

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

    def pack_spans(self) -> PackedSpans:
        return self.backend.pack_spans(self.spans)
