"""What is asked of a back end that samples on its device, and what it answers."""

from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

# A draw picks a group of this many tokens, then one in the group.
SAMPLE_GROUP_SIZE = 256
# Scores are clipped to this, so that no difference of two overflows.
MAX_SCORE = 3.4028234663852886e38 / 4


class HostSamplingOps(NamedTuple):
    """Each picks an index of some scores, a contiguous float32 array that no other thread is writing to."""

    # The first NaN, or else the first of the largest.
    argmax: Callable[[Any], int]
    # From softmax(scores / temperature), given the temperature and a key. Each clock of `Draw` is made from 4 bytes of
    # the key's SHAKE128.
    sample: Callable[[Any, float, bytes], int]


class Penalties(NamedTuple):
    """`repetition` divides positive scores and multiplies negative ones. The others subtract. Zero is off."""

    # int32: the whole sequence.
    tokens: "array[int]"
    prompt_length: int
    repetition: float
    # For each occurrence in the whole sequence, for each in the output, and for any in the output.
    frequency: float
    output_frequency: float
    presence: float


class RandomSampling(NamedTuple):
    """The filters apply in this order. Zero is off."""

    temperature: float
    top_k: int
    top_p: float
    typical_p: float
    min_p: float
    # float32 exponential variates: one for each place in a group, then one for each group. The greatest ratio of
    # weight to clock wins.
    exponential_noise: bytes


class SampleRequest(NamedTuple):
    """For one row of logits: the log-probability of `token`, or else a choice, in the order of these fields."""

    row: int
    token: int | None = None
    # int32 ids, and as many float32 values to add.
    bias: bytes = b""
    penalties: Penalties | None = None
    # A bit for each token, from each byte's low end up. Empty allows all.
    allowed_bits: bytes = b""
    # None is greedy. Of equal scores the lowest id wins, here and in the filters.
    random: RandomSampling | None = None
    # Whether log-probabilities are wanted, and if so whether of the scores that were chosen from or of the logits.
    return_logprobs: bool = False
    processed_logprobs: bool = False
    num_top_logprobs: int = 0


class SampleResult(NamedTuple):
    token: int
    logprob: float
    # The likeliest tokens that no filter removed, best first, with their log-probabilities.
    top: list[tuple[int, float]]
