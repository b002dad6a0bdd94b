"""What the triton back end would launch for real models, found without a GPU. `dry_run` says how."""

import gc
import random
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch

from random_models import MISTRAL_7B, V2_LITE, V3, V4_FLASH, V32, shortened
from text_generation_kernels.backend import Chunk
from text_generation_kernels.gpu.graphs import Graphs
from text_generation_kernels.sampling import SampleRequest
from text_generation_server.shard import kv_cache
from text_generation_server.shard.settings import ShardConfig
from text_generation_server.shard.startup import initialize, warmup
from text_generation_server.system.errors import StartupError
from triton_backends import INTERPRETED

pytest.importorskip("triton")
from dry_run import GPUS, Memory, dry_model_runner, launches

pytestmark = [pytest.mark.triton, pytest.mark.skipif(INTERPRETED, reason="needs Triton's own launcher")]

H100 = GPUS["sm_90"]
MODELS = {
    "v2-lite": (V2_LITE, {"quantize": "fp8"}),
    "v3": (V3, {"shards": 8, "cache_dtype": torch.float8_e4m3fn}),
    "v3.2": (V32, {"quantize": "fp8", "shards": 8, "cache_dtype": torch.float8_e4m3fn}),
    "v3.2 with MTP": (V32 | {"num_nextn_predict_layers": 1}, {"quantize": "fp8", "shards": 16}),
    "v4": (V4_FLASH, {"quantize": "v4", "shards": 2}),
    "mistral": (MISTRAL_7B, {"quantize": "int4"}),
}


@pytest.fixture(scope="module", params=MODELS)
def passes(request):
    config, options = MODELS[request.param]
    return dry_model_runner(shortened(config), H100, **options)


def span(start, length):
    return Chunk(start, length, list(range(-(-(start + length) // kv_cache.BLOCK_SIZE))))


def step(passes, spans, rows):
    """The model's logits, and then its predictor's."""
    token_ids = [0] * sum(span.length for span in spans)
    states, logits, _ = passes.run(spans, token_ids, rows)
    yield from logits
    if passes.has_predictor:
        yield from passes.run(spans, token_ids, rows, states).logits


def test_no_step_compiles_after_the_rehearsal(passes):
    with launches(H100) as rehearsed:
        warmup.compile_kernels(passes, most_tokens=1500, longest=30_000)
    chance = random.Random(0)
    with launches(H100) as served:
        for _ in range(40):
            lengths = [1] * chance.choice([0, 1, 2, 16, 17, 100, 300])
            lengths += chance.choices([2, 3, 16, 33, 200, 600], k=chance.randint(not lengths, 2))
            spans = [span(chance.choice([0, 0, 1, 31, 500, 9000, 29_000]), length) for length in lengths]
            rows = sorted(chance.sample(range(sum(lengths)), chance.choice([1, len(spans), sum(lengths)])))
            for logits in step(passes, spans, rows):
                passes.backend.sample(
                    logits, [SampleRequest(0, return_logprobs=True, num_top_logprobs=chance.randrange(9))]
                )
    assert {launch.key for launch in served} - {launch.key for launch in rehearsed} == set()


def peak_bytes(run, *arguments):
    # A note of a launch would keep its tensors alive.
    with patch("triton.JITFunction.run", lambda *_, **__: None), Memory() as memory:
        run(*arguments)
    return memory.peak


def step_bytes(passes, spans):
    tokens = sum(span.length for span in spans)
    return peak_bytes(next, passes.logits(spans, [0] * tokens, range(tokens)))


@pytest.mark.parametrize("longest", [4096, 32_768])
def test_the_rehearsal_meets_the_most_memory_that_a_step_takes(passes, longest):
    rehearsed = peak_bytes(warmup.reach_peak_memory, passes, 4096, longest, 32)
    for length, end in (4096, 4096), (4096, longest), (2048, 2048), (180, 2048), (180, longest), (1, 40):
        spans = [span(end - length, length)] * (4096 // length) + [span(longest - 1, 1)]
        # The rest of the spare memory is for fragments.
        assert step_bytes(passes, spans) < rehearsed + initialize._SPARE_BYTES / 2, (length, end)


def test_the_longest_context_takes_a_step_little_more_memory_than_the_shortest(passes):
    """All of an indexer's scores would take 2.7 GB in V3.2, and 4.3 GB in V4."""
    first, last = (step_bytes(passes, [span(start, 4096)]) for start in (0, passes._model.max_positions - 4096))
    assert last < first + (512 << 20)


class Captures:
    """Stands in for CUDA graphs. It notes which of the launches in `seen` each capture made, and replays nothing."""

    def __init__(self, seen):
        self._seen, self.parts = seen, []

    def capture(self, run):
        first = len(self._seen)
        run()
        self.parts.append(slice(first, len(self._seen)))
        return lambda: None


def test_a_decoding_step_never_waits_and_has_one_shape_at_any_context(passes, monkeypatch):
    """On the meta device, reading a value or making a shape out of one is an error."""
    monkeypatch.setattr(passes, "_recorded", {})
    with launches(H100) as seen:
        monkeypatch.setattr(passes.backend, "graphs", Captures(seen))
        passes.capture_graphs([4])
        captures, rehearsed_from = passes.backend.graphs.parts, 0
        assert len(captures) == 1 + passes.has_predictor
        for captured in captures:
            # Nothing is left to compile in a capture.
            rehearsed, rehearsed_from = seen[rehearsed_from : captured.start], captured.stop
            assert {launch.key for launch in seen[captured]} == {launch.key for launch in rehearsed}
        seen.clear()
        # A plan that outgrew its place would not fit the copy.
        for starts in [0], [32_000, 0, 5], [passes._model.max_positions - 1] * 4, [300, 9000, 17, 4096]:
            logits = step(passes, [span(start, 1) for start in starts], range(len(starts)))
            assert [part.shape for part in logits] == [(len(starts), passes.vocab_size)] * len(captures)
        assert not seen


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    """It may hold another graph, which CUDA does not let a capturing thread destroy."""
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Mock)
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: nullcontext())
    collecting = []
    Graphs().capture(lambda: collecting.append(gc.isenabled()))
    assert collecting == [False]
    assert gc.isenabled()


def test_a_layer_of_experts_takes_five_launches_with_its_shared_one():
    passes = dry_model_runner(V2_LITE | {"num_hidden_layers": 1, "first_k_dense_replace": 0}, H100, "fp8")
    with launches(H100) as seen:
        next(passes.logits([span(9, 1)], [0], [0]))
    names = [launch.name for launch in seen]
    assert names[names.index("_route") + 1 :][:6] == [
        "_sort",
        "_multiply",
        "_prepare",
        "_multiply",
        "_sum",
        "_norm",
    ]


class TestSizingTheCache:
    """The GPU has 80 GB, of which 30 are free once the steps have run."""

    SETTINGS = ShardConfig(
        backend="triton", max_batch_prefill_tokens=4, max_concurrent_requests=10**6, max_total_tokens=64
    )

    @pytest.fixture
    def start(self, monkeypatch):
        trial = dry_model_runner(V2_LITE | {"num_hidden_layers": 1}, H100)
        model, backend = trial._model, trial.backend
        monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda _: (30 * 10**9, 80 * 10**9))
        for name in ("empty_cache", "synchronize"):
            monkeypatch.setattr(torch.accelerator, name, lambda: None)

        def start(**settings):
            """The cache's gigabytes, and how many graphs were captured."""
            with launches(H100) as seen:
                backend.graphs = Captures(seen)
                _, blocks = initialize.start_passes(
                    model, backend, model.build.ranks, replace(self.SETTINGS, **settings)
                )
            return blocks.lasting * kv_cache.BLOCK_SIZE * 576 * 2 / 1e9, len(backend.graphs.parts) // 2

        return start

    def test_it_takes_what_is_left_of_the_fraction(self, start, monkeypatch):
        assert start() == (pytest.approx(30 - 8 - 0.54, abs=0.01), 6)
        monkeypatch.setenv("TGI_WIGGLE_ROOM", "1")
        assert start(cuda_memory_fraction=0.75, cuda_graphs=()) == (pytest.approx(30 - 20 - 0.54, abs=0.01), 0)

    def test_too_small_a_fraction_is_refused(self, start):
        with pytest.raises(StartupError, match="holds 0 tokens"):
            start(cuda_memory_fraction=0.5, cuda_graphs=())

    def test_a_wrong_wiggle_room_is_refused_by_name(self, start, monkeypatch):
        monkeypatch.setenv("TGI_WIGGLE_ROOM", "most")
        with pytest.raises(StartupError, match="TGI_WIGGLE_ROOM"):
            start()


ONLY_THE_GPU_COMMANDS_NEEDS = """
import sys

for name in "numpy safetensors loguru rich psutil grpc google llguidance text_generation_kernels._native".split():
    sys.modules[name] = None
import run, conftest, gpu_workers, timing, text_generation_server.shard.startup.triton_check
import test_kernels, test_ops, test_passes, test_sampling, test_sparse_kernels, test_sparse_ops, test_start_up
from dry_run import GPUS, dry_model_runner, launches
from random_models import V2_LITE, shortened

with launches(GPUS["sm_90"]):
    backend = dry_model_runner(V2_LITE | {"num_hidden_layers": 1}, GPUS["sm_90"]).backend
    for part in timing.Timing(backend, timing.once, timing.once).parts(shortened(V2_LITE)):
        part()
"""


def test_the_command_for_a_gpu_needs_no_other_package_and_its_timings_run():
    folder = Path(__file__).parents[3] / "kernels/tests/gpu"
    command = [sys.executable, "-c", ONLY_THE_GPU_COMMANDS_NEEDS]
    output = subprocess.check_output(command, cwd=folder, encoding="utf-8")
    for name in ("indexer", "sparse attention", "V2-Lite", "V3.2", "V4-Flash"):
        assert name in output
