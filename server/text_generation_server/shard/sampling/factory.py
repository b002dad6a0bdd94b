"""Choosing the sampler for a back end."""

from text_generation_kernels.backend import Backend
from text_generation_server.shard.sampling.base import Sampler
from text_generation_server.shard.sampling.device import DeviceSampler
from text_generation_server.shard.sampling.host import HostSampler


def make_sampler(backend: Backend, vocab_size: int) -> Sampler:
    if backend.sample:
        return DeviceSampler(vocab_size, backend.sample)
    return HostSampler(vocab_size, backend.host_sampling_ops)
