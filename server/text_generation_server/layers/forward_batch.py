"""One forward pass's inputs."""

from array import array
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import torch
from torch import Tensor

from text_generation_kernels.backend import AttentionMetadata, Backend, Chunk
from text_generation_kernels.paging import BlockTables

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Table(NamedTuple):
    """Where a step's sequences are in one kind of block, and where its own tokens go."""

    block_tables: BlockTables
    slot_mapping: Tensor


class _Integers:
    """A tensor whose start can be rewritten in place, where a recorded pass will read it."""

    def __init__(self, backend: Backend, values: "array[int]", room: int = 0) -> None:
        self._backend, self._on_host = backend, values + array("q", bytes(8 * room))
        self.tensor = backend.upload(self._on_host, torch.int64)
        self._is_on_host = self.tensor.device.type == "cpu" and self.tensor.data_ptr() == self._on_host.buffer_info()[0]

    def refill(self, values: "array[int]") -> None:
        if self._is_on_host:
            self._on_host[: len(values)] = values
        else:
            self.tensor[: len(values)].copy_(self._backend.upload(values, torch.int64))


class ForwardBatch:
    """A chunk of each of several sequences. Their tokens are the rows of every activation, end to end."""

    def __init__(
        self,
        backend: Backend,
        block_size: int,
        spans: Sequence[Chunk],
        token_ids: Sequence[int],
        output_rows: Sequence[int],
        longest: int | None = None,
    ) -> None:
        """A step that is to be refilled needs the `longest` that its sequences will ever be."""
        self.backend, self.block_size, self.spans = backend, block_size, spans
        self._tokens, self._longest = len(token_ids), longest
        # Kernels are compiled for their pointers' alignment, and an even length keeps that the same for all columns.
        self._length = self._tokens + self._tokens % 2
        self._inputs = _Integers(backend, self._gather_inputs(token_ids))
        self.token_ids, self.positions, self.slot_mapping = self._columns(self._inputs)
        # The rows whose logits are needed, in order, if that is not all of them.
        self.output_rows = self.tensor(output_rows) if len(output_rows) < len(token_ids) else None
        self._tables: dict[bool, _Integers] = {}
        self._shared: dict[Hashable, Any] = {}

    def refill(self, spans: Sequence[Chunk], token_ids: Sequence[int]) -> None:
        """Puts new tokens into the same tensors, which a recorded pass reads. Spare rows get the slot -1."""
        self.spans = spans
        self._inputs.refill(self._gather_inputs(token_ids))
        for recent, table in self._tables.items():
            table.refill(self._gather_table(recent))

    def _gather_inputs(self, token_ids: Sequence[int]) -> "array[int]":
        positions = [position for span in self.spans for position in range(span.start, span.end)]
        return self._side_by_side(token_ids, positions, self.slots_of([(span, span.start) for span in self.spans]))

    def table(self, recent: bool) -> Table:
        """Of the recent blocks or the lasting ones. It is gathered only for a model that asks."""
        return self.shared(ForwardBatch._table, recent)

    def _table(self, recent: bool) -> Table:
        if recent not in self._tables:
            room = self._tokens * -(-self._longest // self.block_size) if self._longest else 0
            self._tables[recent] = _Integers(self.backend, self._gather_table(recent), room)
        ends, firsts, slots = self._columns(self._tables[recent])
        blocks = self._tables[recent].tensor[3 * self._length :]
        longest = self._longest or max(span.end for span in self.spans)
        return Table(BlockTables(ends, firsts, blocks, self.block_size, longest), slots)

    def _gather_table(self, recent: bool) -> "array[int]":
        spans = (
            [span._replace(block_table=span.sliding_window_block_table or span.block_table) for span in self.spans]
            if recent
            else self.spans
        )
        tables = [span.block_table[: -(-span.end // self.block_size)] for span in spans]
        starts = accumulate(map(len, tables), initial=0)
        values = self._side_by_side(
            [end for span in spans for end in range(span.start + 1, span.end + 1)],
            [first for span, first in zip(spans, starts, strict=False) for _ in range(span.length)],
            self.slots_of([(span, span.start) for span in spans]),
        )
        values.extend(chain.from_iterable(tables))
        return values

    def _side_by_side(self, first: Sequence[int], second: Sequence[int], slots: Sequence[int]) -> "array[int]":
        spare = self._length - len(slots)
        return array("q", [*first, *[0] * spare, *second, *[0] * spare, *slots, *[-1] * spare])

    def _columns(self, integers: _Integers) -> Tensor:
        return integers.tensor[: 3 * self._length].view(3, -1)[:, : self._tokens]

    def tensor(self, integers: Sequence[int]) -> Tensor:
        """A replay would not repeat this, so a step of lone tokens must not need it."""
        return self.backend.upload(array("q", integers), torch.int64)

    def slots_of(self, spans: Sequence[tuple[Chunk, int]]) -> list[int]:
        """Where each span's sequence is cached, from the position paired with it to the span's end."""
        size = self.block_size
        return [
            span.block_table[at // size] * size + at % size for span, first in spans for at in range(first, span.end)
        ]

    def shared(self, compute: Callable[["ForwardBatch", *Arguments], T], *arguments: *Arguments) -> T:
        """`compute(self, *arguments)`, worked out for the first layer that asks and kept for the others."""
        key = compute, arguments
        if key not in self._shared:
            self._shared[key] = compute(self, *arguments)
        result: T = self._shared[key]
        return result

    def clear_shared(self) -> None:
        self._shared.clear()

    def build_attention_metadata(self) -> AttentionMetadata:
        return self.backend.build_attention_metadata(self.spans)
