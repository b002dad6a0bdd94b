"""The sampling kernel against sorting in float64.

The server's tests compare it with the host's sampler. These need only torch, so that `run.py` can show on a GPU what
the interpreter cannot: that a program's threads keep in step.
"""

from array import array

import pytest
import torch
from torch.nn import functional

from text_generation_kernels.sampling import SAMPLE_GROUP_SIZE, Penalties, RandomSampling, SampleRequest
from triton_backends import DEVICE, INTERPRETED, needs_triton, triton_backend

pytestmark = needs_triton

VOCABULARY, ROWS = (5000, 1) if INTERPRETED else (129280, 8)
GROUPS = -(-VOCABULARY // SAMPLE_GROUP_SIZE)
TOP = 3
# Temperature, top_k, top_p, typical_p and min_p.
DRAWS = [None, (0.7, 0, 0, 0, 0), (1, 40, 0, 0, 0), (1, 0, 0.6, 0, 0), (1, 0, 0, 0.3, 0), (1.2, 900, 0.8, 0.9, 0.02)]


def adjusted(logits):
    """A question's bias, penalties and mask, and the scores that they leave."""
    best, scores = logits.topk(50).indices, logits.double()
    biased, added = best[:20], torch.randn(20)
    scores[biased] += added
    bias = array("i", biased.tolist()).tobytes() + array("f", added.tolist()).tobytes()

    tokens = best[torch.randint(10, 50, (4500,))]
    everywhere, in_output = (part.bincount(minlength=VOCABULARY) for part in (tokens, tokens[4450:]))
    penalized = scores.where(everywhere == 0, torch.where(scores > 0, scores / 1.1, scores * 1.1))
    scores = penalized - 0.001 * everywhere - 0.2 * in_output - 0.3 * (in_output > 0)
    penalties = Penalties(array("i", tokens.tolist()), 4450, 1.1, 0.001, 0.2, 0.3)

    mask = torch.rand(VOCABULARY) < 0.5
    allowed = bytes((mask.view(-1, 8) << torch.arange(8)).sum(1).tolist())
    return {"bias": bias, "penalties": penalties, "allowed_bits": allowed}, scores.where(mask, -torch.inf)


def keep_first(scores, keys, weights, wanted):
    order = keys.argsort(stable=True)
    is_past = weights[order].cumsum(0) - weights[order] >= wanted
    return scores.index_fill(0, order[is_past], -torch.inf)


def filtered(scores, temperature, top_k, top_p, typical_p, min_p):
    scores = scores / temperature
    if top_k:
        scores = keep_first(scores, -scores, torch.ones_like(scores), top_k)
    if top_p:
        scores = keep_first(scores, -scores, scores.softmax(0), top_p)
    if typical_p:
        entropy = torch.special.entr(scores.softmax(0)).sum()
        scores = keep_first(scores, (scores.log_softmax(0) + entropy).abs(), scores.softmax(0), typical_p)
    return scores.where((scores - scores.max()).exp() >= min_p, -torch.inf)


def winner(scores, clocks):
    weights = functional.pad(scores.softmax(0), (0, -VOCABULARY % SAMPLE_GROUP_SIZE)).view(GROUPS, SAMPLE_GROUP_SIZE)
    group = int((weights.sum(1) / clocks[SAMPLE_GROUP_SIZE:]).argmax())
    return group * SAMPLE_GROUP_SIZE + int((weights[group] / clocks[:SAMPLE_GROUP_SIZE]).argmax())


@pytest.mark.parametrize("draw", DRAWS, ids=str)
def test_sampling_matches_sorting(draw):
    logits, questions, expected = (3 * torch.randn(2 * ROWS, VOCABULARY)).bfloat16(), [], []
    for row, own in enumerate(logits):
        fields, scores = adjusted(own) if row % 2 else ({}, own.double())
        token = int(scores.argmax())
        if draw:
            clocks, scores = torch.empty(SAMPLE_GROUP_SIZE + GROUPS).exponential_(), filtered(scores, *draw)
            fields["random"], token = (
                RandomSampling(*draw, array("f", clocks.tolist()).tobytes()),
                winner(scores, clocks),
            )
        questions.append(
            SampleRequest(row, **fields, return_logprobs=True, processed_logprobs=True, num_top_logprobs=TOP)
        )
        expected.append((token, scores.log_softmax(0)))

    ops, logits = triton_backend(torch.bfloat16), logits.to(DEVICE)
    answers = ops.sample(logits, questions)()
    for answer, (token, logprobs) in zip(answers, expected, strict=True):
        best = [id for id in logprobs.argsort(descending=True, stable=True)[:TOP].tolist() if logprobs[id].isfinite()]
        assert [answer.token, *(id for id, _ in answer.top)] == [token, *best]
        given = [answer.logprob, *(logprob for _, logprob in answer.top)]
        assert given == pytest.approx(logprobs[[token, *best]].tolist(), abs=1e-3)
    if not INTERPRETED:
        # Shards sample apart, and must agree to the bit.
        assert ops.sample(logits, questions)() == answers
