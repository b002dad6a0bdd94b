"""Tests of the sampling kernel, against a reference that sorts in float64.

The server's tests compare it with the host's sampler. These need only torch, so that `run.py` can show on a GPU what
the interpreter cannot: that a program's threads are synchronised.
"""

import math
from array import array

import pytest
import torch
from torch.nn import functional

from text_generation_kernels.sampling import SAMPLE_GROUP_SIZE, Penalties, RandomSampling, SampleRequest
from triton_backends import DEVICE, INTERPRETED, needs_triton, triton_backend

pytestmark = needs_triton

VOCAB_SIZE = 5000 if INTERPRETED else 129280
NUM_ROWS = 2 if INTERPRETED else 16
NUM_GROUPS = math.ceil(VOCAB_SIZE / SAMPLE_GROUP_SIZE)
NUM_TOP = 3
# Each is (temperature, top_k, top_p, typical_p, min_p), or None for greedy sampling.
SETTINGS = [None, (0.7, 0, 0, 0, 0), (1, 40, 0, 0, 0), (1, 0, 0.6, 0, 0), (1, 0, 0, 0.3, 0), (1.2, 900, 0.8, 0.9, 0.02)]


def process_logits(logits):
    """Returns a request's fields for a random bias, penalties and grammar mask, and the scores that they leave."""
    best = logits.topk(50).indices
    scores = logits.double()
    biased = best[:20]
    added = torch.randn(20)
    scores[biased] += added
    bias = array("i", biased.tolist()).tobytes() + array("f", added.tolist()).tobytes()

    tokens = best[torch.randint(10, 50, (4500,))]
    prompt_length = 4450
    sequence_counts = tokens.bincount(minlength=VOCAB_SIZE)
    output_counts = tokens[prompt_length:].bincount(minlength=VOCAB_SIZE)
    penalized = scores.where(sequence_counts == 0, torch.where(scores > 0, scores / 1.1, scores * 1.1))
    scores = penalized - 0.001 * sequence_counts - 0.2 * output_counts - 0.3 * (output_counts > 0)
    penalties = Penalties(array("i", tokens.tolist()), prompt_length, 1.1, 0.001, 0.2, 0.3)

    mask = torch.rand(VOCAB_SIZE) < 0.5
    allowed = bytes((mask.view(-1, 8) << torch.arange(8)).sum(1).tolist())
    return {"bias": bias, "penalties": penalties, "allowed_bits": allowed}, scores.where(mask, -torch.inf)


def keep_first(scores, keys, masses, target_mass):
    """Keeps the fewest scores, in the order of `keys`, whose `masses` reach `target_mass`."""
    order = keys.argsort(stable=True)
    is_past = masses[order].cumsum(0) - masses[order] >= target_mass
    return scores.index_fill(0, order[is_past], -torch.inf)


def apply_filters(scores, temperature, top_k, top_p, typical_p, min_p):
    scores = scores / temperature
    if top_k:
        scores = keep_first(scores, -scores, torch.ones_like(scores), top_k)
    if top_p:
        scores = keep_first(scores, -scores, scores.softmax(0), top_p)
    if typical_p:
        entropy = torch.special.entr(scores.softmax(0)).sum()
        scores = keep_first(scores, (scores.log_softmax(0) + entropy).abs(), scores.softmax(0), typical_p)
    return scores.where((scores - scores.max()).exp() >= min_p, -torch.inf)


def draw(scores, noise):
    """Returns argmax(probability / noise), first over groups of tokens and then within the winning group."""
    weights = functional.pad(scores.softmax(0), (0, -VOCAB_SIZE % SAMPLE_GROUP_SIZE)).view(
        NUM_GROUPS, SAMPLE_GROUP_SIZE
    )
    group = int((weights.sum(1) / noise[SAMPLE_GROUP_SIZE:]).argmax())
    return group * SAMPLE_GROUP_SIZE + int((weights[group] / noise[:SAMPLE_GROUP_SIZE]).argmax())


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_sampling_matches_sorting(settings):
    logits = (3 * torch.randn(NUM_ROWS, VOCAB_SIZE)).bfloat16()
    requests = []
    expected = []
    for row, row_logits in enumerate(logits):
        fields, scores = process_logits(row_logits) if row % 2 else ({}, row_logits.double())
        token = int(scores.argmax())
        if settings:
            noise = torch.empty(SAMPLE_GROUP_SIZE + NUM_GROUPS).exponential_()
            scores = apply_filters(scores, *settings)
            fields["random"] = RandomSampling(*settings, array("f", noise.tolist()).tobytes())
            token = draw(scores, noise)
        requests.append(
            SampleRequest(row, **fields, return_logprobs=True, processed_logprobs=True, num_top_logprobs=NUM_TOP)
        )
        expected.append((token, scores.log_softmax(0)))

    ops = triton_backend(torch.bfloat16)
    logits = logits.to(DEVICE)
    results = ops.sample(logits, requests)()
    for result, (token, logprobs) in zip(results, expected, strict=True):
        ranked = logprobs.argsort(descending=True, stable=True)[:NUM_TOP].tolist()
        best = [top_id for top_id in ranked if logprobs[top_id].isfinite()]
        assert [result.token, *(top_id for top_id, _ in result.top)] == [token, *best]
        actual = [result.logprob, *(logprob for _, logprob in result.top)]
        assert actual == pytest.approx(logprobs[[token, *best]].tolist(), abs=1e-3)
    if not INTERPRETED:
        # Each rank samples for itself, and all must agree to the bit.
        assert ops.sample(logits, requests)() == results
