"""A shard's worker in the test's own process, driven as the router would drive it."""

from contextlib import nullcontext
from itertools import count

import torch

from serving import TIMEOUT
from text_generation_kernels.cpu.backend import CpuBackend
from text_generation_kernels.reference import ReferenceBackend
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.model_loader.load import load_model
from text_generation_server.shard import kv_cache
from text_generation_server.shard.model_runner import ModelRunner
from text_generation_server.shard.sampling.params import LogprobsMode, SamplingParams
from text_generation_server.shard.startup import initialize
from text_generation_server.shard.step import Admission, ChunkResult, ScheduledChunk, StepInput
from text_generation_server.shard.structured_output.masks import StructuredOutputManager
from text_generation_server.shard.worker import Worker
from triton_backends import triton_backend

BACKENDS = {
    "cpu": lambda dtype: CpuBackend(dtype, threads=2),
    "reference": lambda dtype: ReferenceBackend(torch.device("cpu"), dtype),
    "triton": triton_backend,
}


class LocalShard:
    def __init__(
        self,
        folder,
        backend="cpu",
        dtype=torch.float32,
        quantize=None,
        blocks=128,
        ranks=None,
        speculate=0,
        expert_cache=None,
    ):
        ranks = ranks or Ranks()
        ops = BACKENDS[backend](dtype)
        loaded = load_model(folder, ops, ranks, quantize, speculative=speculate > 0, expert_cache_bytes=expert_cache)
        self.model, self.quantization, self.expert_store = loaded
        self.kv_cache = kv_cache.allocate(self.model, ops, blocks)
        # With so long a timeout, no mask is ever late.
        structured_output = StructuredOutputManager(folder, self.model.vocabulary.size, ranks, mask_timeout=TIMEOUT)
        self.worker = Worker(ModelRunner(self.model, ops, self.kv_cache), structured_output)
        if ranks.world_size == 1:
            with self.expert_store.without_routed_experts() if self.expert_store else nullcontext():
                self.worker.capture_graphs(initialize.CPU_GRAPH_SIZES)
        for tensor in self.kv_cache.tensors():
            # Reading a position that was never written must show.
            tensor.fill_(torch.nan)
        self.num_accepted_drafts = 0
        self._num_blocks = blocks
        self._speculate = speculate
        self._sequence_ids = count()

    def run(self, prompts, new_tokens=0, chunks=None, **sampling):
        """Runs the prompts together, each `chunks[i]` tokens a step. Returns each one's scored and sampled tokens."""
        ids = [next(self._sequence_ids) for _ in prompts]
        params = SamplingParams(logprobs=LogprobsMode.RAW, **sampling)
        admitted = [Admission(id, prompt, len(prompt), params) for id, prompt in zip(ids, prompts, strict=True)]
        self.worker.step(StepInput(admitted=admitted))
        totals = {id: ChunkResult(id) for id in ids}
        num_computed = dict.fromkeys(ids, 0)
        num_held_blocks = dict.fromkeys(ids, 0)
        # Blocks are taken from the top down, so that no block table is in ascending order.
        free_blocks = list(range(self._num_blocks))

        def schedule(id, prompt, chunk_size):
            start = num_computed[id]
            num_known = len(prompt) + len(totals[id].sampled)
            end = min(start + chunk_size, num_known, len(prompt) + max(new_tokens - 1, 0))
            if end <= start or totals[id].error:
                return None
            sample = end == num_known and new_tokens > 0
            is_decode = sample and end == start + 1
            max_drafts = min(self._speculate, len(prompt) + new_tokens - end - 1) if is_decode else 0
            blocks = [free_blocks.pop() for _ in range(num_held_blocks[id], kv_cache.blocks_for(end + max_drafts))]
            num_held_blocks[id] += len(blocks)
            num_computed[id] = end
            sliding_window_blocks = [self._num_blocks - 1 - block for block in blocks]
            return ScheduledChunk(
                id,
                start,
                end - start,
                blocks,
                sliding_window_blocks,
                sample=sample,
                score_prompt=True,
                max_drafts=max_drafts,
            )

        chunk_sizes = chunks or [len(prompt) for prompt in prompts]
        while scheduled := [chunk for chunk in map(schedule, ids, prompts, chunk_sizes) if chunk]:
            for result in self.worker.step(StepInput(chunks=scheduled)):
                total = totals[result.sequence_id]
                total.prompt += result.prompt
                total.sampled += result.sampled
                total.error = result.error
                num_accepted = len(result.sampled[1:])
                num_computed[result.sequence_id] += num_accepted
                self.num_accepted_drafts += num_accepted
        self.worker.step(StepInput(released=ids))
        return list(totals.values())

    def logprobs(self, ids, chunk=None):
        (result,) = self.run([ids], chunks=chunk and [chunk])
        return [token.logprob for token in result.prompt]
