"""The router's built-in prompts for DeepSeek-V4 equal those of DeepSeek's own library, on random requests."""

import functools
import json
import random

import pytest

from chat_families import CALLS, FAMILIES, TOOLS
from scripted_shard import scripted_model

pytestmark = pytest.mark.clients

TEXTS = ["How 深 is <it>?", ' a "b"\n', "{0} \\ %s"]
VALUES = [*TEXTS, "", "1", 1, -2.5, True, None, [1, "海"], {"a": {"b": []}}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object", "title": "海"}}}
SCHEMA = {"type": "object", "properties": {"深": {"type": "string"}}}
EFFORTS = ["none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra"]

ATTACHMENTS = [
    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}},
    {"type": "document", "source": {"type": "file", "file_id": "file_1"}},
]
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
SERVER_BLOCKS = [
    {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}},
    {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []},
]
INPUT_FILES = [{"type": "input_image", "image_url": "data:,"}, {"type": "input_file", "file_id": "file_1"}]
FOREIGN_ITEMS = [
    {"type": "web_search_call", "action": {}},
    {"type": "compaction", "encrypted_content": "AAAA"},
    {"type": "item_reference", "id": "msg_1"},
]


def random_chat_request(generator):
    def say(role, **fields):
        return {"role": role, "content": generator.choice(TEXTS), **fields}

    def call(number):
        function = {"name": CALLS[0][0], "arguments": json.dumps(random_arguments(generator))}
        return {"id": f"call_{len(messages)}_{number}", "type": "function", "function": function}

    messages, has_tools = [say("system")] * generator.randrange(2), generator.random() < 0.6
    for _ in range(generator.randrange(4)):
        messages += [say("user")] * generator.randrange(3)
        calls = [call(number) for number in range(generator.randrange(3) * has_tools)]
        messages.append(say("assistant", reasoning_content="Hm.", tool_calls=calls or None))
        messages += [say("tool", tool_call_id=call["id"]) for call in generator.sample(calls, len(calls))]
    if not messages or messages[-1]["role"] != "tool":
        messages.append(say("user"))
    options = {"tools": TOOLS} if has_tools else generator.choice([{}, {"response_format": FORMAT}])
    # The library's other levels of effort are for later checkpoints.
    effort = generator.choice(["none", "low", "xhigh"])
    return {"messages": messages, "reasoning_effort": effort} | options


def random_parts(generator, text_type, others):
    """Returns a string, or a list of text parts and of `others`."""
    choices = [{"type": text_type, "text": text} for text in TEXTS] + others
    return generator.choice([generator.choice(TEXTS), generator.choices(choices, k=generator.randint(1, 3))])


def random_subset(generator, *values):
    return [value for value in values if generator.random() < 0.4]


def random_arguments(generator):
    # Given no arguments, the library leaves out the empty line that V4's own encoder writes.
    return {key: generator.choice(VALUES) for key in generator.sample("ab深", generator.randint(1, 3))}


def random_messages_request(generator):
    def user(others=()):
        return {"role": "user", "content": random_parts(generator, "text", list(others))}

    def result(call):
        content = random_parts(generator, "text", [*ATTACHMENTS, {"type": "tool_reference", "tool_name": "dive"}])
        return {
            "type": "tool_result",
            "tool_use_id": call["id"],
            "content": content,
            "is_error": generator.random() < 0.3,
        }

    maybe = functools.partial(random_subset, generator)
    messages, has_tools = [user()], generator.random() < 0.7
    for turn in range(generator.randrange(4)):
        messages += maybe({"role": "system", "content": random_parts(generator, "text", [])})
        thoughts = maybe(*({"type": "thinking", "thinking": text, "signature": ""} for text in TEXTS))
        texts = maybe(*({"type": "text", "text": text} for text in TEXTS))
        calls = [
            {"type": "tool_use", "id": f"toolu_{turn}{number}", "name": "dive", "input": random_arguments(generator)}
            for number in range(generator.randrange(3) * has_tools)
        ]
        messages.append({"role": "assistant", "content": thoughts + maybe(*SERVER_BLOCKS) + texts + calls or TEXTS[0]})
        if calls:
            results = [result(call) for call in generator.sample(calls, len(calls))]
            messages.append(
                {"role": "user", "content": results + maybe({"type": "text", "text": TEXTS[1]}, *ATTACHMENTS)}
            )
        messages += maybe(user(ATTACHMENTS)) if calls else [user(ATTACHMENTS)]
    messages += maybe({"role": "system", "content": TEXTS[2]})

    billing = {"type": "text", "text": "x-anthropic-billing-header: cc_version=1;"}
    system = maybe(billing, *({"type": "text", "text": text} for text in TEXTS))
    dive = {"name": "dive", "description": "潜水", "input_schema": SCHEMA}
    others = [{"name": "later", "input_schema": SCHEMA, "defer_loading": True}, WEB_SEARCH]
    reasoning = generator.choice([{}, {"thinking": {"type": "disabled"}}, {"thinking": {"type": "adaptive"}}])
    return {
        "max_tokens": 1,
        "system": generator.choice([None, TEXTS[0], system]),
        "messages": messages,
        "tools": [dive, *maybe(*others)] if has_tools else [],
        "output_config": {"effort": generator.choice(EFFORTS[1:])},
        **reasoning,
    }


def random_responses_request(generator):
    def say(role, others=()):
        text_type = "output_text" if role == "assistant" else "input_text"
        return {"role": role, "content": random_parts(generator, text_type, list(others))}

    def call_and_output(call_id):
        output = {"call_id": call_id, "output": random_parts(generator, "input_text", INPUT_FILES)}
        if generator.random() < 0.3:
            call = {"type": "custom_tool_call", "name": "apply_patch", "input": generator.choice(TEXTS)}
        else:
            namespace, name = generator.choice(
                [(None, "dive"), ("sea", "dive"), ("mcp__sea__", "sound"), ("gone", "a")]
            )
            arguments = json.dumps(random_arguments(generator))
            call = {"type": "function_call", "namespace": namespace, "name": name, "arguments": arguments}
        return call | {"call_id": call_id}, output | {"type": f"{call['type']}_output"}

    maybe = functools.partial(random_subset, generator)
    items, has_tools = (
        [*maybe(say("system"), say("developer"), say("developer")), say("user")],
        generator.random() < 0.7,
    )
    for turn in range(generator.randrange(4)):
        thoughts = [{"type": "reasoning_text", "text": text} for text in maybe(*TEXTS)]
        items += [{"type": "reasoning", "summary": [], "content": thoughts}, *maybe(*FOREIGN_ITEMS)]
        pairs = [call_and_output(f"call_{turn}{number}") for number in range(generator.randrange(3) * has_tools)]
        items += maybe(say("assistant"), say("assistant")) if pairs else [say("assistant")]
        items += [call for call, _ in pairs] + [output for _, output in generator.sample(pairs, len(pairs))]
        items += maybe(say("developer")) + (maybe(say("user", INPUT_FILES)) if pairs else [say("user", INPUT_FILES)])

    def function(name):
        described = generator.choice([{}, {"description": "潜水"}, {"description": "潜水", "strict": False}])
        return {"type": "function", "parameters": SCHEMA, "name": name, **described}

    namespaces = [
        {"type": "namespace", "name": name, "description": "A group.", "tools": [function("dive"), function("sound")]}
        for name in ("sea", "mcp__sea__")
    ]
    tools = [function("dive"), *maybe(*namespaces, {"type": "web_search"}, function("sea__sound"))]
    text = {"verbosity": "low"} | generator.choice([{}, {"format": {"type": "json_schema", **FORMAT["json_schema"]}}])
    return {
        "max_output_tokens": 1,
        "instructions": generator.choice([None, "", TEXTS[0]]),
        "input": items,
        "reasoning": {"effort": generator.choice(EFFORTS)},
        **({"tools": tools} if has_tools else {"text": text}),
    }


@pytest.fixture(scope="module")
def later_model(tmp_path_factory):
    """A later checkpoint of V4, which has all of the library's levels of effort."""
    folder = FAMILIES["deepseek-v4"].save(tmp_path_factory.mktemp("model"), "added")
    (folder / "config.json").write_text(json.dumps({"model_type": "deepseek_v4", "dspark_block_size": 5}))
    with scripted_model(folder) as model:
        yield model


def library_prompt(request_type, request):
    import deepseek_recipe as recipe

    options = recipe.ConversionOptions(messages_web_search=recipe.WebSearchBehavior.Drop)
    converted = getattr(recipe, request_type)(request | {"model": "DeepSeek-V4-Pro"}).convert(options)
    prompt = recipe.DeepseekV4Encoding().render_conversation(converted.conversation).prompt
    return prompt.replace("<｜begin▁of▁sentence｜>", "<s>").replace("<｜end▁of▁sentence｜>", "</s>")


def test_chat_prompts_match_deepseeks_library(tmp_path):
    generator = random.Random(0)
    with scripted_model(FAMILIES["deepseek-v4"].save(tmp_path, "added")) as model:
        for request in (random_chat_request(generator) for _ in range(300)):
            expected = library_prompt("ChatCompletionRequest", request)
            assert model.http.post("/chat_tokenize", json=request).json()["templated_text"] == expected, request


@pytest.mark.parametrize(
    ("route", "request_type", "make_request"),
    [
        ("/v1/messages", "MessagesRequest", random_messages_request),
        ("/v1/responses", "ResponsesRequest", random_responses_request),
    ],
)
def test_agents_prompts_match_deepseeks_library(later_model, route, request_type, make_request):
    generator = random.Random(0)
    for request in (make_request(generator) for _ in range(200)):
        reply = later_model.http.post(route, json=request)
        assert reply.status_code == 200, reply.text
        assert later_model.prompt == library_prompt(request_type, request), request
