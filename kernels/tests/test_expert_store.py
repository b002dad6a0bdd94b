"""The expert store gives the bits that resident experts give, within its budget, and reads no more than it must."""

import math
import random
import threading
import weakref
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import pytest
import torch

from op_cases import LAYOUTS, activations, int8
from text_generation_kernels.cpu.backend import CpuBackend
from text_generation_kernels.expert_store.budget import StoreBudget
from text_generation_kernels.expert_store.cache import ExpertCache
from text_generation_kernels.expert_store.prefetch import LayerPrefetcher
from text_generation_kernels.expert_store.store import DiskMoE
from text_generation_kernels.layouts import Dense
from text_generation_kernels.moe import ExpertReader, TopK
from text_generation_kernels.reference import ReferenceBackend

HIDDEN, INTERMEDIATE, NUM_EXPERTS, TOP_K = 96, 64, 12, 3
SHAPES = (INTERMEDIATE, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)


class Experts:
    """Some layers of random experts, resident in `ops` and on a made-up disk that counts its reads."""

    def __init__(self, ops, num_layers=2, layouts=(int8,)):
        torch.manual_seed(0)
        self.ops = ops
        self.reads = Counter()
        self._lock = threading.Lock()
        self.readers = [
            [self._reader(layer, index, layouts[index % len(layouts)]) for index in range(NUM_EXPERTS)]
            for layer in range(num_layers)
        ]
        self.shared = ops.load_expert(self.readers[0][0])
        self.resident = [ops.load_experts(layer, self.shared, 2.0) for layer in self.readers]
        self.expert_bytes = sum(map(ops.projection_bytes, self.shared))
        self.reads.clear()

    def _reader(self, layer, index, layout):
        def read(projection, weight):
            with self._lock:
                self.reads[layer, index, projection] += 1
            return weight, None

        return ExpertReader(*(partial(read, number, layout(*shape)) for number, shape in enumerate(SHAPES)))

    def store(self, num_cached, max_in_flight, guess=None):
        budget = StoreBudget(num_cached * self.expert_bytes, max_in_flight, 3, in_flight_bytes=10**9)
        store = DiskMoE(self.ops, budget, lambda: 0)
        return store, [store.load_experts(layer, self.shared, 2.0, guess) for layer in self.readers]


def routes(ids):
    ids = torch.as_tensor(ids, dtype=torch.int64)
    return TopK(ids, torch.rand(ids.shape))


def random_ids(num_tokens, lowest=0):
    return torch.randint(lowest, NUM_EXPERTS, (num_tokens, TOP_K))


@pytest.fixture
def cpu():
    return CpuBackend(torch.bfloat16, threads=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "make", [partial(CpuBackend, threads=2), partial(ReferenceBackend, torch.device("cpu"))], ids=["cpu", "reference"]
)
def test_any_budget_gives_the_same_bits(make, dtype):
    backend = make(dtype)
    experts = Experts(backend.moe, layouts=LAYOUTS)
    for num_cached, max_in_flight in (0, 1), (1, 2), (5, 3), (9, 8), (1000, 64):
        # The guesses are mostly wrong, and some name another rank's experts.
        store, layers = experts.store(num_cached, max_in_flight, lambda x: random_ids(len(x), lowest=-1))
        for num_tokens in 1, 1, 3, 0, 300, 1, 17:
            for on_disk, resident in zip(layers, experts.resident, strict=True):
                x, topk = activations(backend, num_tokens, HIDDEN), routes(random_ids(num_tokens, lowest=-1))
                assert torch.equal(store.experts(x, on_disk, topk), backend.moe.experts(x, resident, topk))


@pytest.mark.parametrize("max_in_flight", [1, 4, 64])
def test_a_step_reads_each_expert_once_for_all_its_tokens(cpu, max_in_flight):
    experts = Experts(cpu.moe)
    ids = random_ids(700)
    store, layers = experts.store(0, max_in_flight, guess=lambda _: ids)
    for layer in layers:
        store.experts(activations(cpu, 700, HIDDEN), layer, routes(ids))
    assert len(experts.reads) == 2 * NUM_EXPERTS * 3
    assert set(experts.reads.values()) == {1}
    assert store.stats()[:2] == (0, 2 * NUM_EXPERTS)


def test_no_more_experts_are_in_memory_than_the_budget_allows(cpu, monkeypatch):
    experts = Experts(cpu.moe)
    alive, counts = weakref.WeakSet(), []

    class Tracked:
        def __init__(self, matrix):
            self.whole = matrix.whole
            alive.add(self)
            counts.append(len(alive))

    pack = cpu.moe.pack_projection
    monkeypatch.setattr(cpu.moe, "pack_projection", lambda *arguments: Tracked(pack(*arguments)))
    store, layers = experts.store(5, 4, guess=lambda x: random_ids(len(x)))
    for num_tokens in [1, 40, 2, 1] * 10:
        for layer in layers:
            store.experts(activations(cpu, num_tokens, HIDDEN), layer, routes(random_ids(num_tokens)))
    assert 3 * 5 < max(counts) <= 3 * (5 + 4)
    assert store.stats().cached_bytes == 5 * experts.expert_bytes


def arena_growth(budget_bytes):
    """Replaces experts of mixed sizes at random for a while, and returns the memory that this took."""
    rng, ops = random.Random(0), CpuBackend(torch.float32, threads=1)

    def reader(size):
        up, down = Dense(torch.zeros(size, 256)), Dense(torch.zeros(256, size))
        return ExpertReader(lambda: (up, None), lambda: (up, None), lambda: (down, None))

    readers = [reader(size) for size in (128, 160, 192, 256)]
    store = DiskMoE(ops.moe, StoreBudget.divide(budget_bytes, 3 * 256 * 256 * 4, 0, max_threads=2), lambda: 0)
    layer = store.load_experts(rng.choices(readers, k=1000), None, math.inf)
    before = ops.moe.arena_bytes()
    for _ in range(2000):
        store.experts(torch.zeros(1, 256), layer, routes([rng.sample(range(1000), 2)]))
    return ops.moe.arena_bytes() - before


def test_the_holes_between_experts_of_mixed_sizes_stay_within_the_budget():
    # Other tests leave holes in this process's arena, which would hide the growth.
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        assert 90_000_000 < process.submit(arena_growth, 100_000_000).result() <= 100_000_000


@pytest.mark.parametrize("chunk", [8, 100, 2000])
def test_a_prompt_does_not_flush_the_experts_that_decoding_uses(cpu, chunk):
    experts = Experts(cpu.moe)
    store, layers = experts.store(2 * TOP_K, 2)

    def step(ids):
        for layer in layers:
            store.experts(activations(cpu, len(ids), HIDDEN), layer, routes(ids))

    for _ in range(10):
        step([[2, 5, 7]])
    for _ in range(8):
        step(random_ids(chunk))
    experts.reads.clear()
    step([[2, 5, 7]])
    assert not experts.reads


def test_the_ids_of_hash_routing_are_read_before_their_layer_runs(cpu):
    experts = Experts(cpu.moe)
    store, layers = experts.store(0, 16)
    ids = torch.tensor([[1, 4, 9]]), torch.tensor([[0, 4, 11]])
    for layer, layer_ids in zip(layers, ids, strict=True):
        store.expect(layer, layer_ids.clone)
    store.experts(activations(cpu, 1, HIDDEN), layers[0], routes(ids[0]))
    store._threads.shutdown()
    assert {key[:2] for key in experts.reads} == {(0, 1), (0, 4), (0, 9), (1, 0), (1, 4), (1, 11)}


def test_guesses_are_acted_on_only_while_they_are_mostly_right():
    prefetcher = LayerPrefetcher(lambda _: torch.tensor([[3, 1, 2]]))

    def steps(count, needed):
        for _ in range(count):
            chosen = prefetcher.choose(torch.empty(1), lambda index: index == 2, limit=8)
            prefetcher.record_step(needed, has_missed=True)
        return chosen

    assert steps(20, {1, 2, 3}) == [1, 3]
    assert steps(20, {1, 2, 4}) == []
    assert steps(20, {1, 2, 3}) == [1, 3]


def test_a_failed_read_fails_its_step_and_no_other(cpu):
    experts = Experts(cpu.moe, num_layers=1)
    experts.readers[0][4] = experts.readers[0][4]._replace(up=lambda: 1 / 0)
    store, (layer,) = experts.store(2, 3)
    x = activations(cpu, 1, HIDDEN)
    with pytest.raises(ZeroDivisionError):
        store.experts(x, layer, routes([[3, 4, 5]]))
    topk = routes([[3, 5, 6]])
    assert torch.equal(store.experts(x, layer, topk), cpu.moe.experts(x, experts.resident[0], topk))


def hit_rate(capacity, steps):
    """Replays steps, each a list of every layer's experts for one token, and returns the second half's hit rate."""
    cache, hits = ExpertCache(capacity), []
    for step in steps:
        for layer, ids in enumerate(step):
            cache.record_step(layer, dict.fromkeys(ids, 1), num_tokens=1)
            for key in ((layer, index) for index in ids):
                hits.append(key in cache)
                if not hits[-1]:
                    cache.offer(key, "expert", 1, in_use=())
            assert cache.num_bytes <= capacity
    return sum(hits[len(hits) // 2 :]) / math.ceil(len(hits) / 2)


def test_a_cache_smaller_than_one_token_needs_still_hits():
    # LRU would never hit here.
    assert hit_rate(10, [[[0, 1]] * 10] * 20) == 0.5


def test_skewed_routes_hit_nearly_as_often_as_with_the_best_fixed_cache():
    rng, popularity = random.Random(0), [1 / rank for rank in range(1, 65)]
    steps = [[rng.choices(range(64), popularity) for _ in range(8)] for _ in range(3000)]
    assert hit_rate(8 * 16, steps) > 0.85 * sum(popularity[:16]) / sum(popularity)


def test_the_cache_follows_a_change_of_topic():
    assert hit_rate(4, [[[0, 1, 2, 3]]] * 200 + [[[4, 5, 6, 7]]] * 400) == 1


def test_the_parts_of_a_budget_add_up_to_no_more_than_it():
    rng = random.Random(0)
    for _ in range(500):
        total, expert, thread = (int(10 ** rng.uniform(low, high)) for low, high in [(0, 12), (3, 8), (6, 8)])
        budget = StoreBudget.divide(total, expert, thread, max_threads=rng.randint(4, 32))
        used = budget.cache_bytes + budget.max_in_flight * expert + budget.num_threads * thread
        assert budget.max_in_flight >= 1
        assert used <= max(total, expert + thread)
        assert budget.cache_bytes >= 0.48 * total - expert - thread
