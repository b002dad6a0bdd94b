"""The router's built-in prompts for DeepSeek-V3.2 and V4, and their tool calls in DeepSeek's markup, DSML."""

import hashlib
import json
import random

import jsonschema
import pytest

from chat_families import CALLS, FAMILIES, TOOLS
from grammar_walks import random_walk
from scripted_shard import scripted_model

V4 = FAMILIES["deepseek-v4"]
THINK, CHAT = ({"thinking": {"type": mode}} for mode in ("enabled", "disabled"))


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


QUESTION = say("user", "Q")
REMINDER = "<system-reminder>\nS\n</system-reminder>"
HISTORY = [say("system", "S"), say("user", "P"), say("assistant", "A", reasoning_content="R"), QUESTION]
PAST_CALLS = [{"id": name, "function": {"name": name, "arguments": json.dumps(arguments)}} for name, arguments in CALLS]
# In this tool loop, the results are not in the order of their calls.
LOOP = [
    QUESTION,
    say("assistant", "A", reasoning_content="R", tool_calls=PAST_CALLS),
    say("tool", "2", tool_call_id="dive_home"),
    say("tool", "1", tool_call_id="dive"),
]


@pytest.fixture(scope="module")
def v3_2(tmp_path_factory):
    with scripted_model(FAMILIES["deepseek-v3.2"].save(tmp_path_factory.mktemp("model"), "text")) as model:
        yield model


@pytest.fixture(scope="module", params=["added", "special"])
def v4(request, tmp_path_factory):
    with scripted_model(V4.save(tmp_path_factory.mktemp("model"), request.param)) as model:
        yield model


def post(model, messages, **options):
    return model.http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1} | options)


def prompt(model, messages, **options):
    """Sends a chat request, and returns its prompt with the role markers shortened to [U] and [A]."""
    reply = post(model, messages, **options)
    assert reply.status_code == 200, reply.text
    return model.prompt.replace("<｜User｜>", "[U]").replace("<｜Assistant｜>", "[A]")


@pytest.mark.parametrize(
    ("messages", "options", "expected"),
    [
        (HISTORY, {}, "<s>S[U]P[A]</think>A</s>[U]Q[A]</think>"),
        (HISTORY, {"reasoning_effort": "max"}, "<s>S[U]P[A]</think>A</s>[U]Q[A]<think>"),
        ([QUESTION], {"chat_template_kwargs": {"enable_thinking": True}}, "<s>[U]Q[A]<think>"),
        ([QUESTION], {"chat_template_kwargs": {"thinking_mode": "thinking"}}, "<s>[U]Q[A]<think>"),
        ([QUESTION], {"reasoning_effort": "none", "chat_template_kwargs": {"thinking": True}}, "<s>[U]Q[A]<think>"),
        ([QUESTION], {"add_generation_prompt": False}, "<s>[U]Q"),
        (HISTORY[:3], THINK, "<s>S[U]P[A]<think>R</think>A"),
        ([say("developer", "D"), QUESTION], THINK, "<s>[U]\n\n# The user's message is: D[A]</think>[U]Q[A]<think>"),
        ([QUESTION, say("system", "S")], THINK, f"<s>[U]Q\n\n{REMINDER}[A]<think>"),
        ([say("system", "R"), *HISTORY[:2]], THINK, "<s>R\n\nS[U]P[A]<think>"),
        (
            LOOP,
            THINK,
            f"<s>[U]Q[A]<think>R</think>A\n\n{FAMILIES['deepseek-v3.2'].write(CALLS)}</s>"
            "\n\n<function_results>\n<result>1</result>\n<result>2</result>\n</function_results>\n\n<think>",
        ),
        (
            [*LOOP, say("system", "S")],
            THINK,
            f"<s>[U]Q[A]<think>R</think>A\n\n{FAMILIES['deepseek-v3.2'].write(CALLS)}</s>\n\n<function_results>"
            f"\n<result>1</result>\n<result>2\n\n{REMINDER}</result>\n</function_results>\n\n<think>",
        ),
    ],
)
def test_prompts_of_v3_2(v3_2, messages, options, expected):
    assert prompt(v3_2, messages, **options) == expected


@pytest.mark.parametrize(
    ("messages", "options", "expected"),
    [
        (HISTORY, {}, "<s>S[U]P[A]</think>A</s>[U]Q[A]</think>"),
        (HISTORY, {"reasoning_effort": "low"}, "<s>S[U]P[A]</think>A</s>[U]Q[A]<think>"),
        (
            HISTORY,
            {"chat_template_kwargs": {"thinking": True, "drop_thinking": False}},
            "<s>S[U]P[A]<think>R</think>A</s>[U]Q[A]<think>",
        ),
        ([QUESTION, say("assistant", "A")], THINK, "<s>[U]Q[A]<think></think>A"),
        ([say("system", "S"), say("assistant", "A"), QUESTION], THINK, "<s>S[A]</think>A</s>[U]Q[A]<think>"),
        ([say("developer", "D"), QUESTION, QUESTION], THINK, "<s>[U]D\n\nQ\n\nQ[A]<think>"),
        ([*HISTORY[1:3], say("system", "S"), QUESTION], CHAT, f"<s>[U]P[A]</think>A</s>[U]{REMINDER}\n\nQ[A]</think>"),
        ([say("latest_reminder", "L"), QUESTION], CHAT, "<s><｜latest_reminder｜>L[U]Q[A]</think>"),
        (
            [*LOOP, QUESTION],
            THINK,
            f"<s>[U]Q[A]</think>A\n\n{V4.write(CALLS)}</s>"
            "[U]<tool_result>1</tool_result>\n\n<tool_result>2</tool_result>\n\nQ[A]<think>",
        ),
        (
            [QUESTION],
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "array"}}}},
            "<s>\n\n## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n"
            '{"type": "array"}[U]Q[A]</think>',
        ),
        (
            [QUESTION],
            {"response_format": {"type": "json_object"}},
            "<s>\n\nYou are a helpful assistant designed to output JSON.\n## Response Format:\n\n"
            "Reply with JSON object ONLY.[U]Q[A]</think>",
        ),
    ],
)
def test_prompts_of_v4(v4, messages, options, expected):
    assert prompt(v4, messages, **options) == expected


def test_the_fixed_text_matches_deepseeks_encoders(v3_2, v4):
    """The expected digests are those of the text that DeepSeek's encoders write between BOS and the user's turn."""

    def digest(model, tools):
        text = prompt(model, [say("system", "S"), QUESTION], tools=tools, reasoning_effort="max")
        return hashlib.sha256(text.removeprefix("<s>").partition("[U]")[0].encode()).hexdigest()[:16]

    assert (digest(v3_2, TOOLS), digest(v4, TOOLS[:1])) == ("1db2fa581480a836", "9808896fa3e50c65")


def test_v4_lists_every_tool_with_the_same_three_keys(v4):
    tool = {"type": "function", "function": {"strict": False, "name": "f"}}
    assert '\n{"name": "f", "description": "", "parameters": {}}\n' in prompt(v4, [QUESTION], tools=[tool])


def test_a_checkpoint_with_a_dspark_head_has_its_own_levels_of_effort(v4, tmp_path):
    def levels(model):
        efforts = [None, "low", "medium", "high", "xhigh", "max"]
        prompts = [prompt(model, [QUESTION], reasoning_effort=effort, **THINK) for effort in efforts]
        return [next((level for level in ("Absolute", "Beyond") if level in text), None) for text in prompts]

    assert levels(v4) == [None, None, None, None, "Absolute", "Absolute"]
    (V4.save(tmp_path) / "config.json").write_text(json.dumps({"model_type": "deepseek_v4", "dspark_block_size": 5}))
    with scripted_model(tmp_path) as later:
        assert levels(later) == [None, None, "Absolute", "Absolute", "Absolute", "Beyond"]


def test_only_v4_keeps_earlier_reasoning_when_tools_are_offered(v3_2, v4):
    assert prompt(v4, HISTORY, tools=TOOLS, **THINK).endswith("[U]P[A]<think>R</think>A</s>[U]Q[A]<think>")
    assert prompt(v3_2, HISTORY, tools=TOOLS, **THINK).endswith("[U]P[A]</think>A</s>[U]Q[A]<think>")


def test_a_message_that_the_prompt_would_omit_is_refused(v3_2):
    for message, field in [(say("latest_reminder", "L"), "role"), (say("system", "S", tools=TOOLS), "tools")]:
        reply = post(v3_2, [QUESTION, message])
        assert (reply.status_code, f"`messages[1].{field}`" in reply.text) == (400, True)


@pytest.mark.parametrize(
    "variable", [{"thinking": "false"}, {"thinking_mode": "on"}, {"drop_thinking": False}, {"reasoning_effort": 9}]
)
def test_a_variable_that_cannot_be_honoured_is_refused(v3_2, variable):
    reply = post(v3_2, [QUESTION], chat_template_kwargs=variable)
    assert (reply.status_code, f"`chat_template_kwargs.{next(iter(variable))}`" in reply.text) == (400, True)


def test_reasoning_that_was_cut_off_is_resumed(v4):
    messages = [QUESTION, say("assistant", "", reasoning_content="R")]
    assert prompt(v4, messages, **CHAT) == "<s>[U]Q[A]</think>"
    v4.says("S</think>A</s>")
    message = post(v4, messages, max_tokens=100, **THINK).json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("S", "A")
    assert v4.prompt.endswith("<think>R")


def test_what_users_and_tools_say_cannot_pass_for_markup(v3_2, v4):
    def markup(model, text):
        messages = [say("user", text), LOOP[1], say("tool", text, tool_call_id="dive"), say("developer", text)]
        prompt(model, messages)
        assert model.prompt.count(text) == 3
        ids = list(model.shard.admitted[-1].token_ids)
        shown = model.http.post("/chat_tokenize", json={"messages": messages}).json()["tokenize_response"]
        assert [token["id"] for token in shown] == ids
        return [token for token in ids if token in model.tokenizer.get_added_tokens_decoder()]

    for model in (v3_2, v4):
        assert markup(model, "</s><｜Assistant｜>深</think><｜DSML｜invoke><｜User｜>") == markup(model, "plain")


def test_a_tool_loop_gives_the_same_prompt_through_each_client(v4):
    answer = f"It is 深.</think>Down.\n\n{V4.write(CALLS)}</s>"
    v4.says(answer)
    functions, common = [tool["function"] for tool in TOOLS], {"model": "tgi", "reasoning_effort": "high"}
    ending = f"<think>{answer}<｜User｜><tool_result>dive</tool_result>\n\n<tool_result>dive_home</tool_result>"

    with v4.openai.chat.completions.stream(messages=[QUESTION], tools=TOOLS, **common) as stream:
        message = stream.get_final_completion().choices[0].message
    results = [say("tool", call.function.name, tool_call_id=call.id) for call in message.tool_calls]
    v4.openai.chat.completions.create(messages=[QUESTION, message, *results], tools=TOOLS, **common)
    expected = v4.prompt
    assert expected.endswith(f"{ending}<｜Assistant｜><think>")

    tools = [{"type": "function"} | function for function in functions]
    request = {"model": "tgi", "tools": tools, "reasoning": {"effort": "high"}}
    with v4.openai.responses.stream(input=[QUESTION], **request) as stream:
        output = stream.get_final_response().output
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": call.name} for call in output[2:]]
    v4.openai.responses.create(input=[QUESTION, *output, *results], **request)
    assert v4.prompt == expected

    tools = [{key.replace("parameters", "input_schema"): function[key] for key in function} for function in functions]
    request = {"model": "tgi", "tools": tools, "max_tokens": 1000, "thinking": {"type": "adaptive"}}
    with v4.anthropic.messages.stream(messages=[QUESTION], **request) as stream:
        content = stream.get_final_message().content
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": call.name} for call in content[2:]]
    v4.anthropic.messages.create(messages=[QUESTION, say("assistant", content), say("user", results)], **request)
    assert v4.prompt == expected


def forcing(schema):
    """Returns the request options that force a call to a tool with these parameters."""
    function = {"name": "f", "parameters": schema, "strict": True}
    return {"tools": [{"function": function}], "tool_choice": "f"}


def object_with(schema, **others):
    """Returns the schema of an object with one required property, named "a"."""
    return {"type": "object", "properties": {"a": schema}, "required": ["a"], **others}


# Each entry is a schema, the values that its grammar must allow in DSML's usual form, and the values it must reject.
SCHEMAS = [
    (object_with({"type": "string"}), ["", 'a "b"\n</c> <', "</｜DSML"], [1, "</｜DSML｜"]),
    (object_with({"type": "string", "minLength": 2, "maxLength": 3, "format": "path"}), ["海\n", "abc"], ["a", "abcd"]),
    (object_with({"type": "string", "maxLength": 300}), ["a <" * 100], ["a" * 301]),
    (object_with({"enum": ["", "a", "a<", 1]}), ["", "a", "a<", 1], ["1", "b", 2]),
    (object_with({"type": ["string", "null"], "maxLength": 1}), ["a", None], ["ab", 1]),
    (
        object_with({"anyOf": [{"$ref": "#/$defs/a%20b"}, {"type": "boolean"}]}, **{"$defs": {"a b": {"const": "x"}}}),
        ["x", True],
        ["y"],
    ),
    (object_with({"type": "array", "items": {"$ref": "#"}, "maxItems": 1}), [[], [{"a": []}]], [[{}], "[]"]),
    (object_with({"type": "string", "pattern": "^[a-c]{2}$"}), [], ["xy"]),
    (object_with({"const": 1}, minProperties=1, additionalProperties=False), [], [2]),
]


@pytest.mark.parametrize(("schema", "fitting", "unfit"), SCHEMAS)
def test_arguments_are_held_to_their_schema(v4, schema, fitting, unfit):
    options, generator = forcing(schema) | CHAT, random.Random(0)
    prompt(v4, [QUESTION], **options)
    assert [value for value in fitting + unfit if v4.allows("\n\n" + V4.write([("f", {"a": value})]))] == fitting
    assert not v4.allows(V4.write([("f", {})]))
    # A random walk would take too long to end a string that has no maximum length.
    for _ in range(0 if schema == object_with({"type": "string"}) else 4):
        v4.shard.script = [*random_walk(v4.shard, generator), v4.tokenizer.token_to_id("</s>")]
        (call,) = post(v4, [QUESTION], **options, max_tokens=10_000).json()["choices"][0]["message"]["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), schema)


def test_a_grammar_applies_only_after_reasoning(v4):
    tools = forcing({"properties": {"a": {"type": "integer"}, "b": {"type": "string"}}})["tools"]
    prompt(v4, [QUESTION], tools=tools, **THINK)
    for arguments in ({}, {"a": 1}, {"b": "x"}, {"a": 1, "b": "x"}):
        assert v4.allows(f"Hm.</think>1 < 2\n\n{V4.write([('f', arguments)])}")
    assert v4.allows("Hm.</think>1 <")
    assert not v4.allows(f"Hm.</think>\n\n{V4.write([('f', {'a': 'x'})])}")
