"""The model's forward passes over its cache."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from text_generation_kernels.backend import AttentionMetadata, Backend, Chunk
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.layers.kv_cache_spec import LayerKVCache
from text_generation_server.models.model import Model
from text_generation_server.shard.kv_cache import BLOCK_SIZE

if TYPE_CHECKING:
    # The GPU's tests run where there is only torch and Triton.
    from text_generation_server.shard.sampling.host import Floats

# Scoring a prompt needs logits for every position, so they are computed this many numbers at a time.
_MOST_LOGITS = 1 << 24
# With more tokens than this in a step, Python's share of it on a CPU is small and a recording's activations are not.
_MOST_REPLAYED = 8


class Pass(NamedTuple):
    """Its tensors are good until the next pass. A GPU may not have computed them yet."""

    # The last hidden states of the rows that were asked for, or of all rows if a predictor is to follow.
    states: Tensor
    # Of the rows that were asked for, some rows at a time.
    logits: Iterable[Tensor]
    # numpy's view of those rows, if it was made ahead. From cold caches that takes 2% of a small model's step.
    viewed: Sequence["Floats"] = ()

    def rows_on_host(self) -> Iterable["Floats"]:
        return self.viewed or (row for logits in self.logits for row in logits.float().numpy(force=True))


class _Recorded(NamedTuple):
    step: ForwardBatch
    replay: Callable[[AttentionMetadata], None]
    # Where a predictor reads the states that it is given.
    earlier: Tensor | None
    states: Tensor
    logits: Tensor
    viewed: Sequence["Floats"] = ()

    def first(self, count: int) -> "_Recorded":
        earlier = None if self.earlier is None else self.earlier[:count]
        logits = self.logits[:count]
        viewed = list(logits.numpy()) if logits.is_cpu and logits.dtype == torch.float32 else ()
        return self._replace(earlier=earlier, states=self.states[:count], logits=logits, viewed=viewed)


class ModelRunner:
    def __init__(self, model: Model, backend: Backend, caches: Sequence[LayerKVCache]) -> None:
        self.vocab_size, self.backend, self.has_predictor = model.vocabulary.size, backend, bool(model.draft_model)
        own = len(model.kv_cache_specs)
        self._model, self._caches, self._predictor_caches = model, caches[:own], caches[own:]
        self._device_index = backend.device.index
        # For each number of tokens, the model's pass (False) and the predictor's (True).
        self._recorded: dict[tuple[int, bool], _Recorded] = {}

    def capture_graphs(self, sizes: Sequence[int] | None = None) -> None:
        """Records steps of so many lone tokens, where the back end can. It overwrites block 0."""
        backend, longest = self.backend, self._model.max_positions
        # A replay may list as many blocks as the recording did.
        span = Chunk(0, 1, [0] * (longest // BLOCK_SIZE + 1 if backend.pads_graphs else 1))
        # The largest first, so that the others fit in the memory that it leaves.
        for size in sorted(range(1, _MOST_REPLAYED + 1) if sizes is None else sizes, reverse=True):
            for predicts in (False, True) if self.has_predictor else (False,):
                step = ForwardBatch(backend, BLOCK_SIZE, [span] * size, [0] * size, range(size), longest)
                if recorded := self._record(step, self._no_states(size) if predicts else None):
                    for count in range(1 if backend.pads_graphs else size, size + 1):
                        self._recorded[count, predicts] = recorded.first(count)

    def _no_states(self, count: int) -> Tensor:
        return torch.zeros(
            count, self._model.hidden_size, dtype=self.backend.activation_dtype, device=self.backend.device
        )

    def _record(self, step: ForwardBatch, earlier: Tensor | None) -> _Recorded | None:
        outputs: list[Tensor] = []

        def run() -> None:
            step.clear_shared()
            states = self._forward(step, earlier)
            outputs[:] = states, self._model.vocabulary.logits(states)

        replay = self.backend.capture(run)
        return replay and _Recorded(step, replay, earlier, outputs[0], outputs[1])

    def logits(self, spans: Sequence[Chunk], token_ids: Sequence[int], rows: Sequence[int]) -> Iterator[Tensor]:
        yield from self.run(spans, token_ids, rows).logits

    def run(
        self, spans: Sequence[Chunk], token_ids: Sequence[int], rows: Sequence[int], earlier: Tensor | None = None
    ) -> Pass:
        """Caches the spans' tokens, for the logits at `rows` of them. Given `earlier` states, it runs the predictor."""
        if self._device_index is not None:
            # Each thread has its own current device, and steps do not run on the one that loaded the model.
            torch.accelerator.set_device_index(self._device_index)
        count, keeps_all = len(token_ids), self.has_predictor and earlier is None
        if len(spans) == count and (recorded := self._recorded.get((count, earlier is not None))):
            recorded.step.refill(spans, token_ids)
            if recorded.earlier is not None and earlier is not None:
                recorded.earlier.copy_(earlier)
            recorded.replay(recorded.step.build_attention_metadata())
            if len(rows) == count:
                return Pass(recorded.states, [recorded.logits], recorded.viewed)
            states = recorded.states if keeps_all else self.select(recorded.states, rows)
            return Pass(states, [self.select(recorded.logits, rows)])
        states = self._run(
            ForwardBatch(self.backend, BLOCK_SIZE, spans, token_ids, range(count) if keeps_all else rows), earlier
        )
        return Pass(states, self._logits(self.select(states, rows) if keeps_all else states))

    def select(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        """`rows` are in order. Indexing with a list would make the host wait for a GPU."""
        return x if len(rows) == len(x) else x[self.backend.upload(array("q", rows), torch.int64)]

    @torch.inference_mode()
    def _run(self, step: ForwardBatch, earlier: Tensor | None) -> Tensor:
        return self._forward(step, earlier)

    def _forward(self, step: ForwardBatch, earlier: Tensor | None) -> Tensor:
        if earlier is None:
            return self._model.forward(step, self._caches)
        assert self._model.draft_model
        return self._model.draft_model.forward(step, self._predictor_caches, earlier)

    @torch.inference_mode()
    def _logits(self, states: Tensor) -> Iterator[Tensor]:
        # A multiple of 8 rows keeps each slice as aligned as the first.
        for hidden in states.split(8 * max(1, _MOST_LOGITS // self.vocab_size // 8)):
            yield self._model.vocabulary.logits(hidden)
