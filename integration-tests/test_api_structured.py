"""Structured output from a tiny random model on two shards, which writes nonsense unless a grammar constrains it."""

import json
import re

import jsonschema
import pytest
from tokenizers import Tokenizer

from api_client import events, http_client
from chat_families import TOOLS
from serving import serve
from tiny_models import CHAT_TEMPLATE, write_llama

SCHEMA = {
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "depths": {"type": "array", "items": {"type": "integer", "minimum": -9, "maximum": 9}, "maxItems": 3},
        "sea": {"anyOf": [{"enum": ["red", "東海"]}, {"type": "null"}]},
    },
    "required": ["name", "depths", "sea"],
}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 400, "seed": 1}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_llama(tmp_path_factory.mktemp("model"))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE + "{{ '<think>' if thinking }}")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    with serve(folder, "--dtype", "float32", "--speculate", 3, "--num-shard", 2) as server:
        yield server


@pytest.fixture(scope="module")
def http(server):
    with http_client(server) as http:
        yield http


def choices(http, **options):
    reply = http.post("/v1/chat/completions", json=CHAT | options)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"]


def token_id(http, text):
    _, token = http.post("/tokenize", json={"inputs": text}).json()
    return token["id"]


def generate(http, grammar, **parameters):
    reply = http.post("/generate", json={"inputs": "Hi", "parameters": {"grammar": grammar} | parameters})
    assert reply.status_code == 200, reply.text
    return reply.json()["generated_text"]


@pytest.mark.parametrize(
    "grammar",
    [
        {"type": "json", "value": SCHEMA},
        {"type": "json", "value": json.dumps(SCHEMA)},
        {"type": "json_object", "value": SCHEMA},
        {"type": "json_schema", "value": {"name": "dive", "schema": SCHEMA}},
        {"type": "json_schema", "json_schema": {"name": "dive", "schema": SCHEMA, "strict": True}},
    ],
)
def test_every_spelling_of_a_schema_is_enforced(http, grammar):
    completion = http.post("/v1/completions", json={"prompt": "Hi", "response_format": grammar}).json()["choices"][0]
    chats = [choice["message"]["content"] for choice in choices(http, response_format=grammar, n=3)]
    for text in [generate(http, grammar), completion["text"], *chats]:
        jsonschema.validate(json.loads(text), SCHEMA | {"type": "object", "additionalProperties": False})


def test_json_object_is_any_object(http):
    [choice] = choices(http, response_format={"type": "json_object"}, logit_bias={token_id(http, "}"): 100})
    assert (choice["message"]["content"], choice["finish_reason"]) == ("{}", "stop")


@pytest.mark.parametrize("regex", [r"\d{4}/\d\d\/\d\d", '(海|🌊){3}\n"\\\\', r"^[a-c\d]{2,5}$", "yes|no"])
def test_a_regex_is_enforced(http, regex):
    grammar = {"type": "regex", "value": regex}
    assert re.fullmatch(regex, generate(http, grammar, do_sample=True, seed=2), re.ASCII)
    *chunks, _ = events(http.post("/v1/chat/completions", json=CHAT | {"response_format": grammar, "stream": True}))
    assert re.fullmatch(regex, "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks), re.ASCII)


def test_drafts_are_accepted_under_a_grammar(http, server):
    text = "the deep blue sea, " * 6
    reply = http.post("/generate", json={"inputs": text, "parameters": {"grammar": {"type": "regex", "value": text}}})
    assert reply.json()["generated_text"] == text
    line = server.wait_for_log(reply.headers["x-request-id"])
    assert int(re.search(r"accepted_drafts=(\d+)", line)[1]) > 0


def test_a_grammar_starts_after_reasoning(http):
    options = {"logit_bias": {token_id(http, "</think>"): 5}, "reasoning_effort": "high", "n": 3}
    messages = [
        choice["message"] for choice in choices(http, response_format={"type": "json", "value": SCHEMA}, **options)
    ]
    assert any(message["reasoning_content"] for message in messages)
    for message in messages:
        jsonschema.validate(json.loads(message["content"]), SCHEMA)


@pytest.mark.parametrize("regex", [None, r"\d{3}"])
def test_reasoning_is_closed_when_its_budget_is_spent(http, regex):
    options = {
        "thinking": {"type": "enabled", "budget_tokens": 7},
        "logit_bias": {token_id(http, "</think>"): -100, 1: -100},
        "response_format": regex and {"type": "regex", "value": regex},
    }
    for seed in range(5):
        reply = http.post("/v1/chat/completions", json=CHAT | options | {"max_tokens": 20, "seed": seed}).json()
        assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 7 + 1
        assert re.fullmatch(regex or "(?s).+", reply["choices"][0]["message"]["content"])


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "dive"}}])
def test_a_call_is_forced_from_any_model(http, choice):
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {"const": {}}) for tool in TOOLS}
    for answer in choices(http, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, n=3):
        [call] = answer["message"]["tool_calls"]
        assert answer["finish_reason"] == "tool_calls"
        jsonschema.validate(json.loads(call["function"]["arguments"]), schemas[call["function"]["name"]])


def test_min_tokens_delays_the_end_token(http):
    options = {"prompt": "Hi", "logit_bias": {"1": 100}, "seed": 1}
    for least in (0, 7):
        usage = http.post("/v1/completions", json=options | {"min_tokens": least}).json()["usage"]
        assert usage["completion_tokens"] == least + 1
