"""Sampling against transformers' logits processors, and against the definitions where it has none."""

import numpy as np
import pytest
import torch
import transformers

from sampling_cases import sample_row
from text_generation_kernels.cpu.backend import CpuBackend, instruction_sets
from text_generation_server.shard.logits import Logits
from text_generation_server.shard.sampling.base import SamplerInput, SamplerTask
from text_generation_server.shard.sampling.host import HostSampler, with_logprobs
from text_generation_server.shard.sampling.params import LogprobsMode, SamplingParams
from text_generation_server.shard.sequence import SequenceState

VOCABULARY = 1000
PROMPT, OUTPUT = [3, 3, 7, 500], [7, 9, 9, 9]
LOGITS = (np.random.default_rng(0).standard_normal(VOCABULARY) * 3).astype(np.float32)


def sample(logits=LOGITS, position=8, **settings):
    (token,) = sample_row(HostSampler(len(logits)), logits, PROMPT, OUTPUT, [SamplingParams(**settings)], position)
    return token


def distribution(logits=LOGITS, **settings):
    token = sample(logits, logprobs=LogprobsMode.PROCESSED, top_logprobs=len(logits), **settings)
    return {candidate.id: candidate.logprob for candidate in token.top}


def softmax_of(scores):
    logprobs = torch.as_tensor(scores).log_softmax(-1).tolist()
    return pytest.approx({id: logprob for id, logprob in enumerate(logprobs) if logprob > -np.inf}, abs=1e-4)


PROCESSORS = {
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.6},
        {"temperature": 1.0, "top_k": 40},
        {"temperature": 1.0, "top_k": 5000},
        {"temperature": 1.0, "top_p": 0.9},
        {"temperature": 50.0, "top_p": 0.5},
        {"temperature": 1.0, "typical_p": 0.3},
        {"temperature": 2.0, "min_p": 0.05},
        {"repetition_penalty": 1.7, "temperature": 1.5, "top_k": 200, "top_p": 0.95, "typical_p": 0.8, "min_p": 0.02},
    ],
    ids=str,
)
def test_filters_match_transformers(settings):
    scores = torch.tensor(LOGITS)[None]
    for name, value in settings.items():
        scores = PROCESSORS[name](value)(torch.tensor([PROMPT + OUTPUT]), scores)
    assert distribution(**settings) == softmax_of(scores[0])


def test_openai_penalties_count_the_output_and_tgi_penalty_the_whole_sequence():
    expected = LOGITS.copy()
    expected[[7, 9, 20]] += [-0.5 - 0.25, -1.5 - 0.25, 4]
    assert distribution(frequency_penalty=0.5, presence_penalty=0.25, logit_bias={20: 4}) == softmax_of(expected)
    expected = LOGITS.copy()
    expected[[3, 7, 500, 9]] -= 2 * np.array([2, 2, 1, 3]) / 8
    assert distribution(relative_frequency_penalty=2) == softmax_of(expected)


def test_penalties_follow_the_tokens_that_are_sampled():
    sampler, sequence = HostSampler(vocab_size=3), SequenceState([0], 1, SamplingParams(presence_penalty=2))
    sampler.add_sequence(sequence)
    logits = Logits(torch.tensor([[1, 0.5, 0]]))
    for position in range(1, 5):
        (token,) = sampler.sample(logits, [SamplerInput(0, sequence, position, SamplerTask.SAMPLE)])
        sequence.tokens.append(token.id)
    assert sequence.tokens[1:] == [0, 1, 2, 0]


def test_draws_follow_the_distribution():
    ids, probabilities, draws = [0, 255, 256, 999], np.array([0.1, 0.2, 0.3, 0.4]), 4000
    logits = np.full(VOCABULARY, -50, np.float32)
    logits[ids] = np.log(probabilities)
    by_position = [sample(logits, position, temperature=1, seed=1).id for position in range(draws)]
    by_seed = [sample(logits, temperature=1, seed=seed).id for seed in range(draws)]
    for tokens in (by_position, by_seed):
        counts = np.bincount(tokens, minlength=VOCABULARY)[ids]
        # The 99.9th percentile of chi-squared with three degrees of freedom.
        assert ((counts - draws * probabilities) ** 2 / (draws * probabilities)).sum() < 16.3


def test_a_seed_survives_rounding_in_the_logits():
    nudged = LOGITS + np.random.default_rng(1).standard_normal(VOCABULARY).astype(np.float32) * 1e-4
    draws = [[sample(logits, at, temperature=2, seed=2**64 - 1).id for at in range(200)] for logits in (LOGITS, nudged)]
    assert draws[0] == draws[1]
    assert len(set(draws[0])) > 50


@pytest.mark.parametrize("settings", [{"top_k": 1}, {"top_p": 1e-30}, {"min_p": 1}, {"temperature": 1e-45}], ids=str)
def test_the_narrowest_filters_are_greedy(settings):
    assert sample(**{"temperature": 1} | settings).id == sample().id == LOGITS.argmax()


@pytest.mark.parametrize("settings", [{"top_k": 1}, {"top_p": 1e-30}], ids=str)
def test_ties_go_to_the_lowest_id(settings):
    assert list(distribution(np.zeros(VOCABULARY, np.float32), temperature=1, **settings)) == [0]


# NumPy reports an overflow as a RuntimeWarning. Other kinds can come from collecting an earlier test's garbage.
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("temperature", [0, 1e-45, 1e-20, 1, 3e38])
@pytest.mark.parametrize("penalty", [1e-45, 3e38])
@pytest.mark.parametrize("filters", [{}, {"top_k": 2**32 - 1, "top_p": 0.999999, "typical_p": 1e-30, "min_p": 1e-45}])
def test_extreme_settings_give_a_token_and_finite_logprobs(temperature, penalty, filters):
    logprobs = distribution(temperature=temperature, repetition_penalty=penalty, **filters)
    assert logprobs
    assert all(-np.inf < logprob <= 0 for logprob in logprobs.values())


def test_raw_logprobs_ignore_the_settings_and_agree_with_their_own_top_list():
    token = sample(logprobs=LogprobsMode.RAW, top_logprobs=3, temperature=0.1, top_k=2, logit_bias={1: -9})
    assert token == with_logprobs(token.id, LOGITS, 3)
    assert [candidate.id for candidate in token.top] == np.argsort(-LOGITS)[:3].tolist()
    assert token.logprob in [candidate.logprob for candidate in token.top]
    assert token.logprob == pytest.approx(torch.tensor(LOGITS).log_softmax(-1)[token.id].item(), abs=1e-5)


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("temperature", [0, 1e-6, 0.7, 30])
@pytest.mark.parametrize("allowed", [None, np.arange(VOCABULARY) % 331 == 6], ids=["all", "few"])
def test_the_native_draw_picks_the_same_tokens(instruction_set, temperature, allowed):
    native = HostSampler(VOCABULARY, CpuBackend(torch.float32, 1, instruction_set).host_sampling_ops)
    for position in range(200):
        case = LOGITS, PROMPT, OUTPUT, [SamplingParams(temperature=temperature)], position, allowed
        assert sample_row(native, *case) == sample_row(HostSampler(VOCABULARY), *case)


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_the_native_argmax_is_numpys_with_ties_infinities_and_nan(instruction_set):
    argmax, random = CpuBackend(torch.float32, 1, instruction_set).host_sampling_ops.argmax, np.random.default_rng(0)
    values = np.array([-np.inf, -2, -0.0, 0.0, 1e-45, 3, np.inf, -np.nan, np.nan], np.float32)
    for _ in range(500):
        scores = np.full(random.choice([1, 15, 256, 257, 1000]), random.choice(values[:2]))
        scores[random.integers(len(scores), size=3)] = random.choice(values[: random.integers(1, 10)], 3)
        assert argmax(scores) == scores.argmax(), scores
    for refused in (values[:0], values[::2], values.reshape(3, 3)):
        with pytest.raises(TypeError, match="contiguous row"):
            argmax(refused)
