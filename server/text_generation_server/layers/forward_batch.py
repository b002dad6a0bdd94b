"""The inputs of one forward pass: token ids, positions, slot mappings and block tables."""

import math
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, TypeVarTuple

import torch
from torch import Tensor

from text_generation_kernels.backend import AttentionMetadata, Backend, Chunk
from text_generation_kernels.paging import BlockTables

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_BlockKind = Literal["full", "sliding_window"]

# Three per-token vectors are uploaded together, in one buffer.
_VECTORS_PER_BUFFER = 3
# The ops write nothing to the KV cache for a token with this slot.
_PADDING_SLOT = -1


class BlockMapping(NamedTuple):
    """A batch's block tables and slot mapping, for either the full-attention or the sliding-window blocks."""

    block_tables: BlockTables
    slot_mapping: Tensor


class _InputBuffer:
    """An int64 tensor that is refilled in place, so that a captured graph reads the new values."""

    def __init__(self, backend: Backend, values: "array[int]", spare_capacity: int = 0) -> None:
        self._backend = backend
        self._host_values = values + array("q", [0]) * spare_capacity
        self.tensor = backend.upload(self._host_values, torch.int64)
        host_address, _ = self._host_values.buffer_info()
        self._shares_host_memory = self.tensor.device.type == "cpu" and self.tensor.data_ptr() == host_address

    def refill(self, values: "array[int]") -> None:
        """Overwrites the start of the tensor."""
        if self._shares_host_memory:
            self._host_values[: len(values)] = values
        else:
            self.tensor[: len(values)].copy_(self._backend.upload(values, torch.int64))


class ForwardBatch:
    """The batch of a forward pass: one chunk from each of several sequences.

    Every activation has a row for each token, with the chunks end to end.
    """

    def __init__(
        self,
        backend: Backend,
        block_size: int,
        chunks: Sequence[Chunk],
        token_ids: Sequence[int],
        output_rows: Sequence[int],
        max_seq_len: int | None = None,
    ) -> None:
        """`output_rows` are the rows whose hidden states the model must return, in order.

        A batch that will be captured and refilled needs `max_seq_len`, to size its block tables for any sequence.
        """
        self.backend = backend
        self.block_size = block_size
        self.chunks = chunks
        self._num_tokens = len(token_ids)
        self._max_seq_len = max_seq_len
        # Kernels are compiled for their pointers' alignment. An even stride gives all of a buffer's vectors the same.
        self._vector_stride = self._num_tokens + self._num_tokens % 2

        self._inputs = _InputBuffer(backend, self._input_values(token_ids))
        self.token_ids, self.positions, self.slot_mapping = self._vectors(self._inputs)
        # None means that every row is an output.
        self.output_rows = self.upload(output_rows) if len(output_rows) < len(token_ids) else None

        self._block_buffers: dict[_BlockKind, _InputBuffer] = {}
        self._shared: dict[Hashable, Any] = {}

    def refill(self, chunks: Sequence[Chunk], token_ids: Sequence[int]) -> None:
        """Writes a new step into the tensors that a captured graph reads. A smaller step is padded."""
        self.chunks = chunks
        self._inputs.refill(self._input_values(token_ids))
        for kind, buffer in self._block_buffers.items():
            buffer.refill(self._block_values(kind))

    def shared(self, compute: Callable[["ForwardBatch", *Arguments], T], *arguments: *Arguments) -> T:
        """Returns `compute(self, *arguments)`, which runs for the first layer that asks and is kept for the others."""
        key = compute, arguments
        if key not in self._shared:
            self._shared[key] = compute(self, *arguments)
        result: T = self._shared[key]
        return result

    def clear_shared(self) -> None:
        """Forgets the results of `shared`, so that the next forward pass, or its capture, computes them again."""
        self._shared.clear()

    def build_attention_metadata(self) -> AttentionMetadata:
        return self.backend.build_attention_metadata(self.chunks)

    def full_blocks(self) -> BlockMapping:
        """Returns the mapping to full-attention blocks. It is built only if a layer asks for it."""
        return self.shared(ForwardBatch._block_mapping, "full")

    def sliding_window_blocks(self) -> BlockMapping:
        """Returns the mapping to sliding-window blocks. It is built only if a layer asks for it."""
        return self.shared(ForwardBatch._block_mapping, "sliding_window")

    def upload(self, integers: Sequence[int]) -> Tensor:
        """Copies integers to the device. A replay would not repeat the copy, so a decode batch must not need one."""
        return self.backend.upload(array("q", integers), torch.int64)

    def context_slots(self, chunks: Sequence[Chunk]) -> Tensor:
        """Returns the slots of each chunk's whole sequence so far, end to end. It calls `upload`."""
        return self.upload(self._slots([chunk._replace(start=0, length=chunk.end) for chunk in chunks]))

    def _block_mapping(self, kind: _BlockKind) -> BlockMapping:
        if kind not in self._block_buffers:
            # After a refill, each token may belong to a different sequence of the greatest length.
            spare_capacity = self._num_tokens * self._num_blocks(self._max_seq_len) if self._max_seq_len else 0
            self._block_buffers[kind] = _InputBuffer(self.backend, self._block_values(kind), spare_capacity)
        buffer = self._block_buffers[kind]
        seq_lens, table_starts, slot_mapping = self._vectors(buffer)
        block_ids = buffer.tensor[_VECTORS_PER_BUFFER * self._vector_stride :]
        max_seq_len = self._max_seq_len or max(chunk.end for chunk in self.chunks)
        return BlockMapping(BlockTables(seq_lens, table_starts, block_ids, self.block_size, max_seq_len), slot_mapping)

    def _input_values(self, token_ids: Sequence[int]) -> "array[int]":
        """Lays out the token ids, the positions and the slot mapping."""
        positions = [position for chunk in self.chunks for position in range(chunk.start, chunk.end)]
        return self._lay_out(token_ids, positions, self._slots(self.chunks))

    def _block_values(self, kind: _BlockKind) -> "array[int]":
        """Lays out `seq_lens`, `table_starts` and the slot mapping, followed by the chunks' block tables."""
        chunks = self.chunks
        if kind == "sliding_window":
            # A chunk with no sliding-window table uses the same block ids for both kinds.
            chunks = [
                chunk._replace(block_table=chunk.sliding_window_block_table or chunk.block_table) for chunk in chunks
            ]
        seq_lens: list[int] = []
        table_starts: list[int] = []
        block_ids: list[int] = []
        for chunk in chunks:
            seq_lens += range(chunk.start + 1, chunk.end + 1)
            table_starts += [len(block_ids)] * chunk.length
            block_ids += chunk.block_table[: self._num_blocks(chunk.end)]
        values = self._lay_out(seq_lens, table_starts, self._slots(chunks))
        values.fromlist(block_ids)
        return values

    def _slots(self, chunks: Sequence[Chunk]) -> list[int]:
        block_size = self.block_size
        return [
            chunk.block_table[position // block_size] * block_size + position % block_size
            for chunk in chunks
            for position in range(chunk.start, chunk.end)
        ]

    def _num_blocks(self, num_tokens: int) -> int:
        return math.ceil(num_tokens / self.block_size)

    def _lay_out(self, first: Sequence[int], second: Sequence[int], slots: Sequence[int]) -> "array[int]":
        """Pads three per-token vectors to the stride, and joins them. `_vectors` takes them apart."""
        num_padding = self._vector_stride - len(slots)
        zeros = [0] * num_padding
        padding_slots = [_PADDING_SLOT] * num_padding
        return array("q", [*first, *zeros, *second, *zeros, *slots, *padding_slots])

    def _vectors(self, buffer: _InputBuffer) -> Tensor:
        """Returns a [3, tokens] view of a buffer's per-token vectors."""
        padded = buffer.tensor[: _VECTORS_PER_BUFFER * self._vector_stride].view(_VECTORS_PER_BUFFER, -1)
        return padded[:, : self._num_tokens]
