"""TGI's routes, on a server of a tiny random model."""

import json
import statistics

import jsonschema
import pytest
from transformers import AutoTokenizer

from api_client import events, http_client
from references import SHARED, needs_shared
from serving import serve
from tiny_models import write_deepseek

TGI_SCHEMA = SHARED / "reference/tgi-openapi.json"
PROMPT = "The 海 is deep"
CHAT = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 5, "seed": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_deepseek(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def http(folder):
    flags = ("--dtype", "float32", "--max-input-tokens", 100, "--max-total-tokens", 128, "--enable-prefill-logprobs")
    with serve(folder, *flags) as server, http_client(server) as http:
        yield http


def body(**parameters):
    return {"inputs": PROMPT, "parameters": {"max_new_tokens": 12} | parameters}


def test_info_and_health(http):
    info = http.get("/info").json()
    expected = {"router": "text-generation-router", "max_input_tokens": 100, "max_total_tokens": 128}
    expected |= {"dtype": "float32", "quantize": None, "num_shard": 1}
    assert {name: info[name] for name in expected} == expected
    assert info["max_batch_total_tokens"] >= 128
    assert info["backend"]
    for route in ("/health", "/ping", "/"):
        reply = http.get(route)
        assert (reply.status_code, reply.text) == (200, "")


def test_details_describe_the_prompt_and_the_answer(http, folder):
    reply = http.post("/generate", json=body(decoder_input_details=True, top_n_tokens=3))
    details = reply.json()["details"]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = [token["id"] for token in details["tokens"]]
    assert reply.json()["generated_text"] == tokenizer.decode(ids, skip_special_tokens=True)
    assert (details["generated_tokens"], details["seed"]) == (len(ids), None)

    assert "".join(token["text"] for token in details["prefill"]).endswith(PROMPT)
    assert [index for index, token in enumerate(details["prefill"]) if token["logprob"] is None] == [0]
    for token, top in zip(details["tokens"], details["top_tokens"], strict=True):
        assert (top[0]["id"], top[0]["logprob"]) == (token["id"], token["logprob"])
        assert top[0]["logprob"] >= top[1]["logprob"] >= top[2]["logprob"]

    assert int(reply.headers["x-prompt-tokens"]) == len(details["prefill"])
    assert int(reply.headers["x-generated-tokens"]) == len(ids)
    assert int(reply.headers["x-compute-characters"]) == len(PROMPT)
    assert int(reply.headers["x-total-time"]) >= int(reply.headers["x-inference-time"])


def test_a_stream_is_the_whole_answer_in_pieces(http):
    request = body(details=True, do_sample=True, seed=5)
    whole = http.post("/generate", json=request).json()
    reply = http.post("/generate_stream", json=request)
    *earlier, last = stream = list(events(reply))
    assert reply.headers["x-accel-buffering"] == "no"
    assert [event["index"] for event in stream] == list(range(1, len(stream) + 1))
    assert [event["token"]["id"] for event in stream] == [token["id"] for token in whole["details"]["tokens"]]
    assert all(event["generated_text"] is None and event["details"] is None for event in earlier)
    assert (last["generated_text"], last["details"]["seed"]) == (whole["generated_text"], 5)


def test_a_reported_seed_repeats_the_answer(http):
    first = http.post("/generate", json=body(details=True, do_sample=True)).json()
    again = http.post("/generate", json=body(do_sample=True, seed=first["details"]["seed"])).json()
    assert again == {"generated_text": first["generated_text"]}


def test_log_probabilities_come_after_the_filters(http):
    details = http.post("/generate", json=body(details=True, top_k=1, top_n_tokens=3)).json()["details"]
    assert {token["logprob"] for token in details["tokens"]} == {0}
    assert {len(top) for top in details["top_tokens"]} == {1}


def test_the_root_route_returns_the_full_text_in_a_list(http):
    answer = http.post("/generate", json=body()).json()["generated_text"]
    assert http.post("/", json=body()).json() == [{"generated_text": PROMPT + answer}]
    assert http.post("/", json=body(return_full_text=False)).json() == [{"generated_text": answer}]
    assert list(events(http.post("/", json=body() | {"stream": True})))[-1]["generated_text"] == PROMPT + answer


def mean_logprob(sequence):
    return statistics.mean(token["logprob"] for token in sequence["tokens"])


def test_best_of_gives_the_likeliest_and_lists_the_rest(http):
    for _ in range(4):
        reply = http.post("/generate", json=body(best_of=2, do_sample=True, details=True)).json()
        [other] = reply["details"]["best_of_sequences"]
        assert mean_logprob(reply["details"]) >= mean_logprob(other)
        again = http.post("/generate", json=body(do_sample=True, seed=other["seed"])).json()
        assert again["generated_text"] == other["generated_text"] != reply["generated_text"]
    for route, parameters in [("/generate", {"seed": 1}), ("/generate_stream", {})]:
        assert http.post(route, json=body(best_of=2, do_sample=True, **parameters)).status_code == 422


def test_completions_best_of_keeps_the_likelier_choice_and_counts_both(http):
    request = {"prompt": [PROMPT, "a"], "max_tokens": 5, "logprobs": 0, "seed": 3, "ignore_eos": True}
    both, best = (http.post("/v1/completions", json=request | {name: 2}).json() for name in ("n", "best_of"))
    pairs = both["choices"][:2], both["choices"][2:]
    expected = [max(pair, key=lambda choice: sum(choice["logprobs"]["token_logprobs"]))["text"] for pair in pairs]
    assert [(choice["index"], choice["text"]) for choice in best["choices"]] == list(enumerate(expected))
    assert best["usage"]["total_tokens"] == both["usage"]["total_tokens"]


def test_tokenize_gives_byte_offsets_and_ignores_truncate(http, folder):
    tokens = http.post("/tokenize", json=body(truncate=2)).json()
    assert [token["id"] for token in tokens] == AutoTokenizer.from_pretrained(folder).encode(PROMPT)
    spans = [(token["text"], token["start"], token["stop"]) for token in tokens]
    assert (spans[0], spans[5:9]) == (("", 0, 0), [("海", 4, 7)] * 3 + [(" ", 7, 8)])


def test_chat_tokenize_shows_the_prompt(http, folder):
    reply = http.post("/chat_tokenize", json=CHAT).json()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(CHAT["messages"], add_generation_prompt=True, tokenize=False)
    assert reply["templated_text"] == text
    assert [token["id"] for token in reply["tokenize_response"]] == tokenizer.encode(text, add_special_tokens=False)


def test_invocations_takes_three_bodies(http):
    assert http.post("/invocations", json=body()).json() == http.post("/", json=body()).json()
    for route, request in [("chat/completions", CHAT), ("completions", {"prompt": PROMPT, "max_tokens": 5, "seed": 1})]:
        expected = http.post(f"/v1/{route}", json=request).json()["choices"]
        assert http.post("/invocations", json=request).json()["choices"] == expected
    assert http.post("/invocations", json={}).status_code == 422


def test_vertex_samples_by_default_and_honours_every_parameter(http):
    asked = [{"top_k": 1, "return_full_text": True}, {"do_sample": False}]
    reply = http.post("/vertex", json={"instances": [body(seed=4), *(body(**one) for one in asked), CHAT]})
    assert reply.json()["predictions"] == [
        http.post("/generate", json=body(seed=4, do_sample=True)).json()["generated_text"],
        *(http.post("/generate", json=body(**one)).json()["generated_text"] for one in asked),
        http.post("/v1/chat/completions", json=CHAT).json()["choices"][0]["message"]["content"],
    ]
    assert http.post("/vertex", json={"instances": []}).status_code == 422


def test_length_errors_are_worded_as_tgis(http):
    def generate(tokens, new):
        parameters = {"truncate": tokens, "max_new_tokens": new}
        return http.post("/generate", json={"inputs": "a" * 500, "parameters": parameters})

    def error(tokens, new):
        reply = generate(tokens, new)
        assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
        return reply.json()["error"].removeprefix("Input validation error: ")

    total = "`inputs` tokens + `max_new_tokens` must be <= 128. Given: 100 `inputs` tokens and 29 `max_new_tokens`"
    assert error(100, 29) == total
    assert error(None, None) == "`inputs` must have less than 100 tokens. Given: 501"
    assert generate(100, 28).headers["x-prompt-tokens"] == "100"


def with_nullable(schema):
    """Translates OpenAPI 3.0's `nullable` into JSON Schema."""
    if isinstance(schema, dict) and schema.pop("nullable", False):
        return {"anyOf": [schema, {"type": "null"}]}
    return schema


@needs_shared
def test_replies_fit_tgis_schema(http):
    document = json.loads(TGI_SCHEMA.read_text(), object_hook=with_nullable)
    best_of = http.post("/generate", json=body(best_of=2, do_sample=True, details=True)).json()
    for name, replies in {
        "Info": [http.get("/info").json()],
        "GenerateResponse": [http.post("/generate", json=body(decoder_input_details=True, top_n_tokens=2)).json()],
        "BestOfSequence": best_of["details"]["best_of_sequences"],
        "TokenizeResponse": [http.post("/tokenize", json=body()).json()],
        "ChatTokenizeResponse": [http.post("/chat_tokenize", json=CHAT).json()],
        "StreamResponse": events(http.post("/generate_stream", json=body(details=True, top_n_tokens=2))),
        "ErrorResponse": [http.post("/generate", json={}).json()],
    }.items():
        for reply in replies:
            jsonschema.validate(reply, {"$ref": f"#/components/schemas/{name}", "components": document["components"]})
