"""Calling a sampler on one row of logits."""

import torch

from text_generation_server.shard.logits import Logits
from text_generation_server.shard.sampling.base import SamplerInput, SamplerTask
from text_generation_server.shard.sequence import SequenceState


def sample_row(sampler, logits, prompt, output, cases, position=None, allowed=None, device=None):
    """Returns a token for each of `cases`, which are sampling parameters, from one call of the sampler."""
    sequences = [SequenceState([*prompt, *output], len(prompt), params) for params in cases]
    for sequence in sequences:
        sampler.add_sequence(sequence)
    position = len(prompt) + len(output) if position is None else position
    inputs = [SamplerInput(0, sequence, position, SamplerTask.SAMPLE, allowed) for sequence in sequences]
    return sampler.sample(Logits(torch.tensor(logits, device=device)[None]), inputs)
