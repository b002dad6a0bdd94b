"""Sampling on the device, against sampling on the host: the same logits and seed give the same token."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sampling_cases import sample_row
from scripted_proposer import ScriptedProposer
from serving import TIMEOUT
from text_generation_kernels.reference import ReferenceBackend
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.shard.logits import Logits
from text_generation_server.shard.model_runner import ModelOutput
from text_generation_server.shard.sampling.base import SamplerInput, SamplerTask
from text_generation_server.shard.sampling.device import DeviceSampler
from text_generation_server.shard.sampling.host import HostSampler, with_logprobs
from text_generation_server.shard.sampling.params import LogprobsMode, SamplingParams
from text_generation_server.shard.sequence import SequenceState
from text_generation_server.shard.spec_decode.speculator import Speculator
from text_generation_server.shard.step import Admission, ScheduledChunk, StepInput
from text_generation_server.shard.structured_output.masks import StructuredOutputManager
from text_generation_server.shard.worker import Worker
from tiny_models import write_llama
from triton_backends import DEVICE, needs_triton, triton_backend

pytestmark = needs_triton

# More than the kernel takes at a time.
VOCABULARY = 5000
PROMPT, OUTPUT = [3, 3, 7, 4500], [7, 9, 9, 9]
RANDOM = np.random.default_rng(0)
# As 16-bit logits do, these have many ties.
LOGITS = torch.tensor(RANDOM.standard_normal(VOCABULARY) * 3).bfloat16().float().numpy()
LOGITS[[3, 9, 4500]] = 9, 10, -2
MASK = RANDOM.random(VOCABULARY) < 0.1


def on_device(cases, logits=LOGITS, allowed=None):
    """Samples all the cases in one launch."""
    sampler = DeviceSampler(len(logits), triton_backend(torch.float32).sample)
    return sample_row(sampler, logits, PROMPT, OUTPUT, cases, allowed=allowed, device=DEVICE)


def assert_same(ours, theirs):
    assert [token.id for token in (ours, *ours.top)] == [token.id for token in (theirs, *theirs.top)]
    logprobs = [token.logprob for token in (theirs, *theirs.top)]
    assert [token.logprob for token in (ours, *ours.top)] == pytest.approx(logprobs, abs=1e-4, rel=1e-5)
    assert all(candidate.logprob == ours.logprob for candidate in ours.top if candidate.id == ours.id)


SETTINGS = [
    {},
    {"temperature": 0.6},
    {"temperature": 1, "top_k": 40},
    {"temperature": 1, "top_k": 2},
    {"temperature": 1, "top_k": 4999},
    {"temperature": 1, "top_p": 0.9},
    {"temperature": 50, "top_p": 0.5},
    {"temperature": 1, "typical_p": 0.3},
    {"temperature": 2, "min_p": 0.05},
    {"repetition_penalty": 1.7, "temperature": 1.5, "top_k": 200, "top_p": 0.95, "typical_p": 0.8, "min_p": 0.02},
    {"frequency_penalty": 0.5, "presence_penalty": -3, "logit_bias": {4999: 20, 9: -1, 7: 8}},
    {"relative_frequency_penalty": -20, "repetition_penalty": 0.5},
    {"temperature": 1, "top_p": 1e-45},
    {"temperature": 1, "min_p": 1},
    {"temperature": 1e-45},
]


@pytest.mark.parametrize("allowed", [None, MASK], ids=["free", "masked"])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_host_and_the_device_agree(settings, allowed):
    cases = [
        SamplingParams(**settings, seed=2**64 - 1 - index, logprobs=mode, top_logprobs=2 * index)
        for index, mode in enumerate(LogprobsMode)
    ]
    on_host = sample_row(HostSampler(VOCABULARY), LOGITS, PROMPT, OUTPUT, cases, allowed=allowed)
    for token, expected in zip(on_device(cases, allowed=allowed), on_host, strict=True):
        assert_same(token, expected)


def test_ties_go_to_the_lowest_ids():
    filters = {"top_k": 4100}, {"top_p": 0.9001}
    cases = [SamplingParams(temperature=1, logprobs=LogprobsMode.PROCESSED, top_logprobs=2, **one) for one in filters]
    for token, kept in zip(on_device(cases, np.zeros(VOCABULARY, np.float32)), (4100, 4501), strict=True):
        assert ([candidate.id for candidate in token.top], round(np.exp(-token.logprob))) == ([0, 1], kept)


@pytest.mark.parametrize("temperature", [0, 1e-45, 3e38])
@pytest.mark.parametrize("penalty", [1e-45, 3e38])
def test_extreme_settings_give_a_token_and_finite_logprobs(temperature, penalty):
    filters = {"top_k": 2**32 - 1, "top_p": 0.999999, "typical_p": 1e-30, "min_p": 1e-45}
    common = {"temperature": temperature, "repetition_penalty": penalty, "frequency_penalty": penalty}
    cases = [
        SamplingParams(**common, **some, logprobs=LogprobsMode.PROCESSED, top_logprobs=2) for some in ({}, filters)
    ]
    for token in on_device(cases):
        assert all(-np.inf < candidate.logprob <= 0 for candidate in (token, *token.top))
        assert token.top


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_finite_give_no_token(value):
    logits = LOGITS.copy()
    logits[4200] = value
    assert on_device([SamplingParams(), SamplingParams(temperature=1, top_p=0.5)], logits) == [None, None]


def test_a_prompt_token_is_scored_on_its_own_row():
    logits = torch.tensor(np.stack([-LOGITS, LOGITS]), device=DEVICE).bfloat16()
    sampler = DeviceSampler(VOCABULARY, triton_backend(torch.bfloat16).sample)
    sequence = SequenceState([0, 4321], 2, SamplingParams(top_logprobs=3, logit_bias={5: 9}))
    sampler.add_sequence(sequence)
    (token,) = sampler.sample(Logits(logits), [SamplerInput(1, sequence, 1, SamplerTask.SCORE)])
    assert_same(token, with_logprobs(4321, LOGITS, 3))


class ScriptedModelRunner:
    """A row's logits depend on its token and position, and are NaN after token 4. They come three rows at a time."""

    vocab_size = 301
    model = SimpleNamespace(draft_model=None)

    def __init__(self, backend):
        self.backend = backend

    def execute(self, chunks, token_ids, rows, all_hidden_states):
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
        logits = [np.random.default_rng([token_ids[row], positions[row]]).standard_normal(301) * 3 for row in rows]
        logits = torch.tensor(np.stack(logits), dtype=torch.float32)
        logits[[token_ids[row] == 4 for row in rows]] = torch.nan
        return ModelOutput(None, map(Logits, logits.to(self.backend.device).split(3)))


def test_the_worker_replies_the_same_with_drafts_grammars_and_penalties(tmp_path):
    structured_output = StructuredOutputManager(write_llama(tmp_path), 301, Ranks(), mask_timeout=TIMEOUT)
    common = {"temperature": 1, "logprobs": LogprobsMode.PROCESSED, "end_token_ids": [1], "logit_bias": {4: -99}}
    kinds = (
        {},
        {"frequency_penalty": -2},
        {"grammar": "start: /[a-f]{5}[0-9]{2}/"},
        {"min_tokens": 6, "logit_bias": {1: 99}},
    )
    prompts = {first: [first, 20, 30] for first in (10, 11, 12, 13)} | {14: [14, 20, 4]}
    admitted = [
        Admission(sequence_id=id, token_ids=prompt, prompt_length=3, sampling=SamplingParams(**common | kind))
        for (id, prompt), kind in zip(prompts.items(), (*kinds, {}), strict=True)
    ]

    def run(backend, drafts, steps):
        worker = Worker(ScriptedModelRunner(backend), structured_output)
        worker.speculator = Speculator([ScriptedProposer(drafts.values())])
        chunks = [ScheduledChunk(sequence_id=id, start=0, length=3, sample=True, score_prompt=True) for id in prompts]
        results = list(worker.step(StepInput(admitted=admitted, chunks=chunks)))
        chunks = [ScheduledChunk(sequence_id=id, start=99, length=1, sample=True, max_drafts=3) for id in prompts]
        return results + [result for _ in range(steps) for result in worker.step(StepInput(chunks=chunks))]

    host, drafts = ReferenceBackend(torch.device("cpu"), torch.float32), {id: list(prompts[id]) for id in prompts}
    for result in run(host, {}, 12):
        drafts[result.sequence_id] += [token.id for token in result.sampled]
    for text in list(drafts.values())[:4]:
        text[9] = 4
    expected = run(host, drafts, 3)
    assert [len(result.sampled) for result in expected[::5]] == [1, 4, 2, 4]
    for ours, theirs in zip(run(triton_backend(torch.float32), drafts, 3), expected, strict=True):
        assert (ours.error, len(ours.prompt)) == (theirs.error, len(theirs.prompt))
        for pair in zip([*ours.prompt, *ours.sampled], [*theirs.prompt, *theirs.sampled], strict=True):
            assert_same(*pair)
