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
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.shard import kv_cache
from text_generation_server.shard.settings import ShardConfig
from text_generation_server.shard.spec_decode.mtp import MtpProposer
from text_generation_server.shard.startup import initialize, warmup
from text_generation_server.system.errors import StartupError
from triton_backends import INTERPRETED

pytest.importorskip("triton")
from dry_run import GPUS, Memory, dry_model_runner, launches
from dry_worker import dry_worker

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
def worker(request):
    config, options = MODELS[request.param]
    return dry_worker(shortened(config), H100, **options)


def chunk(start, length):
    return Chunk(start, length, list(range(kv_cache.blocks_for(start + length))))


def model_runners(worker):
    """Returns the model's runner, and then the MTP layer's if there is one."""
    mtp_runners = [proposer._runner for proposer in worker.speculator.proposers if isinstance(proposer, MtpProposer)]
    return [worker.model_runner, *mtp_runners]


def step(worker, chunks, rows):
    """Yields the model's logits, and then its MTP layer's."""
    token_ids = [0] * sum(chunk.length for chunk in chunks)
    target, *mtp_runners = model_runners(worker)
    output = target.execute(chunks, token_ids, rows, all_hidden_states=worker.speculator.needs_hidden_states)
    yield from (logits.tensor for logits in output.logits)
    for runner in mtp_runners:
        yield from (logits.tensor for logits in runner.execute(chunks, token_ids, rows, [output.hidden_states]).logits)


def test_no_step_compiles_after_the_warm_up(worker):
    with launches(H100) as warmed_up:
        warmup.compile_kernels(worker, max_num_tokens=1500, max_seq_len=30_000)
    generator = random.Random(0)
    with launches(H100) as served:
        for _ in range(40):
            lengths = [1] * generator.choice([0, 1, 2, 16, 17, 100, 300])
            lengths += generator.choices([2, 3, 16, 33, 200, 600], k=generator.randint(not lengths, 2))
            chunks = [chunk(generator.choice([0, 0, 1, 31, 500, 9000, 29_000]), length) for length in lengths]
            rows = sorted(generator.sample(range(sum(lengths)), generator.choice([1, len(chunks), sum(lengths)])))
            for logits in step(worker, chunks, rows):
                worker.model_runner.backend.sample(
                    logits, [SampleRequest(0, return_logprobs=True, num_top_logprobs=generator.randrange(9))]
                )
    assert {launch.key for launch in served} - {launch.key for launch in warmed_up} == set()


def peak_bytes(run, *arguments):
    # A note of a launch would keep its tensors alive.
    with patch("triton.JITFunction.run", lambda *_, **__: None), Memory() as memory:
        run(*arguments)
    return memory.peak


def step_bytes(worker, chunks):
    num_tokens = sum(chunk.length for chunk in chunks)
    return peak_bytes(next, step(worker, chunks, range(num_tokens)))


@pytest.mark.parametrize("max_seq_len", [4096, 32_768])
def test_the_profile_run_meets_the_most_memory_that_a_step_takes(worker, max_seq_len):
    profiled = peak_bytes(warmup.profile_run, worker, 4096, max_seq_len, 32)
    for length, end in (4096, 4096), (4096, max_seq_len), (2048, 2048), (180, 2048), (180, max_seq_len), (1, 40):
        chunks = [chunk(end - length, length)] * (4096 // length) + [chunk(max_seq_len - 1, 1)]
        # The rest of the spare memory is for fragments.
        assert step_bytes(worker, chunks) < profiled + initialize._SPARE_BYTES / 2, (length, end)


def test_the_longest_context_takes_a_step_little_more_memory_than_the_shortest(worker):
    """All of an indexer's scores would take 2.7 GB in V3.2, and 4.3 GB in V4."""
    first, last = (
        step_bytes(worker, [chunk(start, 4096)]) for start in (0, worker.model_runner.model.max_positions - 4096)
    )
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


def test_a_decoding_step_never_waits_and_has_one_shape_at_any_context(worker, monkeypatch):
    """On the meta device, reading a value or making a shape out of one is an error."""
    for runner in model_runners(worker):
        monkeypatch.setattr(runner._graphs, "_graphs", {})
    with launches(H100) as seen:
        monkeypatch.setattr(worker.model_runner.backend, "graphs", Captures(seen))
        worker.capture_graphs([4])
        captures, eager_start = worker.model_runner.backend.graphs.parts, 0
        assert len(captures) == len(model_runners(worker))
        for captured in captures:
            # Nothing is left to compile in a capture.
            warmed_up, eager_start = seen[eager_start : captured.start], captured.stop
            assert {launch.key for launch in seen[captured]} == {launch.key for launch in warmed_up}
        seen.clear()
        # A plan that outgrew its place would not fit the copy.
        for starts in [0], [32_000, 0, 5], [worker.model_runner.model.max_positions - 1] * 4, [300, 9000, 17, 4096]:
            logits = step(worker, [chunk(start, 1) for start in starts], range(len(starts)))
            assert [part.shape for part in logits] == [(len(starts), worker.model_runner.vocab_size)] * len(captures)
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
    runner = dry_model_runner(V2_LITE | {"num_hidden_layers": 1, "first_k_dense_replace": 0}, H100, "fp8")
    with launches(H100) as seen:
        runner.execute([chunk(9, 1)], [0], [0])
    names = [launch.name for launch in seen]
    assert names[names.index("_route_kernel") + 1 :][:6] == [
        "_moe_sort_kernel",
        "_gemm_kernel",
        "_prepare_activations_kernel",
        "_gemm_kernel",
        "_moe_sum_kernel",
        "_norm_kernel",
    ]


class TestSizingTheCache:
    """The GPU has 80 GB, of which 30 are free once the steps have run."""

    CONFIG = ShardConfig(
        backend="triton", max_batch_prefill_tokens=4, max_concurrent_requests=10**6, max_total_tokens=64
    )

    @pytest.fixture
    def start(self, monkeypatch):
        worker = dry_worker(V2_LITE | {"num_hidden_layers": 1}, H100)
        model, backend = worker.model_runner.model, worker.model_runner.backend
        monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda _: (30 * 10**9, 80 * 10**9))
        for name in ("empty_cache", "synchronize"):
            monkeypatch.setattr(torch.accelerator, name, lambda: None)

        def start(**settings):
            """Returns the KV cache's gigabytes, and how many graphs were captured."""
            with launches(H100) as seen:
                backend.graphs = Captures(seen)
                _, blocks = initialize.initialize_worker(
                    model, backend, Ranks(), replace(self.CONFIG, **settings), worker.structured_output
                )
            return blocks.full * kv_cache.BLOCK_SIZE * 576 * 2 / 1e9, len(backend.graphs.parts) // 2

        return start

    def test_it_takes_what_is_left_of_the_fraction(self, start):
        assert start() == (pytest.approx(30 - 8 - 0.54, abs=0.01), 6)
        three_quarters = start(cuda_memory_fraction=0.75, wiggle_room=1, cuda_graphs=())
        assert three_quarters == (pytest.approx(30 - 20 - 0.54, abs=0.01), 0)

    def test_too_small_a_fraction_is_refused(self, start):
        with pytest.raises(StartupError, match="holds 0 tokens"):
            start(cuda_memory_fraction=0.5, cuda_graphs=())


ONLY_THE_GPU_COMMANDS_NEEDS = """
import sys

for name in "numpy safetensors loguru rich psutil grpc google llguidance text_generation_kernels._native".split():
    sys.modules[name] = None
import run, conftest, gpu_workers, timing, text_generation_server.shard.startup.triton_check
import test_kernels, test_ops, test_model_runner, test_sampling, test_sparse_kernels, test_sparse_ops, test_start_up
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
