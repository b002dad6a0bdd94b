"""What is drafted, and how much of it is thought worth verifying."""

import random

import pytest

from text_generation_server.shard.drafts import Draft, worth_verifying
from text_generation_server.shard.lookup import Lookup


def proposed(tokens, most):
    return [draft.token for draft in Lookup(tokens).propose(most)]


def follow(lookup, tokens, answer):
    """Extends `tokens` as steps of one sequence would. Returns how many steps and rejected drafts that took."""
    steps, rejected, rest = 0, 0, list(answer)
    while rest:
        (drafts,) = worth_verifying([lookup.propose(min(7, len(rest) - 1))])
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
    lookup, passage = Lookup(tokens), tokens[100:300]
    _, rejected = follow(lookup, tokens, generator.choices(range(12), k=1000))
    assert rejected < 30
    steps, _ = follow(lookup, tokens, passage)
    assert steps < len(passage) / 3


def test_a_passage_is_found_again_after_each_edit():
    tokens = list(range(300))
    edited = [-token if token % 30 == 0 else token for token in tokens]
    steps, _ = follow(Lookup(tokens), tokens, edited)
    assert steps < len(edited) / 2.5


def test_drafts_learn_to_stop_where_matches_keep_breaking():
    tokens, table = [0], [token for row in range(100, 200) for token in (1, 2, 3, 4, row)]
    steps, rejected = follow(Lookup(tokens), tokens, table)
    assert steps < 350
    assert rejected < 10


def test_a_larger_batch_verifies_only_surer_drafts():
    proposal = [Draft(1, 0.99), Draft(2, 0.7), Draft(3, 0.2)]
    assert worth_verifying([proposal]) == [[1, 2]]
    assert worth_verifying([[], proposal, *[[]] * 30])[:3] == [[], [1], []]
