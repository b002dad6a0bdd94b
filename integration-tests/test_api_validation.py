"""Bad requests are refused by name, extreme ones are served, and neither changes anyone else's answer."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest
from tokenizers import Tokenizer

from api_client import http_client
from serving import TIMEOUT, serve
from tiny_models import write_llama

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
VALID = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 3},
    RESPONSES: {"input": "Hi", "max_output_tokens": 3},
}
TOOL = {"type": "function", "function": {"name": "dive"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    """Yields a client. Meanwhile a background thread repeats one request, whose answer must never change."""
    folder = write_llama(tmp_path_factory.mktemp("model"))
    # There are enough of these tokens that the last one's id is beyond the model's vocabulary.
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<extra_{index}>" for index in range(1000)])
    tokenizer.save(str(folder / "tokenizer.json"))
    with serve(folder, "--dtype", "float32") as server, http_client(server) as http, ThreadPoolExecutor() as pool:
        question = {"prompt": "The sea", "max_tokens": 40, "seed": 1, "ignore_eos": True}
        expected = http.post(COMPLETIONS, json=question).json()["choices"]
        done = threading.Event()

        def bystander():
            while not done.is_set():
                assert http.post(COMPLETIONS, json=question).json()["choices"] == expected

        watching = pool.submit(bystander)
        yield http
        done.set()
        watching.result()


def generate(http, **parameters):
    return http.post("/generate", json={"inputs": "Hi", "parameters": {"max_new_tokens": 3} | parameters})


def tool(parameters, name="dive", **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def short(value):
    """Returns a short test id for a parameter that may be huge."""
    return str(value)[:30]


def assert_refused(reply, parameter):
    assert reply.status_code == 400, reply.text
    error = reply.json()["error"]
    assert (error["type"], error["param"]) == ("invalid_request_error", parameter)
    assert parameter in error["message"]
    assert len(error["message"]) < 400


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", -1),
        ("temperature", 1e300),
        ("temperature", "hot" * 1000),
        ("top_p", 1.01),
        ("top_k", -2),
        ("min_p", -1e-300),
        ("repetition_penalty", 1e-300),
        ("frequency_penalty", 2.5),
        ("presence_penalty", -1e39),
        ("logit_bias", {"1000000": 1}),
        ("logit_bias", {"sea": 1}),
        ("logit_bias", {"1": 1e39}),
        ("max_tokens", -2),
        ("max_tokens", 10**30),
        ("n", 0),
        ("n", 10**6),
        ("seed", 0.5),
        ("stop", ""),
        ("stop", [1]),
        ("stop", ["a"] * 33),
        ("stop_token_ids", [2**32 - 1]),
        ("stream", "yes"),
        ("model", "m" * 2000),
        ("functions", [{"name": "dive"}]),
        ("guided_regex", "(a"),
        ("bad_words", [""]),
        ("bad_words", ["sea"] * 1025),
        ("allowed_token_ids", []),
        ("allowed_token_ids", [10**6]),
        ("truncate_prompt_tokens", 0),
        ("tool_choice", "required"),
        ("response_format", {"type": "json_schema"}),
        ("response_format", {"type": "json_object", "value": {"type": "sea"}}),
        ("response_format", {"type": "json", "value": '{"type": '}),
        ("response_format", {"type": "json", "value": {"$ref": "#/$defs/missing"}}),
        ("response_format", {"type": "json", "value": {"type": "array", "uniqueItems": True}}),
        ("response_format", {"type": "json", "value": {"enum": ["sea" * 200_000]}}),
        ("response_format", {"type": "regex", "value": "(a"}),
        ("response_format", {"type": "regex", "value": "a\\"}),
        ("reasoning_effort", "utmost"),
        ("min_tokens", 4),
        ("best_of", 3),
    ],
    ids=short,
)
def test_openai_refuses_a_field_by_name(http, route, field, value):
    assert_refused(http.post(route, json=VALID[route] | {field: value}), field)


@pytest.mark.parametrize(
    ("route", "fields", "parameter"),
    [
        *((COMPLETIONS, {"prompt": bad}, "prompt") for bad in ("", [], [[]], [-1], [10**6], ["a"] * 65, 7, None)),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"tools": [TOOL]}, "tools"),
        (COMPLETIONS, {"best_of": 2, "stream": True}, "best_of"),
        (COMPLETIONS, {"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        (CHAT, {"tools": [TOOL] * 1025}, "tools"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].type"),
        (CHAT, {"tools": [TOOL, {"function": {"name": 'a"b'}}]}, "tools[1]"),
        (CHAT, {"tools": [TOOL], "tool_choice": "fly"}, "tool_choice"),
        (CHAT, {"tools": [tool({"type": "sea"}, strict=True)], "tool_choice": "required"}, "tools"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0]"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"n": 2}, "n"),
        (RESPONSES, {"max_tokens": 2}, "max_tokens"),
        (CHAT, {"echo": True}, "echo"),
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "input[0].type"),
        (RESPONSES, {"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        (RESPONSES, {"truncation": "sometimes"}, "truncation"),
        (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"content": "Hi"}]}, "messages[0]"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
    ],
    ids=short,
)
def test_openai_refuses_a_routes_own_field_by_name(http, route, fields, parameter):
    assert_refused(http.post(route, json=VALID[route] | fields), parameter)


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-300},
        {"temperature": 1e-6, "repetition_penalty": 1e-6},
        {"temperature": 1e6, "repetition_penalty": 1e6},
        {"top_p": 0},
        {"typical_p": 1e-300},
        {"top_k": 2**62, "top_p": 1, "min_p": 1},
        {"top_k": -1, "frequency_penalty": 2, "presence_penalty": -2, "logit_bias": {"0": -100, "5": 100}},
        {"n": 1, "tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "logit_bias": [0.5]},
        dict.fromkeys(["model", "stream", "stream_options", "stop", "seed", "n", "tools", "logprobs", "temperature"]),
        {"user": "ann", "store": False, "metadata": {"a": "b"}, "unheard_of": 1},
    ],
    ids=short,
)
def test_openai_serves_extreme_and_neutral_values(http, route, fields):
    reply = http.post(route, json=VALID[route] | {"ignore_eos": True} | fields)
    assert reply.status_code == 200, reply.text
    assert reply.json()["usage"]["completion_tokens"] == 3


def nested(depth):
    return {"properties": {"a": nested(depth - 1)}, "required": ["a"]} if depth else {"type": "null"}


LONG = {"properties": {"text": {"type": "string", "maxLength": 65536}}}


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 128, "logprobs": True, "top_logprobs": 20},
        {"min_tokens": 3, "logit_bias": {"1": 100}, "stop_token_ids": list(range(200))},
        {"min_tokens": 3, "stop": ["<extra_999>"]},
        {"stop": [f"{index:01024}" for index in range(32)]},
        {"tools": [tool(LONG, f"tool_{index}") for index in range(3)], "tool_choice": "required", "n": 2},
        {"response_format": {"type": "json", "value": nested(50)}, "top_k": 1, "logit_bias": {"1": 100}},
        {"response_format": {"type": "regex", "value": "(a|/|\\d){3,1000}"}, "temperature": 1e6, "min_p": 1},
    ],
    ids=short,
)
def test_chat_serves_the_largest_values(http, fields):
    reply = http.post(CHAT, json=VALID[CHAT] | fields)
    assert reply.status_code == 200, reply.text
    assert len(reply.json()["choices"]) == fields.get("n", 1)


@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        ("max_tokens", None, "max_tokens"),
        ("max_tokens", 0, "max_tokens"),
        ("temperature", -1, "temperature"),
        ("messages", [], "messages"),
        ("messages", [{"role": "user", "content": [{"type": "image"}]}], "messages[0].content"),
        ("tools", [{"name": "dive", "input_schema": "deep"}], "tools[0]"),
        ("tool_choice", {"type": "tool"}, "tool_choice.name"),
        ("messages", [{"role": "assistant", "content": [{"type": "tool_use", "name": "dive"}]}], "messages"),
        ("mcp_servers", [{}], "mcp_servers"),
        ("context_management", {"edits": [{"type": "clear_tool_uses_20250919"}] * 4}, "context_management.edits"),
        ("thinking", {"type": "enabled", "budget_tokens": 0}, "thinking.budget_tokens"),
    ],
    ids=short,
)
def test_anthropic_refuses_a_field_by_name(http, field, value, named):
    reply = http.post("/v1/messages", json=VALID[CHAT] | {field: value})
    assert (reply.status_code, reply.json()["type"]) == (400, "error")
    assert reply.json()["error"]["type"] == "invalid_request_error"
    assert f"`{named}`" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        ("temperature", -0.1),
        ("top_k", 0),
        ("top_p", 0),
        ("typical_p", 2),
        ("repetition_penalty", 0),
        ("frequency_penalty", 3),
        ("max_new_tokens", 0),
        ("max_new_tokens", "many"),
        ("stop", [""]),
        ("truncate", 0),
        ("top_n_tokens", 21),
        ("seed", 0.5),
        ("best_of", 0),
        ("best_of", 2),
        ("grammar", {"type": "regex", "value": "[a"}),
        ("watermark", True),
        ("adapter_id", "other"),
    ],
    ids=short,
)
def test_tgi_refuses_a_parameter_by_name(http, parameter, value):
    reply = generate(http, **{parameter: value})
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    assert reply.json()["error"].startswith("Input validation error: ")
    assert parameter in reply.json()["error"]


def test_tgi_takes_null_for_any_parameter(http):
    names = "adapter_id best_of details do_sample grammar seed stop temperature top_k top_p truncate watermark"
    assert generate(http, **dict.fromkeys(names.split())).json() == generate(http).json()


@pytest.mark.parametrize(
    ("content", "content_type", "statuses"),
    [
        ('{"inputs": ', "application/json", (400, 400)),
        ('{"inputs": "\\ud8"}', "application/json", (400, 400)),
        ("[" * 10_000, "application/json", (400, 400)),
        ('{"a": ' * 200 + "1" + "}" * 200, "application/json", (400, 400)),
        ("[]", "application/json", (422, 400)),
        ("{}", "application/json", (422, 400)),
        ('{"inputs": "", "prompt": ""}', "application/json", (422, 400)),
        (f'{{"inputs": "{"a" * 200_000}", "prompt": "{"a" * 200_000}"}}', "application/json", (422, 400)),
        (" " * 2_000_001, "application/json", (413, 413)),
        ("{}", "text/plain", (415, 415)),
    ],
    ids=short,
)
def test_a_bad_body_gets_the_routes_own_error_shape(http, content, content_type, statuses):
    tgi, openai = (
        http.post(route, content=content, headers={"Content-Type": content_type})
        for route in ("/generate", COMPLETIONS)
    )
    assert (tgi.status_code, openai.status_code) == statuses
    assert tgi.json().keys() == {"error", "error_type"}
    assert openai.json()["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    ("route", "content_type", "status"),
    [
        ("/generate", "application/json", 413),
        ("/generate", "text/plain", 415),
        ("/v1/embeddings", "application/json", 404),
        ("/info", "application/json", 405),
    ],
)
def test_a_refused_body_leaves_its_connection_usable(http, route, content_type, status):
    # This client, unlike httpx, neither hides a broken pipe nor reconnects by itself.
    with closing(HTTPConnection(http.base_url.host, http.base_url.port, timeout=TIMEOUT)) as connection:
        for _ in range(2):
            connection.request("POST", route, b" " * 20_000_000, {"Content-Type": content_type})
            reply = connection.getresponse()
            assert (reply.status, reply.will_close) == (status, False), reply.read()
            reply.read()


def test_a_wrong_route_or_method_is_named(http):
    missing, wrong = http.post("/v1/embeddings", json={}), http.get("/generate")
    assert (missing.status_code, wrong.status_code) == (404, 405)
    assert "/v1/embeddings" in missing.json()["error"]["message"]
    assert "GET /generate" in wrong.json()["error"]
