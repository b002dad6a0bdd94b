"""The sampling ops that a back end may offer: a batched one on its device, or two native ones for the host."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A random draw picks a group of this many tokens, and then a token in the group.
SAMPLE_GROUP_SIZE = 256
# Scores are clipped to this size, so that the difference of two cannot overflow float32.
MAX_SCORE = torch.finfo(torch.float32).max / 4


class HostSamplingOps(NamedTuple):
    """Two ops that pick an index in a row of scores: a contiguous float32 array that no other thread is writing to."""

    # argmax(scores) returns the first NaN, or else the first of the largest scores.
    argmax: Callable[[Any], int]
    # sample(scores, temperature, key) draws from softmax(scores / temperature). Its noise is laid out as in
    # `RandomSampling`, and each value is made from 4 bytes of SHAKE128(key).
    sample: Callable[[Any, float, bytes], int]


class Penalties(NamedTuple):
    """The penalties on the tokens that a sequence already has. Zero turns one off."""

    # The whole sequence, as int32.
    tokens: "array[int]"
    prompt_length: int
    # This divides a positive score, and multiplies a negative one.
    repetition: float
    # score −= frequency × (count in the sequence) + output_frequency × (count in the output) + presence × (1 if that
    # count is above 0).
    frequency: float
    output_frequency: float
    presence: float


class RandomSampling(NamedTuple):
    """The parameters of a random draw. The filters apply in this order, and zero turns one off."""

    temperature: float
    top_k: int
    top_p: float
    typical_p: float
    min_p: float
    # Exp(1) variates in float32: one for each place in a group, and then one for each group. Each of the two picks is
    # argmax(weight / noise).
    exponential_noise: bytes


class SampleRequest(NamedTuple):
    """What to do with one row of logits: score `token` if it is given, or else sample, applying the fields in order."""

    row: int
    token: int | None = None
    # The logit bias: int32 ids, and then as many float32 values.
    bias: bytes = b""
    penalties: Penalties | None = None
    # The grammar mask has a bit for each token, least significant first. An empty one allows every token.
    allowed_bits: bytes = b""
    # None means greedy. A tie goes to the lowest id, here and in the filters.
    random: RandomSampling | None = None
    return_logprobs: bool = False
    # True if the log-probabilities are those of the processed scores, and not of the raw logits.
    processed_logprobs: bool = False
    num_top_logprobs: int = 0


class SampleResult(NamedTuple):
    """The token that was sampled or scored for one request."""

    token: int
    logprob: float
    # The likeliest tokens that no filter removed, best first, with their log-probabilities.
    top: list[tuple[int, float]]


# Launches sampling on some logits, and returns a function that waits for the results. A row that is not finite
# gives None.
DeviceSampleOp = Callable[[Tensor, Sequence[SampleRequest]], Callable[[], list[SampleResult | None]]]
