"""A sequence's sampling, put as questions to a back end that samples on its device. The tokens are `Sampler`'s."""

from array import array
from collections.abc import Sequence

import numpy as np

from text_generation_kernels.sampling import Penalties, RandomSampling, SampleRequest, SampleResult
from text_generation_server.shard import shard_pb2 as pb
from text_generation_server.shard.sampling.host import Mask, clocks, has_penalties


class Questions:
    def __init__(self, settings: pb.SamplingParams, vocab_size: int, prompt_length: int) -> None:
        self._settings, self._vocab_size, self._prompt_length = settings, vocab_size, prompt_length
        bias = settings.logit_bias
        self._bias = array("i", bias).tobytes() + array("f", bias.values()).tobytes()
        self._tokens = array("i")
        self.depends_on_tokens = has_penalties(settings)

    def score(self, row: int, token: int) -> SampleRequest:
        return SampleRequest(row, token, return_logprobs=True, num_top_logprobs=self._settings.top_logprobs)

    def sample(self, row: int, position: int, tokens: Sequence[int], allowed: Mask | None) -> SampleRequest:
        """If it `depends_on_tokens`, then `tokens` must be all those before `position`."""
        settings, penalties, draw = self._settings, None, None
        if self.depends_on_tokens:
            self._tokens.extend(tokens[len(self._tokens) :])
            penalties = Penalties(
                tokens=self._tokens,
                prompt_length=self._prompt_length,
                repetition=settings.repetition_penalty,
                frequency=settings.relative_frequency_penalty / position,
                output_frequency=settings.frequency_penalty,
                presence=settings.presence_penalty,
            )
        if settings.temperature:
            noise = clocks(settings.seed, position, self._vocab_size).astype(np.float32).tobytes()
            draw = RandomSampling(
                settings.temperature, settings.top_k, settings.top_p, settings.typical_p, settings.min_p, noise
            )
        return SampleRequest(
            row=row,
            bias=self._bias,
            penalties=penalties,
            allowed_bits=b"" if allowed is None else np.packbits(allowed, bitorder="little").tobytes(),
            random=draw,
            return_logprobs=settings.logprobs != pb.LOGPROBS_NONE,
            processed_logprobs=settings.logprobs == pb.LOGPROBS_PROCESSED,
            num_top_logprobs=settings.top_logprobs,
        )


def as_token(answer: SampleResult) -> pb.Token:
    top = [pb.Candidate(id=id, logprob=logprob) for id, logprob in answer.top]
    return pb.Token(id=answer.token, logprob=answer.logprob, top=top)
