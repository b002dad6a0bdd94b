"""Warm-up: dummy steps that compile the kernels, measure peak memory, tune the back end and prove the model.

All of a dummy step's positions lie in block 0, so a KV cache of one block will do. Its results mean nothing.
"""

import math
from array import array
from collections.abc import Iterator, Sequence

from text_generation_kernels.backend import Chunk
from text_generation_kernels.sampling import Penalties, SampleRequest
from text_generation_server.shard.kv_cache import blocks_for
from text_generation_server.shard.sampling.params import SamplingParams
from text_generation_server.shard.step import Admission, ScheduledChunk, StepInput
from text_generation_server.shard.worker import Worker
from text_generation_server.system.errors import StartupError

# A GEMM's tile no longer changes above this many rows. Even a small step can reach it, by expanding an MLA context.
_MAX_TILE_ROWS = 512
# Memory can peak at any context length, such as where MLA stops expanding. These steps come close enough to any.
_FIRST_CONTEXT = 1024
_CONTEXT_GROWTH = 1.25
# About the shortest chunk that takes MLA's expanded form, so that a step of such chunks expands the most.
_SHORT_CHUNK = 192


def compile_kernels(worker: Worker, max_num_tokens: int, max_seq_len: int) -> None:
    """Launches every kernel variant that a step can need, so that none is compiled while a request waits."""
    for num_tokens in _geometric_range(1, max(max_num_tokens, _MAX_TILE_ROWS), 2):
        _dummy_run(worker, [_dummy_chunk(0, num_tokens)])
        _dummy_run(worker, [_dummy_chunk(0, 1)] * num_tokens)
    # A short chunk on a long prefix takes other kernels than prefill and decode do, and so does a mixed batch.
    _dummy_run(worker, [_dummy_chunk(_MAX_TILE_ROWS, 2)])
    _dummy_run(worker, [_dummy_chunk(0, 2), _dummy_chunk(max_seq_len - 1, 1)])


def profile_run(worker: Worker, max_num_tokens: int, max_seq_len: int, max_graph_size: int) -> None:
    """Runs the fullest steps, at contexts up to the longest, so that the caller can measure their peak memory."""
    # A graph's logits are sampled all at once, and not in slices.
    _dummy_run(worker, [_dummy_chunk(0, 1)] * max_graph_size)
    long_length = min(max_num_tokens, max_seq_len)
    short_length = min(long_length, _SHORT_CHUNK)
    context_lengths = _geometric_range(_FIRST_CONTEXT, max_seq_len, _CONTEXT_GROWTH)
    short_chunks = [_dummy_chunk(end - short_length, short_length) for end in context_lengths]
    longest_decode = _dummy_chunk(max_seq_len - 1, 1)
    for chunk in [_dummy_chunk(0, long_length), *short_chunks]:
        num_chunks = math.ceil(max_num_tokens / chunk.length)
        _dummy_run(worker, [chunk] * num_chunks + [longest_decode])


def tune_backend(worker: Worker) -> None:
    """Lets the back end time a decode step, to choose among settings that differ only in speed."""
    runner = worker.model_runner
    runner.backend.tune(lambda: list(runner.execute([_dummy_chunk(0, 1)], [0], [0]).logits))


def run_trial_request(worker: Worker) -> None:
    """Runs a prefill step and a decode step, so that a model which cannot work fails now and not on a request."""
    admission = Admission(sequence_id=0, token_ids=[0, 0], prompt_length=2, sampling=SamplingParams(temperature=1))
    prefill = ScheduledChunk(sequence_id=0, start=0, length=2, new_blocks=[0], sample=True)
    decode = ScheduledChunk(sequence_id=0, start=2, length=1, sample=True)
    worker.step(StepInput(admitted=[admission], chunks=[prefill]))
    (result,) = worker.step(StepInput(chunks=[decode]))
    worker.release_all()
    if result.error:
        raise StartupError(f"A trial step failed: {result.error}. The weights hold NaN, or overflow this --dtype")


def _geometric_range(first: int, last: int, factor: float) -> Iterator[int]:
    value = first
    while value < last:
        yield value
        value = max(value + 1, int(value * factor))
    yield last


def _dummy_chunk(start: int, length: int) -> Chunk:
    return Chunk(start, length, [0] * blocks_for(start + length))


def _dummy_run(worker: Worker, chunks: Sequence[Chunk]) -> None:
    """Runs the model, the proposers and the device's sampler, holding as much memory as a real step can."""
    num_tokens = sum(chunk.length for chunk in chunks)
    output = worker.model_runner.execute(chunks, [0] * num_tokens, range(num_tokens))
    # A step holds only one slice of logits at a time.
    logits = next(iter(output.logits))
    for proposer in worker.speculator.proposers:
        proposer.dummy_run(chunks, output.hidden_states)
    if sample_on_device := worker.model_runner.backend.sample:
        # The op is called directly, since the sampler would need sequences. It takes the most memory with penalties.
        penalties = Penalties(
            array("i", [0]), prompt_length=1, repetition=1, frequency=0, output_frequency=0, presence=0
        )
        sample_on_device(logits.tensor, [SampleRequest(row, penalties=penalties) for row in range(logits.num_rows)])
