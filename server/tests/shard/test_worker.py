"""What the worker owes the router, beyond the model's numbers."""

import pytest
import torch

from local_shard import LocalShard
from oracle import random_ids
from scripted_proposer import ScriptedProposer
from text_generation_server.shard import model_runner
from text_generation_server.shard.sampling.params import LogprobsMode, SamplingParams
from text_generation_server.shard.spec_decode.speculator import Speculator
from text_generation_server.shard.startup import initialize
from text_generation_server.shard.step import Admission, ScheduledChunk, StepInput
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
    admission = Admission(sequence_id=0, token_ids=[*PROMPT, POISON], prompt_length=41)
    chunk = ScheduledChunk(sequence_id=0, start=0, length=41, new_blocks=[0, 1], score_prompt=score_prompt)
    assert LocalShard(folder).worker.step(StepInput(admitted=[admission], chunks=[chunk]))[0].error


def test_replayed_graphs_equal_eager_steps(folder, monkeypatch):
    def answers():
        shard = LocalShard(folder, dtype=torch.bfloat16, quantize="fp8")
        # Prompts of several lengths, a token at a time, so that steps of every captured size occur.
        results = shard.run([random_ids(4 * n + 1, n) for n in range(10)], 3, chunks=[1] * 10, temperature=1)
        return [(result.prompt, result.sampled) for result in results]

    replayed = answers()
    monkeypatch.setattr(initialize, "CPU_GRAPH_SIZES", ())
    assert answers() == replayed


def test_a_chunk_already_in_flight_fails_with_its_sequence(folder):
    worker = LocalShard(folder).worker
    admission = Admission(sequence_id=0, token_ids=[POISON], prompt_length=1)
    worker.step(
        StepInput(
            admitted=[admission], chunks=[ScheduledChunk(sequence_id=0, start=0, length=1, new_blocks=[0], sample=True)]
        )
    )
    (result,) = worker.step(StepInput(chunks=[ScheduledChunk(sequence_id=0, start=1, length=1, sample=True)]))
    assert result.error


def test_a_preempted_sequence_resumes_with_its_penalties_and_its_draws(folder):
    shard = LocalShard(folder)
    settings = {"temperature": 1, "seed": 5, "frequency_penalty": -2, "repetition_penalty": 1.5}
    expected = [token.id for token in shard.run([PROMPT], new_tokens=12, **settings)[0].sampled]
    for done in range(12):
        admission = Admission(
            sequence_id=0, token_ids=PROMPT + expected[:done], prompt_length=40, sampling=SamplingParams(**settings)
        )
        chunk = ScheduledChunk(sequence_id=0, start=0, length=40 + done, new_blocks=[7, 2], sample=True)
        (result,) = shard.worker.step(StepInput(released=[0], admitted=[admission], chunks=[chunk]))
        assert result.sampled[0].id == expected[done]


def test_scoring_in_slices_changes_nothing(folder, monkeypatch):
    shard = LocalShard(folder)
    whole = shard.logprobs(PROMPT)
    monkeypatch.setattr(model_runner, "_MAX_LOGITS", 1000)
    assert shard.logprobs(PROMPT) == whole


def run_with_drafts(shard, drafts, sampling):
    """Returns each step's tokens. It proposes up to five `drafts`, and its start assumes that all were accepted."""
    shard.worker.release_all()
    shard.worker.speculator = Speculator([ScriptedProposer([PROMPT + drafts])])
    admission = Admission(sequence_id=0, token_ids=PROMPT, prompt_length=40, sampling=sampling)
    chunk = ScheduledChunk(sequence_id=0, start=0, length=40, new_blocks=[7, 2, 9], sample=True)
    results = list(shard.worker.step(StepInput(admitted=[admission], chunks=[chunk])))
    while (done := sum(len(result.sampled) for result in results)) < len(drafts) and not results[-1].error:
        chunk = ScheduledChunk(
            sequence_id=0, start=40 + done + 5, length=1, sample=True, max_drafts=min(5, len(drafts) - done - 1)
        )
        # The last block can be swapped for as long as it holds only rejected drafts.
        if 40 + done <= 64:
            chunk = chunk._replace(dropped_blocks=1, new_blocks=[10 + done])
        results += shard.worker.step(StepInput(chunks=[chunk]))
    return [list(result.sampled) for result in results]


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 1, "seed": 5, "top_p": 0.9, "frequency_penalty": 1, "repetition_penalty": 1.5}],
    ids=["greedy", "sampled with penalties"],
)
def test_drafts_change_no_bit_of_the_answer_even_if_a_rejected_one_gives_nan(folder, settings):
    shard = LocalShard(folder, dtype=torch.bfloat16, quantize="fp8")
    settings = {**settings, "top_logprobs": 2, "logit_bias": {POISON: -100}}
    expected = list(shard.run([PROMPT], new_tokens=36, **settings)[0].sampled)
    drafts = [token.id for token in expected]
    drafts[3], drafts[10], drafts[11] = drafts[3] + 1, POISON, POISON
    steps = run_with_drafts(shard, drafts, SamplingParams(logprobs=LogprobsMode.RAW, **settings))
    assert [token for step in steps for token in step] == expected
    assert [len(step) for step in steps] == [1, 3, 6, 1, 1, 6, 6, 6, 6]
