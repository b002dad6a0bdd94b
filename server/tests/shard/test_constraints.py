"""Grammars and least lengths, on a model whose own choices are noise."""

import json
import re

import jsonschema
import pytest
from tokenizers import Tokenizer

from lanes import occupied
from local_shard import LocalShard
from oracle import random_ids
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.shard import shard_pb2 as pb
from text_generation_server.shard.structured_output.masks import Constraints
from text_generation_server.shard.structured_output.sandbox.messages import GrammarError
from text_generation_server.shard.worker import Worker
from tiny_models import write_llama

EOS, USER = 1, 3
PROMPT = random_ids(5)
SCHEMA = {
    "type": "object",
    "properties": {"é": {"enum": ["北京", 7]}, "list": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
    "required": ["é", "list"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def shard(folder):
    return LocalShard(folder)


@pytest.fixture(scope="module")
def decode(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).decode


def generate(shard, count, **sampling):
    (result,) = shard.run([PROMPT], new_tokens=count, end_token_ids=[EOS], **sampling)
    assert not result.error
    return [token.id for token in result.sampled]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1}, {"temperature": 9, "top_k": 50, "top_p": 0.9}])
def test_the_output_matches_its_schema_and_then_only_ends(shard, decode, sampling):
    grammar = f"start: %json {json.dumps(SCHEMA)}"
    shard.constraints.grammars.check(grammar)
    ids = generate(shard, 60, grammar=grammar, **sampling)
    end = ids.index(EOS)
    jsonschema.validate(json.loads(decode(ids[:end])), SCHEMA)
    assert set(ids[end:]) == {EOS}


def test_a_grammar_outweighs_any_bias_and_names_special_tokens_by_id(shard, decode):
    ids = generate(shard, 6, grammar=f"start: /[0-9]{{3}}/ <[{USER}]>", logit_bias={EOS: 100, 0: 100, USER: 100})
    assert re.fullmatch("[0-9]{3}", decode(ids[:3], skip_special_tokens=False))
    assert ids[3:] == [USER, EOS, EOS]


@pytest.mark.parametrize(("grammar", "length"), [("", 4), ("start: /a+/", 4), ("start: /a{1,2}/", 2)])
def test_the_end_is_held_back_for_min_tokens_or_as_long_as_the_grammar_can(shard, grammar, length):
    assert generate(shard, 6, grammar=grammar, min_tokens=4, logit_bias={EOS: 100}).index(EOS) == length


def test_a_preempted_sequence_goes_on_where_its_grammar_was(shard):
    settings = {"grammar": "start: /[a-c]{3}[0-9]{3}/", "temperature": 1, "end_token_ids": [EOS]}
    whole = [token.id for token in shard.run([PROMPT], new_tokens=5, **settings)[0].sampled]
    tokens = [*PROMPT, *whole[:4]]
    admission = pb.Admission(token_ids=tokens, prompt_length=len(PROMPT), sampling=pb.SamplingParams(**settings))
    chunk = pb.Chunk(length=len(tokens), new_blocks=[0], sample=True)
    (result,) = shard.runner.step(pb.StepRequest(admitted=[admission], chunks=[chunk])).results
    assert [token.id for token in result.sampled] == whole[4:]


def test_a_dead_end_fails_its_sequence(shard):
    (result,) = shard.run([PROMPT], new_tokens=3, grammar='start: "a"')
    assert (len(result.sampled), result.error) == (1, "the grammar failed: it allows no next token")


def test_a_late_mask_costs_only_its_own_sequence_a_step_and_changes_no_token(folder):
    settings = {"grammar": "start: /[a-c]{3}[0-9]{3}/", "temperature": 1, "end_token_ids": [EOS]}
    shard = LocalShard(folder)
    expected = [token.id for token in shard.run([PROMPT], new_tokens=4, **settings)[0].sampled]
    constraints = Constraints(folder, shard.model.vocabulary.size, Ranks())
    runner = Worker(shard.passes, constraints)
    admitted = [
        pb.Admission(
            sequence_id=id, token_ids=PROMPT, prompt_length=len(PROMPT), sampling=pb.SamplingParams(**sampling)
        )
        for id, sampling in enumerate([settings, {}])
    ]
    prefill = [pb.Chunk(sequence_id=id, length=len(PROMPT), new_blocks=[id], sample=True) for id in (0, 1)]
    decode = [pb.Chunk(sequence_id=id, start=99, length=1, sample=True) for id in (0, 1)]
    with occupied(constraints.grammars):
        for step in (pb.StepRequest(admitted=admitted, chunks=prefill), pb.StepRequest(chunks=decode)):
            results = runner.step(step).results
            assert [(result.mask_is_late, len(result.sampled)) for result in results] == [(True, 0), (False, 1)]
    ids = []
    while len(ids) < len(expected):
        (result,) = runner.step(pb.StepRequest(chunks=decode[:1])).results
        assert result.mask_is_late != bool(result.sampled)
        ids += [token.id for token in result.sampled]
    assert ids == expected


def test_a_tokenizer_that_llguidance_cannot_read_refuses_only_grammars(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    constraints = Constraints(tmp_path, 10, Ranks())
    with pytest.raises(GrammarError, match="tokenizer does not work with grammars"):
        constraints.grammars.check('start: "a"')
    assert constraints.start(pb.SamplingParams(min_tokens=1, end_token_ids=[EOS]), []).allowed().sum() == 9
