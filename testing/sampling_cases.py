"""Calling a sampler on one row of logits."""

import torch

from text_generation_server.shard.logits import Logits
from text_generation_server.shard.sampling.base import SamplerInput, SamplerTask
from text_generation_server.shard.sequence import SequenceState

PROMPT_LENGTH = 4


def sample_row(sampler, logits, tokens, cases, position=None, allowed=None, device=None):
    """Returns a token for each of `cases`, which are sampling parameters, from one call of the sampler."""
    sequences = [SequenceState(list(tokens), PROMPT_LENGTH, params) for params in cases]
    for sequence in sequences:
        sampler.add_sequence(sequence)
    position = len(tokens) if position is None else position
    inputs = [SamplerInput(0, sequence, position, SamplerTask.SAMPLE, allowed) for sequence in sequences]
    return sampler.sample(Logits(torch.tensor(logits, device=device)[None]), inputs)
