"""vLLM's own request fields and routes, checked against the tokenizers library and the grammars that the shard gets."""

import json

import pytest

from api_client import events
from chat_families import FAMILIES
from scripted_shard import scripted_model

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
QUESTION = [{"role": "user", "content": "How deep?"}]
BODIES = {CHAT: {"messages": QUESTION}, COMPLETIONS: {"prompt": "How deep?"}, RESPONSES: {"input": "How deep?"}}
SCHEMA = {"type": "object", "properties": {"depth": {"type": "integer"}}, "required": ["depth"]}
MAX_TOTAL = 2000


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = FAMILIES["qwen"].save(tmp_path_factory.mktemp("model"))
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"add_bos_token": True}))
    with scripted_model(folder, f"--max-total-tokens={MAX_TOTAL}") as model:
        yield model


@pytest.fixture(autouse=True)
def _short_answer(model):
    model.says("Deep</s>")


def ask(model, route, **fields):
    reply = model.http.post(route, json=BODIES[route] | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def chunks(model, route, **fields):
    return list(events(model.http.post(route, json=BODIES[route] | fields | {"stream": True})))[:-1]


def prompt_ids(model, route, **fields):
    ask(model, route, **fields)
    return list(model.shard.admitted[-1].token_ids)


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize(
    ("kind", "value", "good", "bad"),
    [
        ("json", SCHEMA, '{"depth": 3}', "{}"),
        ("json", json.dumps(SCHEMA), '{"depth": 3}', '{"depth": "3"}'),
        ("regex", r"\d+ m", "30 m", "30"),
        ("choice", ["a.b", "c|d"], "c|d", "axb"),
        ("grammar", 'root ::= "(" root ")" | "x"', "((x))", "((x)"),
        ("grammar", 'start: "(" start ")" | "x"', "((x))", "((x)"),
    ],
)
def test_a_constraint_is_enforced_under_either_name(model, route, kind, value, good, bad):
    nested, flat = {"structured_outputs": {kind: value, "json_object": None}}, {f"guided_{kind}": value}
    for fields in (nested, flat, nested | flat):
        ask(model, route, **fields)
        assert (model.allows(good), model.allows(bad)) == (True, False)


def test_json_mode_may_stand_alone_or_beside_a_schema(model):
    ask(model, CHAT, structured_outputs={"json_object": True})
    assert (model.allows('{"a": 1}'), model.allows("[]")) == (True, False)
    ask(model, CHAT, response_format={"type": "json_object"}, guided_json=SCHEMA)
    assert (model.allows('{"depth": 3}'), model.allows('{"a": 1}')) == (True, False)


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    ("fields", "parameter"),
    [
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_grammar": "start: missing"}, "guided_grammar"),
        ({"structured_outputs": {"regex": "a", "choice": ["b"]}}, "structured_outputs.choice"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex"),
        ({"truncate_prompt_tokens": MAX_TOTAL + 1}, "truncate_prompt_tokens"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"logprob_token_ids": [1]}, "logprob_token_ids"),
        ({"repetition_detection": {"min_count": 2}}, "repetition_detection"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(model, route, fields, parameter):
    reply = model.http.post(route, json=BODIES[route] | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, parameter)


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_truncation_keeps_one_end_of_the_prompt(model, route):
    whole = prompt_ids(model, route)
    assert prompt_ids(model, route, truncate_prompt_tokens=4) == whole[-4:]
    assert prompt_ids(model, route, truncate_prompt_tokens=4, truncation_side="right") == whole[:4]
    assert prompt_ids(model, route, truncate_prompt_tokens=-1) == whole
    assert prompt_ids(model, route, truncate_prompt_tokens=-1, max_tokens=MAX_TOTAL - 5) == whole[-5:]


def test_a_truncated_prompt_may_be_far_too_long_and_is_echoed_as_it_was_used(model):
    reply = ask(model, COMPLETIONS, prompt="x" * 140_000 + "end", truncate_prompt_tokens=4, echo=True)
    assert reply["choices"][0]["text"] == "xendDeep"


@pytest.mark.parametrize(("route", "default"), [(CHAT, False), (COMPLETIONS, True)])
def test_add_special_tokens_switches_bos(model, route, default):
    ids = {switch: prompt_ids(model, route, add_special_tokens=switch) for switch in (True, False, None)}
    assert ids[True] == [model.tokenizer.token_to_id("<s>"), *ids[False]]
    assert ids[None] == ids[default]


def test_chat_returns_token_ids_and_the_prompt(model):
    fields = {"return_token_ids": True, "return_prompt_text": True}
    reply = ask(model, CHAT, **fields)
    prompt = (model.shard.admitted[-1].token_ids, model.prompt)
    assert (reply["prompt_token_ids"], reply["prompt_text"]) == prompt
    assert reply["choices"][0]["token_ids"] == model.shard.script

    first, *rest = chunks(model, CHAT, **fields)
    assert (first["prompt_token_ids"], first["prompt_text"]) == prompt
    assert not any("prompt_token_ids" in chunk for chunk in rest)
    assert [token for chunk in rest for token in chunk["choices"][0]["token_ids"]] == model.shard.script
    assert "token_ids" not in json.dumps(ask(model, CHAT))


def test_completions_return_token_ids_in_each_choice(model):
    choices = ask(model, COMPLETIONS, prompt=[[7], [8, 9]], return_token_ids=True)["choices"]
    assert [choice["prompt_token_ids"] for choice in choices] == [[7], [8, 9]]
    assert [choice["token_ids"] for choice in choices] == [model.shard.script] * 2

    model.says("海</s>")
    streamed = [chunk["choices"][0] for chunk in chunks(model, COMPLETIONS, prompt=[7], return_token_ids=True)]
    assert [choice.get("prompt_token_ids") for choice in streamed] == [[7], None, None, None]
    assert [token for choice in streamed for token in choice["token_ids"]] == model.shard.script


def test_log_probabilities_may_name_tokens_by_id(model):
    names = [f"token_id:{token}" for token in model.shard.script]
    chat = ask(model, CHAT, logprobs=True, return_tokens_as_token_ids=True)["choices"][0]["logprobs"]
    completion = ask(model, COMPLETIONS, logprobs=0, return_tokens_as_token_ids=True)["choices"][0]["logprobs"]
    assert [entry["token"] for entry in chat["content"]] == completion["tokens"] == names


def test_reasoning_may_be_left_out_of_the_response(model):
    model.says("<think>Hmm</think>Deep</s>")
    assert "Hmm" in json.dumps(ask(model, CHAT))
    reply = ask(model, CHAT, include_reasoning=False)
    assert (reply["choices"][0]["message"]["content"], "Hmm" in json.dumps(reply)) == ("Deep", False)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks(model, CHAT, include_reasoning=False)]
    assert ("".join(delta["content"] for delta in deltas), any(delta["reasoning"] for delta in deltas)) == (
        "Deep",
        False,
    )


def test_the_thinking_token_budget_is_that_of_the_other_dialects(model):
    def admitted(**fields):
        return prompt_ids(model, CHAT, **fields), model.shard.admitted[-1].sampling.grammar

    assert admitted(thinking_token_budget=3, enable_thinking=True) == admitted(reasoning={"max_tokens": 3})
    assert admitted(thinking_token_budget=0) == admitted(enable_thinking=False)
    assert admitted(thinking_token_budget=-1) == admitted() != admitted(thinking_token_budget=3)


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("add_special_tokens", [None, True, False])
def test_tokenize_gives_the_ids_that_the_model_would_get(model, route, add_special_tokens):
    fields = {"add_special_tokens": add_special_tokens}
    ids = prompt_ids(model, route, **fields)
    listed = model.http.post("/tokenize", json=BODIES[route] | fields | {"return_token_strs": True}).json()
    spellings = [model.tokenizer.id_to_token(token) for token in ids]
    assert listed == {"count": len(ids), "max_model_len": MAX_TOTAL, "tokens": ids, "token_strs": spellings}


def test_detokenize_decodes_as_the_library_does(model):
    ids = model.tokenizer.encode("<s>to London, 海").ids
    for tokens in (ids, ids[:-1], []):
        expected = model.tokenizer.decode(tokens, skip_special_tokens=False)
        assert model.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": expected}
    refused = model.http.post("/detokenize", json={"tokens": [99_999]})
    assert (refused.status_code, "99999" in refused.text) == (422, True)
