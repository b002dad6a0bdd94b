"""The MoE ops of a model whose routed experts stay on disk."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_kernels.expert_store.budget import StoreBudget
from text_generation_kernels.expert_store.cache import ExpertCache, ExpertKey
from text_generation_kernels.expert_store.loads import ExpertLoads
from text_generation_kernels.expert_store.prefetch import LayerPrefetcher
from text_generation_kernels.layouts import Layout
from text_generation_kernels.moe import (
    Expert,
    ExpertCacheStats,
    ExpertReader,
    ExpertStore,
    IncrementalMoEOps,
    MoEOps,
    PackedProjection,
    PackedRouting,
    RouterGuess,
    Routing,
    TopK,
)

# At most this share of the experts in flight may have arrived and be waiting to run.
_MAX_IDLE_SHARE = 0.25


class DiskExperts(NamedTuple):
    """One layer's experts. Only the shared one is in memory."""

    layer: int
    routed: Sequence[ExpertReader]
    shared: Expert | None
    swiglu_limit: float
    prefetcher: LayerPrefetcher


class DiskMoE(MoEOps, ExpertStore):
    """MoE ops that read routed experts as steps need them, and leave the arithmetic to a back end's `ops`.

    A layer runs its experts in the order of their ids, as `ops` would, so the result has the same bits. Other threads
    read the missed experts a little ahead, each once for the whole batch.
    """

    def __init__(self, ops: IncrementalMoEOps, budget: StoreBudget, count_read_bytes: Callable[[], int]) -> None:
        self._ops = ops
        self._count_read_bytes = count_read_bytes
        self._budget = budget
        # The size of the arena with only the resident weights, which is known once steps begin.
        self._resident_arena_bytes: int | None = None
        # Prefetching takes at most half of the room, so that an expert which is needed now always finds some.
        self._max_prefetched = budget.max_in_flight // 2
        self._cache = ExpertCache[Expert](budget.cache_bytes)
        self._threads = ThreadPoolExecutor(budget.num_threads, "experts", ops.init_loader_thread)
        self._loads = ExpertLoads(ops, self._threads)
        self._layers: list[DiskExperts] = []
        self._to_read = deque[ExpertKey]()
        self._to_prefetch = deque[ExpertKey]()
        self._skips_routed = False
        self._hits = self._misses = 0

    def pack_projection(self, weight: Layout, bias: Tensor | None = None) -> PackedProjection:
        return self._ops.pack_projection(weight, bias)

    def pack_experts(self, routed: Sequence[Expert], shared: Expert | None, swiglu_limit: float = math.inf) -> None:
        raise TypeError("a store reads its own experts, through `load_experts`")

    def load_experts(
        self,
        routed: Sequence[ExpertReader],
        shared: Expert | None,
        swiglu_limit: float,
        guess: RouterGuess | None = None,
    ) -> DiskExperts:
        """Reads nothing yet. Layers must be loaded in the order in which they run."""
        self._layers.append(DiskExperts(len(self._layers), routed, shared, swiglu_limit, LayerPrefetcher(guess)))
        return self._layers[-1]

    def pack_routing(self, routing: Routing) -> PackedRouting:
        return self._ops.pack_routing(routing)

    def route(self, logits: Tensor, routing: PackedRouting, ids: Tensor | None = None) -> TopK:
        return self._ops.route(logits, routing, ids)

    def experts(self, x: Tensor, experts: DiskExperts, topk: TopK | None) -> Tensor:
        assert topk is not None, "a dense MLP is not in the store"
        out = torch.empty(x.shape, dtype=torch.float32, device=x.device)
        self._ops.run_uncaptured(partial(self._run_layer, x, experts, topk, out))
        return out.to(x.dtype)

    def expect(self, experts: DiskExperts, get_ids: Callable[[], Tensor]) -> None:
        self._ops.run_uncaptured(lambda: self._expect(experts, get_ids()))

    @contextmanager
    def without_routed_experts(self) -> Iterator[None]:
        self._skips_routed = True
        try:
            yield
        finally:
            self._skips_routed = False

    def read_rows(self, read: Callable[[Sequence[int]], Tensor], row_ids: Sequence[int]) -> Future[Tensor]:
        return self._threads.submit(read, row_ids)

    def stats(self) -> ExpertCacheStats:
        return ExpertCacheStats(
            self._hits, self._misses, self._count_read_bytes(), self._loads.wait_nanoseconds, self._cache.num_bytes
        )

    def _run_layer(self, x: Tensor, experts: DiskExperts, topk: TopK, out: Tensor) -> None:
        out.zero_()
        needed = {} if self._skips_routed else self._begin_layer(x, experts, topk)
        ready: dict[int, Expert] = {}

        def run_ready(shared: Expert | None) -> None:
            self._ops.add_experts(x, ready, shared, experts.swiglu_limit, topk, out)
            for index in list(ready):
                self._finish_with((experts.layer, index), ready.pop(index), needed)
            self._start_loads()

        num_loaded = 0
        for key in list(needed):
            # Loaded experts are run before the store waits, and also before they leave no room for further reads.
            must_wait = needed[key] is None and not self._loads.is_done(key)
            if ready and (must_wait or num_loaded >= self._budget.max_in_flight * _MAX_IDLE_SHARE):
                run_ready(None)
                num_loaded = 0
            _, index = key
            num_loaded += needed[key] is None
            ready[index] = needed[key] or self._loads.wait_for(key)
        run_ready(experts.shared)

    def _begin_layer(self, x: Tensor, experts: DiskExperts, topk: TopK) -> dict[ExpertKey, Expert | None]:
        """Starts the layer's reads. Returns the experts that it needs, in order, with None for those not cached."""
        layer = experts.layer
        self._allow_for_holes()
        # A negative id is that of another rank's expert.
        tokens_by_expert = Counter(index for index in topk.ids.flatten().tolist() if index >= 0)
        needed = {(layer, index): self._cache.get((layer, index)) for index in sorted(tokens_by_expert)}
        missed = [key for key, cached in needed.items() if cached is None]
        self._hits += len(needed) - len(missed)
        self._misses += len(missed)
        self._cache.record_step(layer, tokens_by_expert, max(len(x), 1))
        experts.prefetcher.record_step(tokens_by_expert, bool(missed))

        self._loads.abandon_all_but(needed)
        self._to_read = deque(key for key in missed if key not in self._loads)
        self._to_prefetch.clear()
        self._start_loads()
        if len(x) and layer + 1 < len(self._layers):
            self._prefetch(layer + 1, x)
        return needed

    def _allow_for_holes(self) -> None:
        arena_bytes = self._ops.arena_bytes()
        if self._resident_arena_bytes is None:
            self._resident_arena_bytes = arena_bytes
        self._cache.resize(self._budget.cache_capacity(arena_bytes - self._resident_arena_bytes))

    def _finish_with(self, key: ExpertKey, expert: Expert, still_needed: dict[ExpertKey, Expert | None]) -> None:
        if still_needed.pop(key) is None:
            self._loads.release(key)
            self._cache.offer(key, expert, sum(map(self._ops.projection_bytes, expert)), still_needed)

    def _expect(self, experts: DiskExperts, ids: Tensor) -> None:
        if self._skips_routed:
            return
        experts.prefetcher.expect(ids)
        # Any other layer's turn comes when the one before it runs.
        if experts.layer == 0:
            self._prefetch(0, None)

    def _prefetch(self, layer: int, x: Tensor | None) -> None:
        prefetcher = self._layers[layer].prefetcher
        ids = prefetcher.choose(x, lambda index: (layer, index) in self._cache, self._max_prefetched)
        self._to_prefetch = deque((layer, index) for index in ids if (layer, index) not in self._loads)
        self._start_loads()

    def _start_loads(self) -> None:
        for keys, limit in (self._to_read, self._budget.max_in_flight), (self._to_prefetch, self._max_prefetched):
            while keys and len(self._loads) < limit:
                layer, index = key = keys.popleft()
                self._loads.start(key, self._layers[layer].routed[index])
