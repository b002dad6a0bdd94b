"""The device sampler, which samples a whole batch in one kernel launch so that the logits stay on the GPU."""

from array import array
from collections.abc import Sequence

import numpy as np

from text_generation_kernels.sampling import DeviceSampleOp, Penalties, RandomSampling, SampleRequest, SampleResult
from text_generation_server.shard.logits import Logits
from text_generation_server.shard.sampling.base import Sampler, SamplerInput, SamplerTask
from text_generation_server.shard.sampling.noise import exponential_noise, noise_key
from text_generation_server.shard.sampling.params import LogprobsMode, SamplingParams
from text_generation_server.shard.sequence import SequenceState
from text_generation_server.shard.step import Token, TopLogprob


class DeviceSampler(Sampler):
    """Packs each row's parameters for the back end's sampling op. The host does that while the GPU computes logits."""

    samples_unverified_drafts = True

    def __init__(self, vocab_size: int, sample_op: DeviceSampleOp) -> None:
        self._vocab_size = vocab_size
        self._sample_op = sample_op
        self._packed: dict[SequenceState, _PackedSequence] = {}

    def add_sequence(self, sequence: SequenceState) -> None:
        self._packed[sequence] = _PackedSequence(sequence)

    def remove_sequence(self, sequence: SequenceState) -> None:
        del self._packed[sequence]

    def sample(self, logits: Logits, inputs: Sequence[SamplerInput]) -> list[Token | None]:
        wait_for_results = self._sample_op(logits.tensor, [self._request(sampler_input) for sampler_input in inputs])
        return [None if result is None else _as_token(result) for result in wait_for_results()]

    def _request(self, sampler_input: SamplerInput) -> SampleRequest:
        row, sequence, position, task, allowed = sampler_input
        params = sequence.params
        if task is SamplerTask.CHECK:
            return SampleRequest(row)
        if task is SamplerTask.SCORE:
            token = sequence.tokens[position]
            return SampleRequest(row, token, return_logprobs=True, num_top_logprobs=params.top_logprobs)
        packed = self._packed[sequence]
        return_logprobs = task is SamplerTask.SAMPLE and params.logprobs is not LogprobsMode.NONE
        return SampleRequest(
            row=row,
            bias=packed.bias,
            penalties=packed.penalties(position) if params.has_penalties else None,
            allowed_bits=b"" if allowed is None else np.packbits(allowed, bitorder="little").tobytes(),
            random=self._random_sampling(params, position) if params.temperature else None,
            return_logprobs=return_logprobs,
            processed_logprobs=params.logprobs is LogprobsMode.PROCESSED,
            num_top_logprobs=params.top_logprobs if task is SamplerTask.SAMPLE else 0,
        )

    def _random_sampling(self, params: SamplingParams, position: int) -> RandomSampling:
        noise = exponential_noise(noise_key(params.seed, position), self._vocab_size).astype(np.float32).tobytes()
        return RandomSampling(params.temperature, params.top_k, params.top_p, params.typical_p, params.min_p, noise)


class _PackedSequence:
    """One sequence's logit bias and tokens, as the arrays that are copied to the device."""

    def __init__(self, sequence: SequenceState) -> None:
        self._sequence = sequence
        bias = sequence.params.logit_bias
        self.bias = array("i", bias).tobytes() + array("f", bias.values()).tobytes()
        self._tokens = array("i")

    def penalties(self, position: int) -> Penalties:
        params = self._sequence.params
        self._tokens.extend(self._sequence.tokens[len(self._tokens) :])
        return Penalties(
            tokens=self._tokens,
            prompt_length=self._sequence.prompt_length,
            repetition=params.repetition_penalty,
            frequency=params.relative_frequency_penalty / position,
            output_frequency=params.frequency_penalty,
            presence=params.presence_penalty,
        )


def _as_token(result: SampleResult) -> Token:
    return Token(result.token, result.logprob, [TopLogprob(*candidate) for candidate in result.top])
