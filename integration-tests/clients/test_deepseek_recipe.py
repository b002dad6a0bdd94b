"""The router's built-in prompts for DeepSeek-V4 equal those of DeepSeek's own library, on random conversations."""

import json
import random

import pytest

from chat_families import CALLS, FAMILIES, TOOLS
from scripted_shard import scripted_model

pytestmark = pytest.mark.clients

TEXTS = ["How 深 is <it>?", ' a "b"\n', "{0} \\ %s"]
VALUES = [*TEXTS, "", "1", 1, -2.5, True, None, [1, "海"], {"a": {"b": []}}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object", "title": "海"}}}


def random_request(generator):
    def say(role, **fields):
        return {"role": role, "content": generator.choice(TEXTS), **fields}

    def call(number):
        # Given no arguments, the library leaves out the empty line that V4's own encoder writes.
        arguments = {key: generator.choice(VALUES) for key in generator.sample("ab深", generator.randint(1, 3))}
        function = {"name": CALLS[0][0], "arguments": json.dumps(arguments)}
        return {"id": f"call_{len(messages)}_{number}", "type": "function", "function": function}

    messages, has_tools = [say("system")] * generator.randrange(2), generator.random() < 0.6
    for _ in range(generator.randrange(4)):
        messages += [say("user")] * generator.randrange(3)
        calls = [call(number) for number in range(generator.randrange(3) * has_tools)]
        messages.append(say("assistant", reasoning_content="Hm.", tool_calls=calls or None))
        messages += [say("tool", tool_call_id=call["id"]) for call in generator.sample(calls, len(calls))]
    if not messages or messages[-1]["role"] != "tool":
        messages.append(say("user"))
    # The library adds an empty description to a tool that has none.
    options = {"tools": TOOLS[:1]} if has_tools else generator.choice([{}, {"response_format": FORMAT}])
    # The library's other levels of effort are for later checkpoints.
    effort = generator.choice(["none", "low", "xhigh"])
    return {"model": "DeepSeek-V4-Pro", "messages": messages, "reasoning_effort": effort} | options


def test_prompts_match_deepseeks_library(tmp_path):
    from deepseek_recipe import ChatCompletionRequest, ConversionOptions, DeepseekV4Encoding

    generator = random.Random(0)
    with scripted_model(FAMILIES["deepseek-v4"].save(tmp_path, "added")) as model:
        for request in (random_request(generator) for _ in range(300)):
            conversation = ChatCompletionRequest(request).convert(ConversionOptions()).conversation
            expected = DeepseekV4Encoding().render_conversation(conversation).prompt
            expected = expected.replace("<｜begin▁of▁sentence｜>", "<s>").replace("<｜end▁of▁sentence｜>", "</s>")
            assert model.http.post("/chat_tokenize", json=request).json()["templated_text"] == expected, request
