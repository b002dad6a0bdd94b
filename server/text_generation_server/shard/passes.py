"""The model's forward passes over its cache."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from text_generation_kernels.backend import Backend, PackedSpans, Span
from text_generation_server.layers.step import LayerCache, Step
from text_generation_server.models.decoder import Decoder
from text_generation_server.shard.cache import BLOCK_SIZE

Floats = NDArray[np.float32]

# Scoring a prompt needs logits for every position, so they are computed this many numbers at a time.
_MOST_LOGITS = 1 << 24
# With more tokens than this in a step, Python's share of it is small and a recording's activations are not.
_MOST_REPLAYED = 8


class _Recorded(NamedTuple):
    step: Step
    replay: Callable[[PackedSpans], None]
    logits: Tensor


class Passes:
    def __init__(self, model: Decoder, backend: Backend, caches: Sequence[LayerCache]) -> None:
        self.vocab_size = model.vocabulary.size
        self._model, self._backend, self._caches = model, backend, caches
        self._recorded: dict[int, _Recorded] = {}

    def record_decoding(self) -> None:
        """Records small steps of lone tokens, where the back end can. It overwrites block 0, and takes one rank."""
        for count in range(1, _MOST_REPLAYED + 1):
            step = Step(self._backend, BLOCK_SIZE, [Span(0, 1, [0])] * count, [0] * count, range(count))
            if recorded := self._record(step):
                self._recorded[count] = recorded

    def _record(self, step: Step) -> _Recorded | None:
        outputs: list[Tensor] = []
        model = self._model
        replay = self._backend.record(
            lambda: outputs.append(model.vocabulary.logits(model.forward(step, self._caches)))
        )
        return replay and _Recorded(step, replay, outputs[0])

    def logits(self, spans: Sequence[Span], token_ids: Sequence[int], rows: Sequence[int]) -> Iterator[Floats]:
        """Caches the spans' tokens, and yields the logits at `rows` of them. Each is good until the next pass."""
        if len(spans) == len(token_ids) == len(rows) and (recorded := self._recorded.get(len(rows))):
            recorded.step.refill(spans, token_ids)
            recorded.replay(recorded.step.pack_spans())
            yield from _on_host(recorded.logits)
        else:
            yield from self._run(Step(self._backend, BLOCK_SIZE, spans, token_ids, rows))

    @torch.inference_mode()
    def _run(self, step: Step) -> Iterator[Floats]:
        for hidden in self._model.forward(step, self._caches).split(max(1, _MOST_LOGITS // self.vocab_size)):
            yield from _on_host(self._model.vocabulary.logits(hidden))


def _on_host(logits: Tensor) -> Floats:
    return (logits if logits.dtype == torch.float32 else logits.float()).numpy(force=True)
