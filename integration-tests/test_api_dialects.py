"""A scripted model's reasoning, text and tool calls, through OpenAI's chat and Responses APIs and Anthropic's API."""

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from api_client import events
from chat_families import CALLS, FAMILIES, TOOLS
from scripted_shard import FAILURE, scripted_model, write_tokenizer

QUESTION = {"role": "user", "content": "Dive!"}
REASONING = "<think>\nIt is 深.\n</think>"
ANSWER = f"{REASONING}\n\nDown we go.\n{FAMILIES['qwen'].write(CALLS)}</s>"
FUNCTIONS = [tool["function"] for tool in TOOLS]

CHAT = {"model": "tgi", "messages": [{"role": "system", "content": "Be brave."}, QUESTION], "tools": TOOLS}
BARE = {"messages": [QUESTION], "tools": []}
RESPONSES = {
    "model": "tgi",
    "instructions": "Be brave.",
    "input": [QUESTION],
    "tools": [{"type": "function"} | function for function in FUNCTIONS],
}
MESSAGES = {
    "model": "tgi",
    "system": [{"type": "text", "text": "Be brave."}],
    "messages": [QUESTION],
    "tools": [{key.replace("parameters", "input_schema"): function[key] for key in function} for function in FUNCTIONS],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted_model(FAMILIES["qwen"].save(tmp_path_factory.mktemp("model"), "special")) as model:
        yield model


def chat(model, **options):
    return model.openai.chat.completions.create(**CHAT | {"max_tokens": 1000} | options)


def second_prompt(model):
    """Runs a tool loop through chat completions, and returns the prompt of its second request."""
    message = chat(model).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Done"} for call in message.tool_calls]
    chat(model, messages=[*CHAT["messages"], message, *results])
    assert "It is 深.|Down we go." in model.prompt
    return model.prompt


def named_events(reply, type_):
    """Parses a stream's events as the client's own types, and checks that each SSE event name equals its type."""
    names = [line.removeprefix("event: ") for line in reply.text.splitlines() if line.startswith("event: ")]
    parsed = TypeAdapter(list[type_]).validate_python(events(reply))
    assert [event.type for event in parsed] == names
    return parsed


def test_chat_splits_reasoning_from_content(model):
    model.says(ANSWER)
    with model.openai.chat.completions.stream(**CHAT, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for completion in (chat(model), streamed):
        message = completion.choices[0].message
        assert (message.reasoning_content, message.reasoning, message.content) == (
            "It is 深.",
            "It is 深.",
            "Down we go.",
        )
        assert completion.usage.completion_tokens_details.reasoning_tokens == len(model.tokenizer.encode(REASONING).ids)


def test_a_response_whole_and_streamed(model):
    model.says(ANSWER)
    whole = Response.model_validate(model.http.post("/v1/responses", json=RESPONSES).json())
    with model.openai.responses.stream(**RESPONSES) as stream:
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        reasoning, _, *calls = response.output
        assert (response.status, response.output_text) == ("completed", "Down we go.")
        assert reasoning.content[0].text == "It is 深."
        assert [(call.name, call.arguments) for call in calls] == [
            ("dive", '{"sea": "東海", "metres": 30}'),
            ("dive_home", "{}"),
        ]
        assert response.usage.output_tokens == len(model.shard.script)
        assert len({*(item.id for item in response.output), *(call.call_id for call in calls)}) == 6

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Done"} for call in calls]
    model.openai.responses.create(**RESPONSES | {"input": [QUESTION, *streamed.output, *results]})
    assert model.prompt == second_prompt(model)


def test_a_responses_events_build_its_items(model):
    model.says(ANSWER)
    stream = named_events(model.http.post("/v1/responses", json=RESPONSES | {"stream": True}), ResponseStreamEvent)
    assert [event.sequence_number for event in stream] == list(range(len(stream)))
    items = stream[-1].response.output
    assert [event.item for event in stream if event.type == "response.output_item.done"] == items
    for index, (item, subject) in enumerate(zip(items, ["reasoning_text", "output_text", None, None], strict=True)):
        own = [event for event in stream if getattr(event, "output_index", None) == index]
        stages = [f"{subject or 'function_call_arguments'}.{stage}" for stage in ("delta", "done")]
        stages = ["content_part.added", *stages, "content_part.done"] if subject else stages
        expected = [f"response.{stage}" for stage in ("output_item.added", *stages, "output_item.done")]
        assert list(dict.fromkeys(event.type for event in own)) == expected
        text = item.content[0].text if subject else item.arguments
        assert "".join(getattr(event, "delta", "") for event in own) == text


def test_a_message_whole_and_streamed(model):
    model.says(ANSWER)
    request = MESSAGES | {"max_tokens": 1000}
    whole = Message.model_validate(model.http.post("/v1/messages", json=request).json(), strict=True)
    named_events(model.http.post("/v1/messages", json=request | {"stream": True}), RawMessageStreamEvent)
    with model.anthropic.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    prompt_tokens = len(model.shard.admitted[-1].token_ids)
    assert model.anthropic.messages.count_tokens(**MESSAGES).input_tokens == prompt_tokens
    for message in (whole, streamed):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("It is 深.", "Down we go.", "tool_use")
        assert thinking.signature
        assert [(call.name, call.input) for call in calls] == CALLS
        usage = message.usage
        assert usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens == prompt_tokens
        assert usage.output_tokens == len(model.shard.script)
        assert usage.output_tokens_details.thinking_tokens == len(model.tokenizer.encode(REASONING).ids)

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Done"} for call in calls]
    turns = [QUESTION, {"role": "assistant", "content": streamed.content}, {"role": "user", "content": results}]
    model.anthropic.messages.create(**request | {"messages": turns})
    assert model.prompt == second_prompt(model)


def test_each_dialect_says_how_an_answer_ended(model):
    model.says("1 2 3<mark></s>")
    for options, expected in [
        ({}, ("1 2 3", "end_turn", None)),
        ({"max_tokens": 3}, ("1 2", "max_tokens", None)),
        ({"stop_sequences": ["4", "1"]}, ("", "stop_sequence", "1")),
        ({"stop_sequences": ["4", "<mark>"]}, ("1 2 3", "stop_sequence", "<mark>")),
    ]:
        with model.anthropic.messages.stream(**MESSAGES | {"max_tokens": 100} | options) as stream:
            message = stream.get_final_message()
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected
    *_, last = model.openai.responses.create(**RESPONSES, max_output_tokens=3, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert (last.response.output_text, last.response.output[0].status) == ("1 2", "incomplete")


def test_a_failure_ends_each_dialects_stream(model):
    model.shard.script = [70, FAILURE]
    *_, last = model.openai.responses.create(**RESPONSES, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
    *_, last = events(model.http.post("/v1/messages", json=MESSAGES | {"max_tokens": 9, "stream": True}))
    assert (last["type"], last["error"]["type"]) == ("error", "api_error")


def test_every_dialect_makes_the_same_grammars(model):
    model.says("</s>")
    schema = FUNCTIONS[0]["parameters"]
    flat = {"type": "json_schema", "name": "dive", "schema": schema, "strict": True}
    for spellings in [
        [{"tool_choice": "required"}, {"tool_choice": "required"}, {"tool_choice": {"type": "any"}}],
        [{"tool_choice": choice} for choice in ("dive", *({"type": t, "name": "dive"} for t in ("function", "tool")))],
        [*[{"parallel_tool_calls": False}] * 2, {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}],
        [
            {"response_format": {"type": "json_schema", "json_schema": flat}},
            {"text": {"format": flat}},
            {"output_config": {"format": flat}},
        ],
    ]:
        bodies = {"chat/completions": CHAT, "responses": RESPONSES, "messages": MESSAGES | {"max_tokens": 9}}
        for (route, body), options in zip(bodies.items(), spellings, strict=True):
            model.http.post(f"/v1/{route}", json=body | options).raise_for_status()
        [grammar] = {admission.sampling.grammar for admission in model.shard.admitted[-3:]}
        assert grammar


def test_a_grammar_leaves_room_for_reasoning_unless_it_is_off(model):
    model.says("</s>")
    options = {"tools": [], "response_format": {"type": "json_object"}}
    texts = ["{}", "<think>{ no </think>\n\n{}", "<think>{}", "<think></think>no"]
    chat(model, **options)
    assert list(map(model.allows, texts)) == [True, True, False, False]
    chat(model, **options, reasoning_effort="none")
    assert list(map(model.allows, texts)) == [True, False, False, False]


@pytest.mark.parametrize("markers_are", ["added", "text"])
def test_a_template_that_opens_reasoning_itself(tmp_path, markers_are):
    with scripted_model(FAMILIES["deepseek-v3.1"].save(tmp_path, markers_are)) as model:
        model.says("Hm.</think>42</s>")
        for switch in [
            {"thinking": {"type": "enabled"}},
            {"thinking": {"type": "between_tools", "budget_tokens": -1}},
            {"reasoning_effort": "low"},
            {"reasoning_effort": "ultra"},
            {"chat_template_kwargs": {"thinking": True}},
            {"chat_template_kwargs": {"enable_thinking": True}},
        ]:
            digits = {"type": "regex", "value": r"^\d+$"}
            message = chat(model, tools=[], response_format=digits, extra_body=switch).choices[0].message
            assert (message.reasoning_content, message.content) == ("Hm.", "42")
            assert list(map(model.allows, ["Hm.</think>42", "42", "</think>a</think>42"])) == [True, False, False]
        for switch in [{}, {"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}]:
            assert chat(model, extra_body=switch).choices[0].message.reasoning_content is None
            assert model.prompt.endswith("assistant: </think>")
        reply = model.http.post(
            "/v1/chat/completions", json=CHAT | {"thinking": {"type": "enabled", "budget_tokens": 3}}
        )
        if markers_are == "text":
            assert reply.json()["error"]["param"] == "thinking.budget_tokens"
        else:
            assert list(map(model.allows, ["Hm.</think>42", "Hmm.</think>42"])) == [True, False]


def test_reasoning_can_be_turned_off_where_the_template_has_no_switch(tmp_path):
    write_tokenizer(tmp_path, chat_template="{{ messages[-1].content }}<think>\n{{ '' }}")
    with scripted_model(tmp_path) as model:
        model.says("Yes</s>")
        assert chat(model, **BARE).choices[0].message.reasoning_content == "Yes"
        assert chat(model, **BARE, reasoning_effort="none").choices[0].message.content == "Yes"
        assert model.prompt == "Dive!<think>\n\n</think>\n\n"


def test_reasoning_can_be_turned_off_where_the_model_opens_it_and_the_template_has_no_switch(tmp_path):
    write_tokenizer(tmp_path, added=["<think>"], chat_template="{{ messages[-1].content.split('</think>')[-1] }}")
    with scripted_model(tmp_path) as model:
        model.says("Yes</s>")
        for effort, prompt in [("low", "Dive!"), ("none", "Dive!<think>\n</think>\n\n")]:
            assert chat(model, **BARE, reasoning_effort=effort).choices[0].message.content == "Yes"
            assert model.prompt == prompt


def test_a_budget_bounds_reasoning_and_nothing_else(model):
    model.says("</s>")
    request = MESSAGES | {"max_tokens": 99, "thinking": {"type": "enabled", "budget_tokens": 5}}
    model.anthropic.messages.create(**request)
    calls = FAMILIES["qwen"].write(CALLS)
    assert all(map(model.allows, ["", "No reasoning.", calls, f"<think>12345</think>\n\nDown <think>.{calls}"]))
    assert not model.allows("<think>123456</think>")
    model.anthropic.messages.create(**request, tool_choice={"type": "any"})
    texts = [f"<think>12345</think>{calls}", f"<think>123456</think>{calls}", "<think>1</think>No."]
    assert list(map(model.allows, texts)) == [True, False, False]
