"""A value with one plain meaning is taken however it is spelled, and an error speaks only of JSON's types."""

import json
import re

import pytest

from api_client import example, operations
from chat_families import FAMILIES
from scripted_shard import scripted_model

CHAT = {"messages": [{"role": "user", "content": "x"}], "max_tokens": 9}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "x"},
    "/v1/responses": {"input": "x"},
    "/v1/messages": CHAT,
    "/generate": {"inputs": "x"},
}
TOKEN_LIMITS = {"/v1/responses": "max_output_tokens", "/generate": "max_new_tokens"}
STOPS = {"/v1/messages": "stop_sequences"}
WRONG_VALUES = [None, True, -7, 0, 0.5, 1e30, 2**63, "?", [], [[None]], {}, {"?": 1}]
RUST_WORDS = re.compile(
    r"\b([uif](8|16|32|64|128)|[ui]size|struct|enum|variant|sequence|map|unit|tuple|nonzero|floating point|serde"
    r"|invalid (type|value|length)|missing field|Option|Vec|Some|None)\b"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted_model(FAMILIES["qwen"].save(tmp_path_factory.mktemp("model"))) as model:
        model.says("abcde</s>")
        yield model


def ask(model, route, **fields):
    """Returns the reply's text and the sampling parameters that the shard got."""
    reply = model.http.post(route, json=BODIES[route] | ({"parameters": fields} if route == "/generate" else fields))
    assert reply.status_code == 200, reply.text
    [answer] = re.findall(r'"(?:text|content|generated_text)":"(a\w*)"', reply.text)
    return answer, model.shard.admitted[-1].sampling


@pytest.mark.parametrize("route", BODIES)
def test_a_token_limit_may_be_any_whole_number_or_minus_one(model, route):
    limit = TOKEN_LIMITS.get(route, "max_tokens")
    answers = [ask(model, route, **{limit: value})[0] for value in (2.0, "2", 1e3, -1, "-1", -1.0)]
    assert answers == ["ab", "ab", "abcde", "abcde", "abcde", "abcde"]


@pytest.mark.parametrize("route", BODIES)
def test_numbers_may_be_floats_or_strings(model, route):
    _, sampling = ask(model, route, top_k=3.0, temperature="0.5", top_p=" 0.25 ")
    assert (sampling.top_k, sampling.temperature, sampling.top_p) == (3, 0.5, 0.25)
    assert ask(model, route, top_k=-1)[1].top_k == 0


@pytest.mark.parametrize("route", BODIES)
def test_a_lone_string_is_a_list_of_one(model, route):
    assert ask(model, route, **{STOPS.get(route, "stop"): "cd"})[0] == ("abcd" if route == "/generate" else "ab")


@pytest.mark.parametrize("route", [route for route in BODIES if route != "/v1/messages"])
def test_a_seed_may_be_signed_or_unsigned(model, route):
    seeds = [ask(model, route, seed=seed, temperature=0.5)[1].seed for seed in (-2, "7", 2**64 - 1)]
    assert seeds == [2**64 - 2, 7, 2**64 - 1]


def test_the_same_holds_inside_lists_and_objects(model):
    fields = {"logit_bias": {"5": "2"}, "stop_token_ids": 1000.0, "min_tokens": "1", "reasoning_effort": "None"}
    _, sampling = ask(model, "/v1/chat/completions", **fields, stream="False", logprobs=0)
    assert (dict(sampling.logit_bias), 1000 in sampling.end_token_ids) == ({5: 2}, True)
    streamed = CHAT | {"stream": "true", "stream_options": {"include_usage": 1}}
    assert '"completion_tokens":6' in model.http.post("/v1/chat/completions", json=streamed).text
    ask(model, "/v1/completions", prompt=[7.0, 8])
    assert model.shard.admitted[-1].token_ids == [7, 8]


def test_completions_takes_chats_switch_for_log_probabilities(model):
    def logprobs(switch):
        return model.openai.completions.create(model="x", prompt="x", logprobs=switch).choices[0].logprobs

    assert (logprobs(False), logprobs(True).tokens[:2]) == (None, ["a", "b"])


def test_a_tools_schema_reaches_the_prompt_as_it_was_sent(model):
    parameters = {"properties": {"depth": {"default": "1", "maximum": 2.0, "enum": "true"}}}
    ask(model, "/v1/chat/completions", tools=[{"function": {"name": "dive", "parameters": parameters}}])
    assert json.dumps(parameters) in model.prompt


@pytest.mark.parametrize("route", BODIES)
def test_half_of_a_surrogate_pair_becomes_the_replacement_character(model, route):
    body = json.dumps(BODIES[route]).replace('"x"', r'"🌊\ud83c\udf0a\ud83c \udf0a \\ud83c"')
    model.http.post(route, content=body, headers={"Content-Type": "application/json"}).raise_for_status()
    assert "🌊🌊\ufffd \ufffd \\ud83c" in model.prompt


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n": 1.5}, "`n` must be an integer, 0 or more. Given: 1.5"),
        ({"min_tokens": 2**40}, "`min_tokens` is too large. Given: 1099511627776"),
        ({"max_tokens": -2}, "`max_tokens` must be a count, or -1 for no limit. Given: -2"),
        ({"temperature": "NaN"}, '`temperature` must be a number. Given: "NaN"'),
        ({"stream": 2}, "`stream` must be true or false. Given: 2"),
        ({"messages": "Hi"}, '`messages` must be a list. Given: "Hi"'),
        ({"messages": None}, "`messages` is required"),
        ({"messages": [{}]}, "`messages[0]` needs `role`"),
        ({"stream_options": [True]}, "`stream_options` must be an object. Given: a list"),
        ({"reasoning_effort": 3}, "`reasoning_effort` must be one of `none`, "),
    ],
)
def test_an_error_says_what_the_field_takes(model, fields, message):
    assert message in model.http.post("/v1/chat/completions", json=CHAT | fields).json()["error"]["message"]


def wrong_values(schema, components, visited=()):
    """Yields values that are wrong for a JSON schema, with the fault at each of its levels in turn."""
    if name := schema.get("$ref", "").rpartition("/")[2]:
        if name not in visited:
            yield from wrong_values(components[name], components, (*visited, name))
        return
    for part in (*schema.get("allOf", ()), *schema.get("oneOf", ()), *schema.get("anyOf", ())):
        yield from wrong_values(part, components, visited)
    yield from WRONG_VALUES
    if isinstance(items := schema.get("items"), dict):
        yield from ([value] for value in wrong_values(items, components, visited))
    for name, field in schema.get("properties", {}).items():
        yield from ({name: value} for value in wrong_values(field, components, visited))


def test_no_error_speaks_of_rusts_types(model):
    components = model.http.get("/api-doc/openapi.json").json()["components"]["schemas"]
    messages = set()
    # Routes share most of their fields, and each wrong value is sent to the first route that has its field.
    sent = set()
    for method, route, operation in operations(model):
        if method != "post":
            continue
        schema = operation["requestBody"]["content"]["application/json"]["schema"]
        for wrong in wrong_values(schema, components):
            if isinstance(wrong, dict) and json.dumps(wrong) not in sent:
                sent.add(json.dumps(wrong))
                reply = model.http.post(route, json=example(operation) | wrong)
                assert reply.status_code in (200, 400, 422), (route, wrong, reply.text)
                if reply.is_error:
                    error = reply.json()["error"]
                    messages.add(error if isinstance(error, str) else error["message"])
    assert len(messages) > 500
    assert [message for message in messages if RUST_WORDS.search(message)] == []
