"""An agent's tool loop in each dialect, and its hits in the prefix cache."""

import json
import random

from conversations import TOOLS

TOOL = TOOLS[0]
SYSTEM = "You are a careful engineer. " * 20
BLOCK_SIZE = 16


def _post(model, route, **body):
    return model.http.post(route, json=body).raise_for_status().json()


def chat_agent(model, thinks):
    """Makes one request for each `send`, whose value is the result of the last answer's calls and a system message."""
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Chat."}]
    options = {"tools": [{"type": "function", "function": TOOL}], "reasoning_effort": "low" if thinks else "none"}
    while True:
        reply = _post(model, "/v1/chat/completions", messages=messages, **options)
        result, reminder = yield reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        answer = reply["choices"][0]["message"]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": result} for call in answer["tool_calls"]]
        messages += [answer, *results, {"role": "system", "content": reminder}]


def responses_agent(model, thinks):
    items = [{"role": "user", "content": "Respond."}]
    options = {"tools": [{"type": "function"} | TOOL], "reasoning": {"effort": "low" if thinks else "none"}}
    while True:
        reply = _post(model, "/v1/responses", instructions=SYSTEM, input=items, **options)
        result, reminder = yield reply["usage"]["input_tokens_details"]["cached_tokens"]
        ids = [item["call_id"] for item in reply["output"] if item["type"] == "function_call"]
        results = [{"type": "function_call_output", "call_id": id, "output": result} for id in ids]
        items += [*reply["output"], *results, {"role": "developer", "content": reminder}]


def messages_agent(model, thinks):
    messages = [{"role": "user", "content": "Message."}]
    tool = {"name": TOOL["name"], "description": TOOL["description"], "input_schema": TOOL["parameters"]}
    options = {"tools": [tool], "max_tokens": 4000, "thinking": {"type": "adaptive" if thinks else "disabled"}}
    while True:
        # Claude Code changes this first block on every request.
        system = [f"x-anthropic-billing-header: cch={len(messages)};", SYSTEM]
        system = [{"type": "text", "text": text} for text in system]
        reply = _post(model, "/v1/messages", system=system, messages=messages, **options)
        result, reminder = yield reply["usage"]["cache_read_input_tokens"]
        ids = [block["id"] for block in reply["content"] if block["type"] == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": id, "content": result} for id in ids]
        messages += [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": results}]
        messages.append({"role": "system", "content": reminder})


AGENTS = [chat_agent, responses_agent, messages_agent]


def _answer(family, generator):
    """Returns calls, perhaps after text, in the spellings that a model may choose."""
    arguments = [
        {"path": f"海/{generator.randrange(99)}", "lines": [1, 2.5]} for _ in range(generator.choice([1, 1, 2]))
    ]
    calls = family.write([(TOOL["name"], given) for given in arguments])
    if generator.random() < 0.5:
        calls = calls.replace('": ', '":').replace(", 2.5", ",2.50")
    return generator.choice(["", "", "I will look.", "Next:\n", "So.\n\n"]) + calls


def run_tool_loop(model, family, agent, *, end_of_turn="</s>", reasoning=None, turns=20):
    """Yields three counts for each turn after the first: its cached tokens, the tokens of the turn before's prompt, and
    those of that turn's answer."""
    generator, loop = random.Random(0), agent(model, thinks=reasoning is not None)
    step, earlier = None, None
    for turn in range(turns):
        model.says((reasoning or "") + _answer(family, generator) + end_of_turn)
        cached = loop.send(step)
        if earlier:
            yield cached, *earlier
        earlier = len(model.shard.admitted[-1].token_ids), len(model.shard.script)
        step = json.dumps({"turn": turn}), f"It is now {turn} o'clock."


def assert_loop_hits_the_cache(model, family, agent, *, keeps_answers=True, **options):
    """`keeps_answers` is False for a format that drops reasoning from earlier turns, and so cannot repeat an answer."""
    for cached, prompt, answer in run_tool_loop(model, family, agent, **options):
        assert cached >= 0.95 * prompt
        # Only whole blocks are cached, and the last token of an answer is never computed.
        assert cached >= prompt + answer - BLOCK_SIZE or not keeps_answers
