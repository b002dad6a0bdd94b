"""A full context is reported in the words by which each dialect's agents know to compact, and models state its size."""

import re

import anthropic
import openai
import pytest

from api_client import events
from chat_families import FAMILIES
from scripted_shard import scripted_model

MAX_INPUT, MAX_TOTAL, PAYLOAD_LIMIT = 3500, 4000, 300_000
# The scripted model has a token for each byte. A text of this length is refused before all of it is tokenised.
FAR_TOO_LONG = 200_000
OPENAI_ROUTES = ["/v1/chat/completions", "/v1/completions", "/v1/responses"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = FAMILIES["qwen"].save(tmp_path_factory.mktemp("model"))
    flags = [f"--max-input-tokens={MAX_INPUT}", f"--max-total-tokens={MAX_TOTAL}", f"--payload-limit={PAYLOAD_LIMIT}"]
    with scripted_model(folder, *flags) as model:
        model.says("Yes</s>")
        yield model


def ask(model, route, length, max_tokens=32_000, **options):
    text = "x" * length
    body = {
        "/v1/completions": {"prompt": text, "max_tokens": max_tokens},
        "/v1/responses": {"input": text, "max_output_tokens": max_tokens},
    }.get(route, {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens})
    return model.http.post(route, json=body | {"stream": True}, **options)


@pytest.mark.parametrize("route", [*OPENAI_ROUTES, "/v1/messages"])
def test_an_agents_large_token_limit_is_served_while_there_is_room(model, route):
    assert "error" not in {event.get("type") for event in events(ask(model, route, 2800)) if event != "[DONE]"}


@pytest.mark.parametrize("length", [3600, 5000, FAR_TOO_LONG])
@pytest.mark.parametrize("max_tokens", [1, 32_000])
def test_messages_says_that_the_prompt_is_too_long(model, length, max_tokens):
    reply = ask(model, "/v1/messages", length, max_tokens)
    error = reply.json()["error"]
    assert (reply.status_code, error["type"]) == (400, "invalid_request_error")
    given, limit = re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"]).groups()
    assert (int(given), int(limit)) == (pytest.approx(length, rel=0.02), MAX_INPUT)


def test_messages_names_the_sum_when_the_answer_has_too_little_room(model):
    messages = [{"role": "user", "content": "x" * 3200}]
    count = model.anthropic.messages.count_tokens(model="x", messages=messages).input_tokens
    with pytest.raises(anthropic.BadRequestError) as raised:
        model.anthropic.messages.create(model="x", messages=messages, max_tokens=900)
    assert f"prompt is too long: {count} tokens > 3100 maximum" in raised.value.message
    assert f"input length and `max_tokens` exceed context limit: {count} + 900 > 4000" in raised.value.message


def test_messages_does_not_blame_the_prompt_if_none_would_be_short_enough(tmp_path):
    with scripted_model(FAMILIES["qwen"].save(tmp_path), "--max-total-tokens=512") as small:
        message = ask(small, "/v1/messages", 1).json()["error"]["message"]
    assert message.startswith("input length and `max_tokens` exceed context limit: ")


@pytest.mark.parametrize("route", OPENAI_ROUTES)
@pytest.mark.parametrize(("length", "limit"), [(3200, MAX_TOTAL), (3600, MAX_INPUT), (FAR_TOO_LONG, MAX_INPUT)])
def test_openai_names_the_maximum_context_length(model, route, length, limit):
    reply = ask(model, route, length)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"]) == (400, "context_length_exceeded")
    assert error["message"].startswith(f"This model's maximum context length is {limit} tokens. However, ")


def test_a_body_over_the_payload_limit_also_asks_for_a_shorter_conversation(model):
    chat, messages = (ask(model, route, PAYLOAD_LIMIT) for route in ("/v1/chat/completions", "/v1/messages"))
    assert (chat.status_code, chat.json()["error"]["code"]) == (413, "context_length_exceeded")
    assert "maximum context length" in chat.text
    assert (messages.status_code, messages.json()["error"]["type"]) == (413, "request_too_large")
    assert "prompt is too long" in messages.text


@pytest.mark.parametrize("length", [3200, 3600, FAR_TOO_LONG, PAYLOAD_LIMIT])
def test_a_responses_client_that_accepts_only_events_gets_a_failed_response(model, length):
    *_, last = events(ask(model, "/v1/responses", length, headers={"Accept": "text/event-stream"}))
    assert (last["type"], last["response"]["status"]) == ("response.failed", "failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    model.router.wait_for_log("Refused")


def test_any_other_refusal_of_such_a_client_keeps_its_status(model):
    assert ask(model, "/v1/responses", 1, max_tokens=0, headers={"Accept": "text/event-stream"}).status_code == 400


def test_the_model_fits_both_clients_types_and_states_its_limits(model):
    [listed] = model.http.get("/v1/models").json()["data"]
    assert listed == model.http.get("/v1/models/any/name").json()
    assert openai.types.Model.model_validate(listed).max_model_len == MAX_TOTAL
    assert anthropic.types.ModelInfo.model_validate(listed).max_input_tokens == MAX_INPUT
    assert [info.display_name for info in model.anthropic.models.list()] == ["scripted"]
