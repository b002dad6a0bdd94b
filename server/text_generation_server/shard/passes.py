"""The model's forward passes over its cache."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_kernels.backend import Backend, PackedSpans, Span
from text_generation_server.layers.step import LayerCache, Step
from text_generation_server.models.model import Model
from text_generation_server.shard.cache import BLOCK_SIZE

# Scoring a prompt needs logits for every position, so they are computed this many numbers at a time.
_MOST_LOGITS = 1 << 24
# With more tokens than this in a step, Python's share of it on a CPU is small and a recording's activations are not.
_MOST_REPLAYED = 8


class _Recorded(NamedTuple):
    step: Step
    replay: Callable[[PackedSpans], None]
    logits: Tensor


class Passes:
    def __init__(self, model: Model, backend: Backend, caches: Sequence[LayerCache]) -> None:
        self.vocab_size, self.backend = model.vocabulary.size, backend
        self._model, self._caches = model, caches
        self._device_index = backend.device.index
        # For each number of tokens.
        self._recorded: dict[int, _Recorded] = {}

    def record_decoding(self, sizes: Sequence[int] | None = None) -> None:
        """Records steps of so many lone tokens, where the back end can. It overwrites block 0."""
        # A replay may list as many blocks as the recording did.
        longest = self._model.max_positions
        span = Span(0, 1, [0] * (longest // BLOCK_SIZE + 1 if self.backend.pads_replays else 1))
        # The largest first, so that the others fit in the memory that it leaves.
        for size in sorted(range(1, _MOST_REPLAYED + 1) if sizes is None else sizes, reverse=True):
            if recorded := self._record(
                Step(self.backend, BLOCK_SIZE, [span] * size, [0] * size, range(size), longest)
            ):
                for count in range(1 if self.backend.pads_replays else size, size + 1):
                    self._recorded[count] = recorded._replace(logits=recorded.logits[:count])

    def _record(self, step: Step) -> _Recorded | None:
        outputs: list[Tensor] = []

        def run() -> None:
            step.forget_shared()
            outputs.append(self._model.vocabulary.logits(self._model.forward(step, self._caches)))

        replay = self.backend.record(run)
        return replay and _Recorded(step, replay, outputs[-1])

    def logits(self, spans: Sequence[Span], token_ids: Sequence[int], rows: Sequence[int]) -> Iterator[Tensor]:
        """Caches the spans' tokens, and yields the logits at `rows` of them, some rows at a time.

        They are good until the next pass. It does not wait for a GPU to have computed them.
        """
        if self._device_index is not None:
            # Each thread has its own current device, and steps do not run on the one that loaded the model.
            torch.accelerator.set_device_index(self._device_index)
        if len(spans) == len(token_ids) == len(rows) and (recorded := self._recorded.get(len(rows))):
            recorded.step.refill(spans, token_ids)
            recorded.replay(recorded.step.pack_spans())
            yield recorded.logits
        else:
            yield from self._run(Step(self.backend, BLOCK_SIZE, spans, token_ids, rows))

    @torch.inference_mode()
    def _run(self, step: Step) -> Iterator[Tensor]:
        states = self._model.forward(step, self._caches)
        # A multiple of 8 rows keeps each slice as aligned as the first.
        for hidden in states.split(8 * max(1, _MOST_LOGITS // self.vocab_size // 8)):
            yield self._model.vocabulary.logits(hidden)
