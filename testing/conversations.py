"""Seeded random conversations in the shapes that agents send, and the properties that their prompts must have."""

import itertools
import json
import random
import re

# Templates trip over tools that leave out optional keys, and over schemas that are more than a list of plain types.
TOOLS = [
    {
        "name": "read_file",
        "description": "Reads a file",
        "parameters": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
    },
    {"name": "list_files"},
    {
        "name": "edit_file",
        "description": "Edits a file",
        "parameters": {"properties": {"lines": {"anyOf": [{"type": "array"}, {"type": ["integer", "null"]}]}, "x": {}}},
    },
]
_TEXT = re.compile(r"text\d+end")


class _Writer:
    """Writes messages whose texts are numbered in the order in which the prompt must have them."""

    def __init__(self, generator):
        self.generator = generator
        self.numbers = itertools.count()

    def text(self):
        return f"text{next(self.numbers)}end"

    def say(self, role):
        return {"role": role, "content": self.text()}

    def calls(self, is_untidy=False):
        """Returns an answer with calls, followed by their results."""
        content = self.text() if self.generator.random() < 0.5 else None
        calls = []
        for _ in range(self.generator.choice([1, 1, 2, 3])):
            arguments = json.dumps({"path": self.text()})
            if is_untidy and self.generator.random() < 0.2:
                # The answer was cut off by its token limit.
                arguments = arguments[:-2]
            function = {"name": "read_file", "arguments": arguments}
            calls.append({"id": f"call_{next(self.numbers)}", "type": "function", "function": function})
        results = [self.say("tool") | {"tool_call_id": call["id"]} for call in calls]
        return [{"role": "assistant", "content": content, "tool_calls": calls}, *results]


def untidy_requests(count):
    """Yields chat requests with messages in any order, as after an interruption or once history has been cut."""
    for seed in range(count):
        generator = random.Random(seed)
        writer, messages = _Writer(generator), []
        for _ in range(generator.randint(1, 7)):
            kind = generator.choice(["system", "developer", "user", "user", "assistant", "calls", "calls", "broken"])
            if kind == "calls":
                messages += writer.calls(is_untidy=True)
            elif kind == "broken":
                answer, *results = writer.calls()
                messages += generator.choice([[answer], results, [{"role": "assistant", "content": ""}]])
            else:
                messages.append(writer.say(kind))
        if messages[-1]["role"] == "assistant":
            messages.append(writer.say("user"))
        tools = [{"type": "function", "function": tool} for tool in generator.sample(TOOLS, generator.randrange(4))]
        yield {"messages": messages, "tools": tools}


def growing_requests(seed, *, has_later_users=True):
    """Yields the requests of one agent's conversation, which adds system messages as it goes."""
    generator = random.Random(seed)
    writer = _Writer(generator)
    messages = [writer.say(role) for role in generator.choice([[], ["system"], ["system", "developer"]])]
    messages.append(writer.say("user"))
    for _ in range(6):
        if generator.random() < 0.6:
            messages.append(writer.say("system"))
        yield {"messages": list(messages), "tools": [{"type": "function", "function": TOOLS[0]}]}
        if has_later_users and generator.random() < 0.3:
            messages += [writer.say("assistant"), writer.say("user")]
        else:
            messages += writer.calls()


def render(model, request):
    reply = model.http.post("/chat_tokenize", json=request)
    assert reply.status_code == 200, (reply.text, request)
    return reply.json()["templated_text"]


def assert_nothing_is_lost(model, count=60):
    """No conversation is refused, and its prompt has each tool, and each text once and in its place."""
    for request in untidy_requests(count):
        prompt = render(model, request)
        assert _TEXT.findall(prompt) == _TEXT.findall(json.dumps(request["messages"])), (request, prompt)
        for tool in request["tools"]:
            assert tool["function"]["name"] in prompt, (request, prompt)
            assert tool["function"].get("description", "") in prompt, (request, prompt)


def assert_prompts_extend(model, count=6, **options):
    """Each turn's prompt starts with that of the turn before, up to the end of that turn's last message."""
    for seed in range(count):
        prompts = [render(model, request) for request in growing_requests(seed, **options)]
        for earlier, later in itertools.pairwise(prompts):
            *_, last_text = _TEXT.finditer(earlier)
            assert later[: last_text.end()] == earlier[: last_text.end()]
