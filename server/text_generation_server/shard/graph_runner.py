"""Capturing decode steps as graphs, and replaying them without the model's Python.

On a GPU these are CUDA graphs. The cpu back end captures its native calls in the same way.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from text_generation_kernels.backend import AttentionMetadata, Backend, Chunk
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.shard.kv_cache import BLOCK_SIZE
from text_generation_server.shard.logits import Logits

# Takes a batch and any further per-token inputs, and returns the hidden states and the logits of every token.
Forward = Callable[[ForwardBatch, Sequence[Tensor]], tuple[Tensor, Tensor]]


class Graph(NamedTuple):
    """A captured forward pass, with the static tensors that every replay reads and writes."""

    replay: Callable[[AttentionMetadata], None]
    batch: ForwardBatch
    extra_inputs: Sequence[Tensor]
    hidden_states: Tensor
    logits: Logits


class GraphRunner:
    """One model's captured graphs, by batch size. A graph serves only batches in which every chunk is one token."""

    def __init__(self, backend: Backend, max_positions: int) -> None:
        self._backend = backend
        self._max_positions = max_positions
        self._graphs: dict[int, Graph] = {}

    def capture(self, forward: Forward, batch_size: int, extra_inputs: Sequence[Tensor]) -> None:
        """Captures `forward` if the back end can, which overwrites block 0 of the KV cache.

        Sizes must be captured from the largest down, so that a batch is padded as little as possible.
        """
        batch = self._dummy_batch(batch_size)
        outputs: list[Tensor] = []

        def run() -> None:
            batch.clear_shared()
            outputs[:] = forward(batch, extra_inputs)

        replay = self._backend.capture(run)
        if replay is None:
            return
        hidden_states, logits = outputs
        smallest = 1 if self._backend.pads_graphs else batch_size
        for size in range(smallest, batch_size + 1):
            inputs = [tensor[:size] for tensor in extra_inputs]
            static_logits = Logits(logits[:size], is_static=True)
            self._graphs[size] = Graph(replay, batch, inputs, hidden_states[:size], static_logits)

    def replay(self, chunks: Sequence[Chunk], token_ids: Sequence[int], extra_inputs: Sequence[Tensor]) -> Graph | None:
        """Replays the graph that fits the batch, and returns it for its outputs. Returns None if no graph fits."""
        is_decode = len(chunks) == len(token_ids)
        graph = self._graphs.get(len(token_ids)) if is_decode else None
        if graph is None:
            return None
        graph.batch.refill(chunks, token_ids)
        for static_input, given in zip(graph.extra_inputs, extra_inputs, strict=True):
            static_input.copy_(given)
        graph.replay(graph.batch.build_attention_metadata())
        return graph

    def _dummy_batch(self, size: int) -> ForwardBatch:
        # A GPU's graph has room for only as long a block table as it was captured with.
        num_blocks = self._max_positions // BLOCK_SIZE + 1 if self._backend.pads_graphs else 1
        chunk = Chunk(start=0, length=1, block_table=[0] * num_blocks)
        return ForwardBatch(self._backend, BLOCK_SIZE, [chunk] * size, [0] * size, range(size), self._max_positions)
