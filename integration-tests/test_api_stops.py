"""In every chat dialect, stop strings apply to the answer's text, and not to reasoning, tool calls or their markup."""

import json

import pytest

from chat_families import CALLS, FAMILIES, TOOLS
from scripted_shard import scripted_model

FAMILY = FAMILIES["qwen"]
QUESTION = [{"role": "user", "content": "How deep?"}]
CALL = FAMILY.write(CALLS[:1])
ARGUMENTS = CALLS[0][1]
DIVE = TOOLS[0]["function"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted_model(FAMILY.save(tmp_path_factory.mktemp("model"))) as model:
        yield model


def chat(model, stop, is_streaming):
    request = {"model": "x", "messages": QUESTION, "tools": TOOLS, "stop": stop}
    if is_streaming:
        chunks = model.openai.chat.completions.create(**request, stream=True)
        parts = [chunk.choices[0].delta for chunk in chunks]
    else:
        parts = [model.openai.chat.completions.create(**request).choices[0].message]
    arguments = "".join(call.function.arguments for part in parts for call in part.tool_calls or ())
    texts = ["".join(getattr(part, name) or "" for part in parts) for name in ("reasoning", "content")]
    return *texts, [json.loads(arguments)] if arguments else []


def messages(model, stop, is_streaming):
    tools = [{"name": DIVE["name"], "input_schema": DIVE["parameters"]}]
    request = {"model": "x", "messages": QUESTION, "tools": tools, "stop_sequences": stop, "max_tokens": 500}
    if is_streaming:
        with model.anthropic.messages.stream(**request) as stream:
            blocks = stream.get_final_message().content
    else:
        blocks = model.anthropic.messages.create(**request).content
    texts = ["".join(getattr(block, kind) for block in blocks if block.type == kind) for kind in ("thinking", "text")]
    return *texts, [block.input for block in blocks if block.type == "tool_use"]


def responses(model, stop, is_streaming):
    request = {"model": "x", "input": QUESTION, "tools": [{"type": "function", **DIVE}], "extra_body": {"stop": stop}}
    if is_streaming:
        *_, last = model.openai.responses.create(**request, stream=True)
        response = last.response
    else:
        response = model.openai.responses.create(**request)
    reasoning = "".join(item.content[0].text for item in response.output if item.type == "reasoning")
    calls = [json.loads(item.arguments) for item in response.output if item.type == "function_call"]
    return reasoning, response.output_text, calls


@pytest.mark.parametrize("is_streaming", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("dialect", [chat, messages, responses])
@pytest.mark.parametrize(
    ("said", "stop", "expected"),
    [
        ("<think>a END b</think>c END d", "END", ("a END b", "c ", [])),
        ("<think>\na\n\nb\n</think>\n\nc\n\nd", "\n", ("a\n\nb", "c", [])),
        ("<think>a EN</think>D b EN", "END", ("a EN", "D b EN", [])),
        ("<think>a</think>b", "</think>", ("a", "", [])),
        (f"Look.\n\n{CALL}", "\n", ("", "Look.", [ARGUMENTS])),
        (f"me{CALL}tres", "metres", ("", "metres", [ARGUMENTS])),
        (f"a END {CALL}", "END", ("", "a ", [])),
        (f"{CALL}a END b", "END", ("", "a ", [ARGUMENTS])),
    ],
)
def test_a_stop_string_cuts_only_the_answers_text(model, dialect, is_streaming, said, stop, expected):
    model.says(said + "</s>")
    assert dialect(model, [stop], is_streaming) == expected


def test_the_generation_ends_at_the_stop_string_which_is_reported(model):
    # This script never ends by itself.
    model.says("<think>B</think>aB")
    message = model.anthropic.messages.create(model="x", messages=QUESTION, stop_sequences=["A", "B"], max_tokens=500)
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "B")
    assert message.usage.output_tokens == len(model.shard.script)


def test_min_tokens_and_a_kept_stop_string_hold_for_each_choice(model):
    model.says("<think>.</think>a.b.c.")
    settings = {"min_tokens": 5, "include_stop_str_in_output": True}
    reply = model.openai.chat.completions.create(model="x", messages=QUESTION, stop=".", n=2, extra_body=settings)
    assert [(choice.message.content, choice.finish_reason) for choice in reply.choices] == [("a.b.", "stop")] * 2


def test_raw_text_is_cut_anywhere(model):
    model.says("<think>a END b</think>c</s>")
    assert model.openai.completions.create(model="x", prompt="x", stop="END").choices[0].text == "<think>a "
    instances = [{"messages": QUESTION, "stop": "END"}]
    assert model.http.post("/vertex", json={"instances": instances}).json() == {"predictions": ["<think>a "]}
