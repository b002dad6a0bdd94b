"""The tools that agents declare beside plain functions: what the model is offered, and how its calls come back."""

import json

import pytest
from anthropic.types.beta import BetaMemoryTool20250818Command
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from api_client import events
from chat_families import FAMILIES
from scripted_shard import scripted_model

QUESTION = {"role": "user", "content": "Dive!"}
PATCH = '*** Begin Patch\n+say("海\\n") 🐙\n*** End Patch'
GRAMMAR = {"syntax": "lark", "definition": 'start: "*** Begin Patch" /(.|\\n)*/'}
CUSTOM = {"type": "custom", "name": "patch", "description": "Edits.", "format": {"type": "grammar", **GRAMMAR}}
SCHEMA = {"type": "object", "additionalProperties": True}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": SCHEMA}
HOSTED = [{"type": "web_search"}, {"type": "tool_search"}]
UNKNOWN = {"type": "unheard_of", "name": 7, "tools": "many"}


def function(name):
    return {"type": "function", "name": name, "description": "Does.", "strict": False, "parameters": SCHEMA}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": "A group.", "tools": tools}


TOOLS = [function("run"), namespace("crew", function("hire"), CUSTOM | {"name": "log"}), CUSTOM, SEARCH, *HOSTED]
CALLS = [
    ("run", {"line": "ls"}),
    ("crew__hire", {"count": 2}),
    ("patch", {"input": PATCH}),
    ("crew__log", {"input": "Calm."}),
    ("tool_search", {"query": "nets"}),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted_model(FAMILIES["qwen"].save(tmp_path_factory.mktemp("model"))) as model:
        yield model


def says_calls(model, calls):
    model.says(FAMILIES["qwen"].write(calls) + "</s>")


def respond(model, **fields):
    return model.http.post("/v1/responses", json={"input": [QUESTION], "tools": TOOLS} | fields)


def offered(model, reply):
    """Returns the functions in the prompt of the request that got `reply`, by name."""
    assert reply.status_code == 200, reply.text
    tools, _ = json.JSONDecoder().raw_decode(model.prompt.removeprefix("tools: "))
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    assert len(functions) == len(tools)
    return functions


def streamed_output(reply):
    """Returns a stream's output items, once it has checked that their events build them."""
    stream = TypeAdapter(list[ResponseStreamEvent]).validate_python(events(reply))
    output = stream[-1].response.output
    for index, item in enumerate(output):
        added, *own, done = [event for event in stream if getattr(event, "output_index", None) == index]
        assert (added.item.type, added.item.call_id, done.item) == (item.type, item.call_id, item)
        if item.type != "tool_search_call":
            field = "input" if item.type == "custom_tool_call" else "arguments"
            assert {event.type.rsplit(".", 1)[0] for event in own} == {f"response.{item.type}_{field}"}
            assert "".join(event.delta for event in own[:-1]) == getattr(own[-1], field) == getattr(item, field)
    return output


def test_the_clients_tools_are_offered_as_functions_and_hosted_ones_are_left_out(model):
    model.says("</s>")
    functions = offered(model, respond(model))
    assert list(functions) == ["run", "crew__hire", "crew__log", "patch", "tool_search"]
    assert functions["run"] == {"name": "run", "description": "Does.", "parameters": SCHEMA}
    assert functions["patch"]["parameters"]["required"] == ["input"]
    assert functions["patch"]["description"].startswith("Edits.")
    assert GRAMMAR["definition"] in functions["patch"]["description"]
    respond(model, tools=[*HOSTED, UNKNOWN]).raise_for_status()
    assert "tools:" not in model.prompt


def test_calls_come_back_in_the_form_of_their_tools_and_return_as_the_model_wrote_them(model):
    says_calls(model, CALLS)
    for output in (Response.model_validate(respond(model).json()).output, streamed_output(respond(model, stream=True))):
        items = [item.to_dict() for item in output]
        assert [{key: item[key] for key in item if key not in ("id", "call_id", "status")} for item in items] == [
            {"type": "function_call", "name": "run", "arguments": '{"line": "ls"}'},
            {"type": "function_call", "namespace": "crew", "name": "hire", "arguments": '{"count": 2}'},
            {"type": "custom_tool_call", "name": "patch", "input": PATCH},
            {"type": "custom_tool_call", "namespace": "crew", "name": "log", "input": "Calm."},
            {"type": "tool_search_call", "execution": "client", "arguments": {"query": "nets"}},
        ]

    results = [{"type": f"{item.type}_output", "call_id": item.call_id, "output": item.name} for item in output[:-1]]
    found = [namespace("nets", function("cast"))]
    results.append({"type": "tool_search_output", "execution": "client", "call_id": output[-1].call_id, "tools": found})
    assert "nets__cast" in offered(model, respond(model, input=[QUESTION, *items, *results]))
    assert FAMILIES["qwen"].write(CALLS) in model.prompt
    assert all(f"result: {text}</s>" in model.prompt for text in ("run", "hire", "patch", "log", "nets__cast"))


def test_a_custom_tools_input_is_found_under_another_name(model):
    says_calls(model, [("patch", {"text": PATCH}), ("run", {})])
    assert streamed_output(respond(model, stream=True))[0].input == PATCH


def test_clashing_names_stay_apart_and_a_short_name_counts_if_it_is_clear(model):
    tools = [namespace("a", function("b"), function("c"), function("d")), namespace("e_", function("d"))]
    tools += [function("a__b"), function("a__b") | {"description": "The later one."}]
    says_calls(model, [(name, {}) for name in ("a__b_1", "a__b", "c", "a.d", "d", "e_d")])
    reply = respond(model, tools=tools)
    functions = offered(model, reply)
    assert list(functions) == ["a__b_1", "a__c", "a__d", "e_d", "a__b"]
    assert functions["a__b"]["description"] == "The later one."
    called = [(item.get("namespace"), item["name"]) for item in reply.json()["output"]]
    assert called == [("a", "b"), (None, "a__b"), ("a", "c"), ("a", "d"), (None, "d"), ("e_", "d")]


def test_input_items_can_change_the_tools(model):
    model.says("</s>")
    items = [{"type": "additional_tools", "role": "developer", "tools": TOOLS[:3]}, QUESTION]
    for update, expected in [
        ({}, ["run", "crew__hire", "crew__log", "patch"]),
        ({"remove": [{"type": "namespace", "name": "crew"}], "add": [function("new")]}, ["run", "patch", "new"]),
        ({"remove": [{"type": "function", "name": "run"}]}, ["patch", "new"]),
        ({"replace": [{"type": "function", "name": "run"}]}, ["run"]),
    ]:
        items.append({"type": "configuration_update", "tools": update})
        functions = offered(model, respond(model, tools=None, input=items))
        assert list(functions) == expected
    assert functions["run"]["description"] == "Does."


def test_tool_choice_names_any_tool_that_the_client_runs(model):
    model.says("</s>")

    def allowed_calls(choice):
        respond(model, tool_choice=choice).raise_for_status()
        return [name for name, arguments in CALLS if model.allows(FAMILIES["qwen"].write([(name, arguments)]))]

    assert allowed_calls({"type": "custom", "name": "patch"}) == ["patch"]
    assert allowed_calls({"type": "function", "name": "hire"}) == ["crew__hire"]
    listed = [{"type": "function", "name": "run"}, {"type": "namespace", "name": "crew"}, {"type": "web_search"}]
    allowed = {"type": "allowed_tools", "mode": "required", "tools": listed}
    assert allowed_calls(allowed) == ["run", "crew__hire", "crew__log"]
    assert not model.allows("No.")
    automatic = allowed | {"mode": "auto", "tools": listed[:1]}
    assert list(offered(model, respond(model, tool_choice=automatic))) == ["run"]
    assert not model.shard.admitted[-1].sampling.grammar

    for choice, named in [
        ({"type": "web_search"}, "web_search"),
        (allowed | {"tools": [{"type": "function", "name": "fly"}]}, "fly"),
        (allowed | {"tools": listed[2:]}, "tools"),
    ]:
        error = respond(model, tool_choice=choice).json()["error"]
        assert error["param"] == "tool_choice"
        assert f"`{named}`" in error["message"]


def test_chat_has_custom_tools_too(model):
    custom = {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}}
    tools = [{"type": "custom", "custom": custom}, {"type": "function", "function": {"name": "run"}}, UNKNOWN]
    request = {"messages": [QUESTION], "tools": tools}
    calls = [("patch", {"input": PATCH}), ("patch", {"text": "Held back."}), ("run", {}), ("patch", {"text": "Too."})]
    expected = [("custom", PATCH), ("custom", "Held back."), ("function", "{}"), ("custom", "Too.")]
    says_calls(model, calls)

    reply = model.http.post("/v1/chat/completions", json=request)
    assert GRAMMAR["definition"] in offered(model, reply)["patch"]["description"]
    message = ChatCompletion.model_validate(reply.json()).choices[0].message
    assert [
        (call.type, call.custom.input if call.type == "custom" else call.function.arguments)
        for call in message.tool_calls
    ] == expected

    streamed = {}
    for chunk in list(events(model.http.post("/v1/chat/completions", json=request | {"stream": True})))[:-1]:
        for piece in chunk["choices"][0]["delta"].get("tool_calls", []):
            kind, text = streamed.get(piece["index"]) or (piece["type"], "")
            streamed[piece["index"]] = (kind, text + piece[kind]["input" if kind == "custom" else "arguments"])
    assert list(streamed.values()) == expected

    results = [{"role": "tool", "tool_call_id": call.id, "content": "Done"} for call in message.tool_calls]
    allowed = {"mode": "auto", "tools": [{"type": "custom", "custom": {"name": "patch"}}]}
    request |= {"messages": [QUESTION, message.to_dict(), *results]}
    request |= {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    assert list(offered(model, model.http.post("/v1/chat/completions", json=request))) == ["patch"]
    assert FAMILIES["qwen"].write(calls[:1]) in model.prompt


def test_anthropics_tools(model):
    model.says("</s>")
    own = {"name": "run", "input_schema": {"type": "object"}}
    tools = [
        own,
        own | {"name": "later", "defer_loading": True},
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
        {"type": "web_search_20250305", "name": "web_search"},
        {"type": "mcp_toolset", "mcp_server_name": "sea"},
    ]
    request = {"messages": [QUESTION], "tools": tools, "max_tokens": 9}
    functions = offered(model, model.http.post("/v1/messages", json=request))
    assert list(functions) == ["run", "later", "bash", "str_replace_based_edit_tool"]
    assert "command" in functions["bash"]["parameters"]["properties"]

    reply = model.http.post("/v1/messages", json=request | {"tool_choice": {"type": "tool", "name": "web_search"}})
    assert reply.status_code == 400
    assert "`tool_choice` names `web_search`" in reply.json()["error"]["message"]

    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": own | {"name": "new"}}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "run"}},
    ]
    request |= {"tools": tools[:2], "messages": [QUESTION, {"role": "system", "content": changes}]}
    assert list(offered(model, model.http.post("/v1/messages", json=request))) == ["later", "new"]


def test_the_memory_tools_schema_has_every_field_that_anthropics_client_reads(model):
    model.says("</s>")
    request = {"messages": [QUESTION], "tools": [{"type": "memory_20250818", "name": "memory"}], "max_tokens": 9}
    properties = offered(model, model.http.post("/v1/messages", json=request))["memory"]["parameters"]["properties"]
    commands = TypeAdapter(BetaMemoryTool20250818Command).json_schema()["$defs"].values()
    assert set(properties) == {name for command in commands for name in command["properties"]}
    assert set(properties["command"]["enum"]) == {command["properties"]["command"]["const"] for command in commands}
