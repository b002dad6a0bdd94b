"""What the proposers draft, and how many drafts the speculator verifies."""

import random
from types import SimpleNamespace

import pytest

from text_generation_server.shard.sampling.params import SamplingParams
from text_generation_server.shard.sequence import SequenceState
from text_generation_server.shard.spec_decode.mtp import MtpDrafts
from text_generation_server.shard.spec_decode.ngram import NgramMatcher
from text_generation_server.shard.spec_decode.speculator import Speculator, choose_draft_counts


def proposed(tokens, max_drafts):
    matcher = NgramMatcher(tokens)
    return matcher.drafts(len(matcher.acceptance_probs(max_drafts)))


def follow(matcher, tokens, answer):
    """Extends `tokens` as steps of one sequence would. Returns how many steps and rejected drafts that took."""
    steps, rejected, rest = 0, 0, list(answer)
    while rest:
        (count,) = choose_draft_counts([matcher.acceptance_probs(min(7, len(rest) - 1))])
        drafts = matcher.drafts(count)
        accepted = next((index for index, draft in enumerate(drafts) if draft != rest[index]), len(drafts))
        tokens += rest[: accepted + 1]
        del rest[: accepted + 1]
        steps, rejected = steps + 1, rejected + len(drafts) - accepted
    return steps, rejected


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1], []),
        ([1, 2, 3, 4, 2], []),
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 1, 2, 4, 5, 6, 1, 2], [4, 5, 6]),
        ([1, 2, 3, 4, 5, 6, 3, 4, 7, 1, 2, 3, 4], [5, 6, 3]),
        ([9, 1, 2, 1, 2], [1, 2, 1]),
        ([7, 7, 7], [7, 7, 7]),
    ],
    ids=["too short", "no match", "a match", "the latest", "the longest", "a loop", "a run"],
)
def test_the_drafts_are_what_followed_the_match(tokens, expected):
    assert proposed(tokens, 3) == expected


def test_drafts_stop_while_they_fail_and_resume_when_they_would_not():
    generator = random.Random(0)
    # So few different tokens that something always matches.
    tokens = generator.choices(range(12), k=500)
    matcher, passage = NgramMatcher(tokens), tokens[100:300]
    _, rejected = follow(matcher, tokens, generator.choices(range(12), k=1000))
    assert rejected < 30
    steps, _ = follow(matcher, tokens, passage)
    assert steps < len(passage) / 3


def test_a_passage_is_found_again_after_each_edit():
    tokens = list(range(300))
    edited = [-token if token % 30 == 0 else token for token in tokens]
    steps, _ = follow(NgramMatcher(tokens), tokens, edited)
    assert steps < len(edited) / 2.5


def test_drafts_learn_to_stop_where_matches_keep_breaking():
    tokens, table = [0], [token for row in range(100, 200) for token in (1, 2, 3, 4, row)]
    steps, rejected = follow(NgramMatcher(tokens), tokens, table)
    assert steps < 350
    assert rejected < 10


def test_a_larger_batch_verifies_only_surer_drafts():
    probs = [0.99, 0.7, 0.2]
    assert choose_draft_counts([probs]) == [2]
    assert choose_draft_counts([[], probs, *[[]] * 30])[:3] == [0, 1, 0]


def offering(token, *probs):
    """A proposer that drafts `token` again and again."""
    return SimpleNamespace(
        needs_hidden_states=False,
        acceptance_probs=lambda _, max_drafts: probs[:max_drafts],
        propose=lambda proposals: [[token] * proposal.num_drafts for proposal in proposals],
    )


def test_drafts_come_from_the_proposer_that_promises_most():
    speculator = Speculator([offering(1, 0.95, 0.5), offering(2, 0.9, 0.85, 0.8)])
    sequence = SequenceState([0], 1, SamplingParams())
    assert speculator.propose([sequence], [3]) == [[2, 2, 2]]
    assert speculator.propose([sequence], [1]) == [[1]]
    assert speculator.propose([sequence] * 3, [3, 0, 1]) == [[2, 2, 2], (), [1]]


def test_mtp_drafts_are_verified_as_deep_as_they_have_been_right():
    sequence = SequenceState([0], 1, SamplingParams())
    drafts = MtpDrafts(sequence)

    def mean_drafts(right):
        """Returns the mean over the second half of 200 steps, if the first `right` drafts of each are right."""
        counts = []
        for _ in range(200):
            drafts.tokens.append(int(right > 0))
            (count,) = choose_draft_counts([drafts.acceptance_probs(3)])
            drafts.tokens += [int(depth < right) for depth in range(1, count)]
            sequence.tokens += [1] * (min(count, right) + 1)
            drafts.restart()
            counts.append(count)
        return sum(counts[100:]) / 100

    assert mean_drafts(right=0) == 0
    assert 1 <= mean_drafts(right=1) < 1.2
    assert mean_drafts(right=3) > 2.8
