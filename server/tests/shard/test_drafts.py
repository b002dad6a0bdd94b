"""What is drafted, and how much of it is thought worth verifying."""

import random
from types import SimpleNamespace

import pytest

from text_generation_server.shard.spec_decode.mtp import MtpProposer
from text_generation_server.shard.spec_decode.ngram import NgramProposer
from text_generation_server.shard.spec_decode.proposer import worth_verifying


def proposed(tokens, most):
    lookup = NgramProposer(tokens)
    return lookup.drafts(len(lookup.chances(most)))


def follow(lookup, tokens, answer):
    """Extends `tokens` as steps of one sequence would. Returns how many steps and rejected drafts that took."""
    steps, rejected, rest = 0, 0, list(answer)
    while rest:
        (order,) = worth_verifying([[lookup]], [min(7, len(rest) - 1)])
        drafts = lookup.drafts(order.length)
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
    lookup, passage = NgramProposer(tokens), tokens[100:300]
    _, rejected = follow(lookup, tokens, generator.choices(range(12), k=1000))
    assert rejected < 30
    steps, _ = follow(lookup, tokens, passage)
    assert steps < len(passage) / 3


def test_a_passage_is_found_again_after_each_edit():
    tokens = list(range(300))
    edited = [-token if token % 30 == 0 else token for token in tokens]
    steps, _ = follow(NgramProposer(tokens), tokens, edited)
    assert steps < len(edited) / 2.5


def test_drafts_learn_to_stop_where_matches_keep_breaking():
    tokens, table = [0], [token for row in range(100, 200) for token in (1, 2, 3, 4, row)]
    steps, rejected = follow(NgramProposer(tokens), tokens, table)
    assert steps < 350
    assert rejected < 10


def offering(*chances):
    return SimpleNamespace(chances=lambda most: chances[:most])


def test_a_larger_batch_verifies_only_surer_drafts():
    drafter = offering(0.99, 0.7, 0.2)
    assert worth_verifying([[drafter]], [3]) == [(drafter, 2)]
    assert [order.length for order in worth_verifying([[drafter]] * 32, [0, 3, *[0] * 30])][:3] == [0, 1, 0]


def test_drafts_come_from_the_drafter_that_promises_most():
    short, long = offering(0.95, 0.5), offering(0.9, 0.85, 0.8)
    assert worth_verifying([[short, long]], [3]) == [(long, 3)]
    assert worth_verifying([[short, long]], [1]) == [(short, 1)]


def test_a_forecast_is_verified_as_deep_as_it_has_been_right():
    tokens = [0]
    forecast = MtpProposer(tokens, [], None)

    def mean_drafts(right):
        """In the second half of 200 steps, if so many of a step's guesses are right."""
        lengths = []
        for _ in range(200):
            forecast.guesses.append(int(right > 0))
            (order,) = worth_verifying([[forecast]], [3])
            forecast.guesses += [int(depth < right) for depth in range(1, order.length)]
            tokens.extend([1] * (min(order.length, right) + 1))
            forecast.settle()
            lengths.append(order.length)
        return sum(lengths[100:]) / 100

    assert mean_drafts(right=0) == 0
    assert 1 <= mean_drafts(right=1) < 1.2
    assert mean_drafts(right=3) > 2.8
