"""Grammars and `min_tokens`, on a model whose own choices are noise."""

import json
import re

import jsonschema
import pytest
from tokenizers import Tokenizer

from lanes import occupied
from local_shard import LocalShard
from oracle import random_ids
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.shard.sampling.params import SamplingParams
from text_generation_server.shard.sequence import SequenceState
from text_generation_server.shard.step import Admission, ScheduledChunk, StepInput
from text_generation_server.shard.structured_output.compile import compile_grammar, load_tokenizer, next_tokens
from text_generation_server.shard.structured_output.masks import StructuredOutputManager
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
    shard.worker.structured_output.sandbox.check(grammar)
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
    admission = Admission(
        sequence_id=0, token_ids=tokens, prompt_length=len(PROMPT), sampling=SamplingParams(**settings)
    )
    chunk = ScheduledChunk(sequence_id=0, start=0, length=len(tokens), new_blocks=[0], sample=True)
    (result,) = shard.worker.step(StepInput(admitted=[admission], chunks=[chunk]))
    assert [token.id for token in result.sampled] == whole[4:]


def test_a_dead_end_fails_its_sequence(shard):
    (result,) = shard.run([PROMPT], new_tokens=3, grammar='start: "a"')
    assert (len(result.sampled), result.error) == (1, "the grammar failed: it allows no next token")


def test_a_late_mask_costs_only_its_own_sequence_a_step_and_changes_no_token(folder):
    settings = {"grammar": "start: /[a-c]{3}[0-9]{3}/", "temperature": 1, "end_token_ids": [EOS]}
    shard = LocalShard(folder)
    expected = [token.id for token in shard.run([PROMPT], new_tokens=4, **settings)[0].sampled]
    structured_output = StructuredOutputManager(folder, shard.model.vocabulary.size, Ranks())
    worker = Worker(shard.worker.model_runner, structured_output)
    admitted = [
        Admission(sequence_id=id, token_ids=PROMPT, prompt_length=len(PROMPT), sampling=SamplingParams(**sampling))
        for id, sampling in enumerate([settings, {}])
    ]
    prefill = [
        ScheduledChunk(sequence_id=id, start=0, length=len(PROMPT), new_blocks=[id], sample=True) for id in (0, 1)
    ]
    decode = [ScheduledChunk(sequence_id=id, start=99, length=1, sample=True) for id in (0, 1)]
    with occupied(structured_output.sandbox):
        for step in (StepInput(admitted=admitted, chunks=prefill), StepInput(chunks=decode)):
            results = worker.step(step)
            assert [(result.mask_is_late, len(result.sampled)) for result in results] == [(True, 0), (False, 1)]
    ids = []
    while len(ids) < len(expected):
        (result,) = worker.step(StepInput(chunks=decode[:1]))
        assert result.mask_is_late != bool(result.sampled)
        ids += [token.id for token in result.sampled]
    assert ids == expected


def test_a_tokenizer_that_llguidance_cannot_read_refuses_only_grammars(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    structured_output = StructuredOutputManager(tmp_path, 10, Ranks())
    with pytest.raises(GrammarError, match="tokenizer does not work with grammars"):
        structured_output.sandbox.check('start: "a"')
    sequence = SequenceState([0], 1, SamplingParams(min_tokens=1, end_token_ids=[EOS]))
    structured_output.add_sequence(sequence)
    assert structured_output.constraint_of(sequence).allowed_tokens().sum() == 9


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tokenizer_with_a_byte_order_mark_gives_the_same_masks(folder, encoding):
    def first_mask(file_bytes):
        tokenizer = load_tokenizer(file_bytes)
        return next_tokens(tokenizer, compile_grammar(tokenizer, "start: /[a-f北]+/"))

    text = (folder / "tokenizer.json").read_text("utf-8")
    expected = first_mask(text.encode())
    assert any(expected.bits)
    assert first_mask(text.encode(encoding)) == expected
