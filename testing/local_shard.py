"""A shard's runner in the test's own process, driven as the router would drive it."""

from itertools import count

import torch

from serving import TIMEOUT
from text_generation_kernels.cpu.backend import CpuBackend
from text_generation_kernels.reference import ReferenceBackend
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.model_loader.load import load_model
from text_generation_server.shard import kv_cache
from text_generation_server.shard import shard_pb2 as pb
from text_generation_server.shard.model_runner import ModelRunner
from text_generation_server.shard.structured_output.masks import Constraints
from text_generation_server.shard.worker import Worker
from triton_backends import triton_backend

BACKENDS = {
    "cpu": lambda dtype: CpuBackend(dtype, threads=2),
    "reference": lambda dtype: ReferenceBackend(torch.device("cpu"), dtype),
    "triton": triton_backend,
}


class LocalShard:
    def __init__(self, folder, backend="cpu", dtype=torch.float32, quantize=None, blocks=128, ranks=None, speculate=0):
        ranks = ranks or Ranks()
        ops = BACKENDS[backend](dtype)
        self.model, self.quantization = load_model(folder, ops, ranks, quantize, speculative=speculate > 0)
        self.caches = kv_cache.allocate(self.model, ops, blocks)
        self.passes = passes = ModelRunner(self.model, ops, self.caches)
        if ranks.world_size == 1:
            passes.capture_graphs()
        for layer in self.caches:
            for tensor in layer:
                # Reading a position that was never written must show.
                tensor.fill_(torch.nan)
        # So patient that no mask is ever late.
        self.constraints = Constraints(folder, self.model.vocabulary.size, ranks, patience=TIMEOUT)
        self.runner = Worker(passes, self.constraints)
        self._blocks, self._ids, self._speculate = blocks, count(), speculate
        self.accepted_drafts = 0

    def run(self, prompts, new_tokens=0, chunks=None, **sampling):
        """Runs the prompts together, each `chunks[i]` tokens a step. Returns each one's scored and sampled tokens."""
        ids = [next(self._ids) for _ in prompts]
        settings = pb.SamplingParams(logprobs=pb.LOGPROBS_RAW, **sampling)
        admitted = [
            pb.Admission(sequence_id=id, token_ids=prompt, prompt_length=len(prompt), sampling=settings)
            for id, prompt in zip(ids, prompts, strict=True)
        ]
        self.runner.step(pb.StepRequest(admitted=admitted))
        results, done = {id: pb.ChunkResult() for id in ids}, dict.fromkeys(ids, 0)
        # From the top down, so that no block table is in order.
        free, held = list(range(self._blocks)), dict.fromkeys(ids, 0)
        while True:
            step = pb.StepRequest()
            for id, prompt, most in zip(ids, prompts, chunks or map(len, prompts), strict=True):
                start, known = done[id], len(prompt) + len(results[id].sampled)
                end = min(start + most, known, len(prompt) + max(new_tokens - 1, 0))
                if end > start and not results[id].error:
                    sample = end == known and new_tokens > 0
                    drafts = min(self._speculate, len(prompt) + new_tokens - end - 1) * (sample and end == start + 1)
                    blocks = [free.pop() for _ in range(held[id], -(-(end + drafts) // kv_cache.BLOCK_SIZE))]
                    held[id] += len(blocks)
                    step.chunks.add(
                        sequence_id=id,
                        start=start,
                        length=end - start,
                        new_blocks=blocks,
                        new_sliding_window_blocks=[self._blocks - 1 - block for block in blocks],
                        sample=sample,
                        score_prompt=True,
                        max_drafts=drafts,
                    )
                    done[id] = end
            if not step.chunks:
                self.runner.step(pb.StepRequest(released=ids))
                return list(results.values())
            for result in self.runner.step(step).results:
                results[result.sequence_id].MergeFrom(result)
                done[result.sequence_id] += len(result.sampled[1:])
                self.accepted_drafts += len(result.sampled[1:])

    def logprobs(self, ids, chunk=None):
        (result,) = self.run([ids], chunks=chunk and [chunk])
        return [token.logprob for token in result.prompt]
