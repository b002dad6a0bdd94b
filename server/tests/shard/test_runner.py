"""What the runner owes the router, beyond the model's numbers."""

from functools import partial

import pytest
import torch

from local_shard import LocalShard
from oracle import random_ids
from scripted_drafter import Foresight
from text_generation_server.shard import model_runner, worker
from text_generation_server.shard import shard_pb2 as pb
from tiny_models import read_tensors, write_deepseek, write_tensors

POISON = 4
PROMPT = random_ids(40)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_deepseek(tmp_path_factory.mktemp("model"))
    tensors = read_tensors(folder)
    tensors["model.embed_tokens.weight"][POISON, 3] = torch.nan
    write_tensors(folder, tensors)
    return folder


@pytest.mark.parametrize(("backend", "dtype"), [("cpu", torch.bfloat16), ("reference", torch.float32)])
def test_nan_fails_only_its_own_sequence_and_not_the_next_user_of_its_blocks(folder, backend, dtype):
    shard = LocalShard(folder, backend, dtype, quantize="fp8")
    (alone,) = shard.run([PROMPT[:5]], new_tokens=6)
    failed, beside = shard.run([[*PROMPT, POISON], PROMPT[:5]], new_tokens=6)
    (after,) = shard.run([PROMPT[:5]], new_tokens=6)
    assert "not finite" in failed.error
    assert not failed.sampled
    assert [token.id for token in beside.sampled] == [token.id for token in alone.sampled]
    assert after.sampled == alone.sampled


@pytest.mark.parametrize("score_prompt", [False, True])
def test_a_chunk_that_samples_nothing_still_reports_the_nan_that_it_cached(folder, score_prompt):
    admission = pb.Admission(token_ids=[*PROMPT, POISON], prompt_length=41)
    chunk = pb.Chunk(length=41, new_blocks=[0, 1], score_prompt=score_prompt)
    assert LocalShard(folder).runner.step(pb.StepRequest(admitted=[admission], chunks=[chunk])).results[0].error


def test_replayed_steps_equal_those_that_python_drives(folder, monkeypatch):
    def answers():
        shard = LocalShard(folder, dtype=torch.bfloat16, quantize="fp8")
        # Prompts of several lengths, a token at a time, so that steps of every recorded size occur.
        results = shard.run([random_ids(4 * n + 1, n) for n in range(10)], 3, chunks=[1] * 10, temperature=1)
        return [(result.prompt, result.sampled) for result in results]

    replayed = answers()
    monkeypatch.setattr(model_runner, "_MOST_REPLAYED", 0)
    assert answers() == replayed


def test_a_chunk_already_in_flight_fails_with_its_sequence(folder):
    shard = LocalShard(folder).runner
    admission = pb.Admission(token_ids=[POISON], prompt_length=1)
    shard.step(pb.StepRequest(admitted=[admission], chunks=[pb.Chunk(length=1, new_blocks=[0], sample=True)]))
    (result,) = shard.step(pb.StepRequest(chunks=[pb.Chunk(start=1, length=1, sample=True)])).results
    assert result.error


def test_a_preempted_sequence_resumes_with_its_penalties_and_its_draws(folder):
    shard = LocalShard(folder)
    settings = {"temperature": 1, "seed": 5, "frequency_penalty": -2, "repetition_penalty": 1.5}
    expected = [token.id for token in shard.run([PROMPT], new_tokens=12, **settings)[0].sampled]
    for done in range(12):
        admission = pb.Admission(
            token_ids=PROMPT + expected[:done], prompt_length=40, sampling=pb.SamplingParams(**settings)
        )
        chunk = pb.Chunk(length=40 + done, new_blocks=[7, 2], sample=True)
        (result,) = shard.runner.step(pb.StepRequest(released=[0], admitted=[admission], chunks=[chunk])).results
        assert result.sampled[0].id == expected[done]


def test_scoring_in_slices_changes_nothing(folder, monkeypatch):
    shard = LocalShard(folder)
    whole = shard.logprobs(PROMPT)
    monkeypatch.setattr(model_runner, "_MOST_LOGITS", 1000)
    assert shard.logprobs(PROMPT) == whole


def run_with_drafts(shard, monkeypatch, guesses, sampling):
    """Each step's tokens, with up to five of `guesses` as drafts, and a start that assumes they were all accepted."""
    monkeypatch.setattr(worker, "NgramProposer", partial(Foresight, PROMPT + guesses))
    admission = pb.Admission(token_ids=PROMPT, prompt_length=40, sampling=sampling)
    chunk = pb.Chunk(length=40, new_blocks=[7, 2, 9], sample=True)
    results = list(shard.runner.step(pb.StepRequest(released=[0], admitted=[admission], chunks=[chunk])).results)
    while (done := sum(len(result.sampled) for result in results)) < len(guesses) and not results[-1].error:
        chunk = pb.Chunk(start=40 + done + 5, length=1, sample=True, max_drafts=min(5, len(guesses) - done - 1))
        # The last block can be swapped for as long as it holds only rejected drafts.
        if 40 + done <= 64:
            chunk.MergeFrom(pb.Chunk(dropped_blocks=1, new_blocks=[10 + done]))
        results += shard.runner.step(pb.StepRequest(chunks=[chunk])).results
    return [list(result.sampled) for result in results]


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 1, "seed": 5, "top_p": 0.9, "frequency_penalty": 1, "repetition_penalty": 1.5}],
    ids=["greedy", "sampled with penalties"],
)
def test_drafts_change_no_bit_of_the_answer_even_if_a_rejected_one_gives_nan(folder, monkeypatch, settings):
    shard = LocalShard(folder, dtype=torch.bfloat16, quantize="fp8")
    settings = {**settings, "top_logprobs": 2, "logit_bias": {POISON: -100}}
    expected = list(shard.run([PROMPT], new_tokens=36, **settings)[0].sampled)
    guesses = [token.id for token in expected]
    guesses[3], guesses[10], guesses[11] = guesses[3] + 1, POISON, POISON
    steps = run_with_drafts(shard, monkeypatch, guesses, pb.SamplingParams(logprobs=pb.LOGPROBS_RAW, **settings))
    assert [token for step in steps for token in step] == expected
    assert [len(step) for step in steps] == [1, 3, 6, 1, 1, 6, 6, 6, 6]
