"""Seeded random draws by the Gumbel-max trick, in its exponential form: argmax(weight / noise), with noise ~ Exp(1).

Unlike a search of the cumulative distribution, such a draw is seldom changed by rounding in the logits. So a seed
gives the same text however the prompt was chunked or cached. A draw picks a group of tokens and then a token in that
group, which needs far less noise than one value for each token would.
"""

import hashlib
import math
import struct

import numpy as np
from numpy.typing import NDArray

from text_generation_kernels.sampling import SAMPLE_GROUP_SIZE
from text_generation_server.shard.sampling.base import Scores


def noise_key(seed: int, position: int) -> bytes:
    return struct.pack("<QQ", seed, position)


def exponential_noise(key: bytes, vocab_size: int) -> NDArray[np.float64]:
    """Returns Exp(1) variates: one for each place in a group, and then one for each group."""
    num_groups = math.ceil(vocab_size / SAMPLE_GROUP_SIZE)
    # A hash serves as a random generator that takes no time to seed.
    random_bytes = hashlib.shake_128(key).digest(4 * (SAMPLE_GROUP_SIZE + num_groups))
    uniform = (np.frombuffer(random_bytes, "<u4") + 0.5) / 2**32
    noise: NDArray[np.float64] = -np.log(uniform)
    return noise


def random_sample(scores: Scores, temperature: float, key: bytes) -> int:
    """Draws an index from softmax(scores / temperature)."""
    weights = np.exp((scores - scores.max()) / np.float32(temperature))
    noise = exponential_noise(key, len(scores))
    group_weights = np.add.reduceat(weights, np.arange(0, len(weights), SAMPLE_GROUP_SIZE))
    start = SAMPLE_GROUP_SIZE * int((group_weights / noise[SAMPLE_GROUP_SIZE:]).argmax())
    group = weights[start : start + SAMPLE_GROUP_SIZE]
    return start + int((group / noise[: len(group)]).argmax())
