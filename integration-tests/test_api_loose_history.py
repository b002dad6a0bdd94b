"""A history that a client wrote loosely gives the same prompt as its tidy form, since a refusal would be for good."""

import base64
import json
import random

import pytest

from chat_families import FAMILIES
from scripted_shard import scripted_model

CHAT, RESPONSES, MESSAGES = ROUTES = ["chat/completions", "responses", "messages"]
QUESTION = {"role": "user", "content": "Dive!"}
ANSWER = {"role": "assistant", "content": "Down."}
FUNCTION = {"name": "run", "arguments": '{"step": 1}'}
TOOLS = {
    CHAT: [{"function": {"name": "run"}}],
    RESPONSES: [{"type": "function", "name": "run"}],
    MESSAGES: [{"name": "run"}],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted_model(FAMILIES["qwen"].save(tmp_path_factory.mktemp("model")), "--max-total-tokens=2000") as model:
        model.says("</s>")
        yield model


def post(model, route, turns, **fields):
    body = {"input": turns} if route == RESPONSES else {"messages": turns, "max_tokens": 9}
    return model.http.post(f"/v1/{route}", json=body | fields)


def prompt(model, route, turns, **fields):
    reply = post(model, route, turns, **fields)
    assert reply.status_code == 200, reply.text
    return model.prompt


def tool_use(route, result, call_id="1"):
    """Returns a call and its result in the route's dialect."""
    if route == CHAT:
        call = {"role": "assistant", "tool_calls": [{"id": call_id, "function": FUNCTION}]}
        return [call, {"role": "tool", "tool_call_id": call_id, "content": result}]
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": call_id} | FUNCTION
        return [call, {"type": "function_call_output", "call_id": call_id, "output": result}]
    call = {"type": "tool_use", "id": call_id, "name": "run", "input": {"step": 1}}
    output = {"type": "tool_result", "tool_use_id": call_id, "content": result}
    return [ANSWER | {"content": [call]}, QUESTION | {"content": [output]}]


@pytest.mark.parametrize("route", ROUTES)
def test_a_result_that_is_data_becomes_its_json(model, route):
    for data in ({"type": "sea", "名": [1]}, 20, False, [1, 2], [{"text": "Wet", "score": 1}]):
        expected = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
        assert f"result: {expected}</s>" in prompt(model, route, [QUESTION, *tool_use(route, data)])


@pytest.mark.parametrize("route", ROUTES)
def test_content_may_be_null_or_a_lone_part_or_strings(model, route):
    part = {"type": "text", "text": "A"}
    for loose, tidy in [(None, ""), ([part | {"text": None}], ""), (part, "A"), ([part, "B"], "A\n\nB")]:
        loose_turns, tidy_turns = (
            [QUESTION | {"content": content}, ANSWER | {"content": content}, QUESTION, *tool_use(route, content)]
            for content in (loose, tidy)
        )
        assert prompt(model, route, loose_turns) == prompt(model, route, tidy_turns)
    assert "content` is required" in post(model, route, [{"role": "user"}]).text


@pytest.mark.parametrize("route", ROUTES)
def test_calls_and_results_need_no_ids(model, route):
    expected = prompt(model, route, [QUESTION, *tool_use(route, "Done")])
    assert prompt(model, route, [QUESTION, *tool_use(route, "Done", call_id=None)]) == expected


def test_chats_older_fields_reach_the_prompt(model):
    older = [{"role": "assistant", "function_call": FUNCTION}, {"role": "function", "name": "run", "content": "Done"}]
    assert prompt(model, CHAT, [QUESTION, *older]) == prompt(model, CHAT, [QUESTION, *tool_use(CHAT, "Done")])
    assert "assistant: No.</s>" in prompt(model, CHAT, [QUESTION, {"role": "assistant", "refusal": "No."}, QUESTION])
    nameless = {"role": "assistant", "tool_calls": [{"function": FUNCTION | {"name": None}}]}
    assert FUNCTION["arguments"] in prompt(model, CHAT, [QUESTION, nameless, QUESTION])


@pytest.mark.parametrize("route", ROUTES)
def test_an_image_in_an_agents_first_message_becomes_a_note(model, route):
    turns = [QUESTION | {"content": [{"type": "image"}, {"type": "text", "text": "Look"}]}]
    assert "[Unsupported Image]\n\nLook" in prompt(model, route, turns, tools=TOOLS[route])


def test_parameters_may_be_json_text_or_stand_for_any(model):
    def with_parameters(parameters):
        return prompt(model, CHAT, [QUESTION], tools=[{"function": {"name": "run", "parameters": parameters}}])

    assert with_parameters('{"type": "object"}') == with_parameters({"type": "object"})
    assert with_parameters([]) == with_parameters(True) == with_parameters({})


def test_a_function_in_openais_form_is_not_taken_for_a_server_tool(model):
    assert "`tools[0]`" in post(model, MESSAGES, [QUESTION], tools=[{"type": "function"} | TOOLS[CHAT][0]]).text


@pytest.mark.parametrize(
    ("route", "loose", "tidy"),
    [
        (MESSAGES, {"thinking": {"type": "disabled", "budget_tokens": 0}}, {"thinking": {"type": "disabled"}}),
        (CHAT, {"reasoning": {"max_tokens": 0}}, {"thinking": {"type": "disabled"}}),
        (CHAT, {"tools": TOOLS[CHAT], "tool_choice": "None", "best_of": "1", "echo": 0}, {}),
        (RESPONSES, {"background": "false", "top_logprobs": 0.0, "previous_response_id": ""}, {}),
    ],
)
def test_a_setting_that_is_off_may_be_spelled_loosely(model, route, loose, tidy):
    assert prompt(model, route, [QUESTION], **loose) == prompt(model, route, [QUESTION], **tidy)


def test_clearing_keeps_the_last_results_of_a_huge_history_whose_ids_repeat(model):
    results = ["~" * 300_000, "~" * 300_000, "First", "Second", "Third"]
    turns = [QUESTION, *(turn for result in results for turn in tool_use(MESSAGES, result))]
    cleared = prompt(model, MESSAGES, turns, context_management={"edits": [{"type": "clear_tool_uses_20250919"}]})
    assert [result in cleared for result in results] == [False, False, True, True, True]


def test_a_large_image_is_dropped_however_its_base64_is_escaped(model):
    data = base64.encodebytes(b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(2_000_000)).decode()
    turns = [QUESTION, *tool_use(MESSAGES, [{"type": "image", "source": {"data": data}}])]
    body = json.dumps({"messages": turns, "max_tokens": 9}, separators=(", ", " : ")).replace("+", r"\u002B")
    model.http.post("/v1/messages", content=body, headers={"content-type": "application/json"}).raise_for_status()
    assert "result: [Unsupported Image]" in model.prompt
