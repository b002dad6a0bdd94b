"""The model runner, which runs forward passes over the KV cache."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_kernels.backend import Backend, Chunk
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.models.model import Model
from text_generation_server.shard.graph_runner import GraphRunner
from text_generation_server.shard.kv_cache import BLOCK_SIZE, KVCache
from text_generation_server.shard.logits import Logits

# Scoring a prompt needs logits at every position, so they are computed in slices of about this many numbers.
_MAX_LOGITS = 1 << 24
# A slice has a multiple of this many rows, which keeps every slice as aligned in memory as the first.
_SLICE_ALIGNMENT = 8


class ModelOutput(NamedTuple):
    """The results of a forward pass. They are valid until the next one, and a GPU may still be computing them."""

    hidden_states: Tensor
    # The logits of the output rows, in slices that are computed as they are read.
    logits: Iterable[Logits]


class ModelRunner:
    """Runs the model on a batch of chunks, by replaying a captured graph if one fits, and otherwise eagerly."""

    def __init__(self, model: Model, backend: Backend, kv_cache: KVCache) -> None:
        self.model = model
        self.backend = backend
        self.kv_cache = kv_cache
        self.vocab_size = model.vocabulary.size
        self._device_index = backend.device.index
        self._graphs = GraphRunner(backend, model.max_positions)

    def capture_graphs(self, batch_sizes: Iterable[int]) -> None:
        """Captures decode steps of these sizes, if the back end can. This overwrites block 0 of the KV cache."""
        # The largest goes first, so that the others fit in the memory that it has used.
        for size in sorted(batch_sizes, reverse=True):
            self._graphs.capture(self._forward_with_logits, size, self._dummy_extra_inputs(size))

    def execute(
        self,
        chunks: Sequence[Chunk],
        token_ids: Sequence[int],
        output_rows: Sequence[int],
        extra_inputs: Sequence[Tensor] = (),
        all_hidden_states: bool = False,
    ) -> ModelOutput:
        """Runs a forward pass, which also writes the chunks' tokens to the KV cache.

        `token_ids` has the chunks' tokens end to end, and `output_rows` says which of them need logits. The hidden
        states are those of the output rows too, unless `all_hidden_states` is set.
        """
        if self._device_index is not None:
            # Each thread has its own current device, and steps do not run on the thread that loaded the model.
            torch.accelerator.set_device_index(self._device_index)

        if graph := self._graphs.replay(chunks, token_ids, extra_inputs):
            if len(output_rows) == len(token_ids):
                return ModelOutput(graph.hidden_states, [graph.logits])
            logits = Logits(self.gather_rows(graph.logits.tensor, output_rows))
            if all_hidden_states:
                return ModelOutput(graph.hidden_states, [logits])
            return ModelOutput(self.gather_rows(graph.hidden_states, output_rows), [logits])

        computed_rows = range(len(token_ids)) if all_hidden_states else output_rows
        batch = ForwardBatch(self.backend, BLOCK_SIZE, chunks, token_ids, computed_rows)
        with torch.inference_mode():
            hidden_states = self._forward(batch, extra_inputs)
        output_states = self.gather_rows(hidden_states, output_rows) if all_hidden_states else hidden_states
        return ModelOutput(hidden_states, self._sliced_logits(output_states))

    def gather_rows(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        """Returns `x[rows]` for ascending `rows`. Indexing with a list would make the host wait for the GPU."""
        if len(rows) == len(x):
            return x
        return x[self.backend.upload(array("q", rows), torch.int64)]

    def _forward(self, batch: ForwardBatch, extra_inputs: Sequence[Tensor]) -> Tensor:
        return self.model.forward(batch, self.kv_cache.layers)

    def _dummy_extra_inputs(self, num_tokens: int) -> Sequence[Tensor]:
        """Returns placeholders for the per-token tensors that a subclass's model takes beside the token ids."""
        return ()

    def _forward_with_logits(self, batch: ForwardBatch, extra_inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        hidden_states = self._forward(batch, extra_inputs)
        return hidden_states, self.model.vocabulary.logits(hidden_states)

    @torch.inference_mode()
    def _sliced_logits(self, hidden_states: Tensor) -> Iterator[Logits]:
        max_rows = _MAX_LOGITS // self.vocab_size
        rows_per_slice = max(_SLICE_ALIGNMENT, max_rows - max_rows % _SLICE_ALIGNMENT)
        for part in hidden_states.split(rows_per_slice):
            yield Logits(self.model.vocabulary.logits(part))
