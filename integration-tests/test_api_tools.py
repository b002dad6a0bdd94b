"""Tool calls in each model family's syntax: parsed from answers, constrained by grammars, and rendered in prompts."""

import json
import random
import re

import jsonschema
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from api_client import events
from chat_families import CALLS, FAMILIES, TOOLS
from grammar_walks import random_walk
from scripted_shard import scripted_model

QUESTION = {"role": "user", "content": "Dive!"}
REQUEST = {"model": "tgi", "messages": [QUESTION], "tools": TOOLS, "max_tokens": 1000}
VARIANTS = [
    *((name, "added") for name in FAMILIES),
    *((name, "special") for name in ("deepseek-v3", "deepseek-v3.2", "mistral", "devstral")),
    *((name, "text") for name in ("deepseek-v3.1", "deepseek-v3.2", "glm-4.7", "minicpm")),
]


@pytest.fixture(scope="module", params=VARIANTS, ids="-".join)
def model(request, tmp_path_factory):
    name, markers_are = request.param
    with scripted_model(FAMILIES[name].save(tmp_path_factory.mktemp("model"), markers_are)) as model:
        # These families' calls have no marker, so they cannot follow text.
        model.family, model.is_bare = FAMILIES[name], name in ("llama", "xlam", "pythonic")
        yield model


def ask(model, **options):
    reply = model.http.post("/v1/chat/completions", json=REQUEST | options)
    assert reply.status_code == 200, reply.text
    return ChatCompletion.model_validate(reply.json(), strict=True).choices[0]


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]


def test_several_calls_whole_and_streamed(model):
    lead = None if model.is_bare else "Down we go."
    model.says((f"{lead}\n" if lead else "") + model.family.write(CALLS) + "</s>")
    with model.openai.chat.completions.stream(**REQUEST) as stream:
        streamed = stream.get_final_completion().choices[0]
    choices = ask(model), streamed
    for choice in choices:
        assert (choice.message.content, calls_of(choice), choice.finish_reason) == (lead, CALLS, "tool_calls")
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 4
    assert not model.shard.admitted[-1].sampling.grammar


def test_only_a_calls_first_delta_has_its_id_and_name(model):
    model.says(model.family.write(CALLS[:1]) + "</s>")
    *chunks, _ = events(model.http.post("/v1/chat/completions", json=REQUEST | {"stream": True}))
    deltas = [ChatCompletionChunk.model_validate(chunk, strict=True).choices[0].delta for chunk in chunks]
    first, *rest = pieces = [call for delta in deltas for call in delta.tool_calls or []]
    assert (first.type, first.function.name, first.id[:5]) == ("function", "dive", "call_")
    assert {(piece.index, piece.id, piece.type, piece.function.name) for piece in rest} == {(0, None, None, None)}
    assert json.loads("".join(piece.function.arguments for piece in pieces)) == CALLS[0][1]


def test_prose_is_not_a_call(model):
    prose = '{"name": "Ann"} is <tool or [TOOL] '
    model.says(f"{prose}</s>")
    choice = ask(model)
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (prose, None, "stop")


def test_a_call_that_is_cut_off_says_so(model):
    text = model.family.write(CALLS[:1])
    model.says(text)
    choice = ask(model, max_tokens=len(model.tokenizer.encode(text[: text.index("海")]).ids))
    assert (choice.message.tool_calls[0].function.arguments, choice.finish_reason) == ('{"sea": "東', "length")


def test_the_grammar_follows_tool_choice(model):
    model.says("</s>")
    one, other, both = (model.family.write(calls) for calls in (CALLS[:1], CALLS[1:], CALLS))
    unfit = model.family.write([("dive", {"sea": "red", "metres": 100})])
    json_answer = '{"name": "Ann"}'
    texts = {one, other, both, unfit, "No.", json_answer}
    prose = {"No."} if model.is_bare else {"No.", json_answer}
    strict = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}, TOOLS[1]]
    for options, allowed in [
        ({"tool_choice": "required"}, {one, other, both}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {one, other}),
        ({"tool_choice": {"type": "function", "function": {"name": "dive"}}}, {one}),
        ({"tool_choice": "dive_home"}, {other}),
        ({"parallel_tool_calls": False}, {one, other, *prose}),
        ({"tools": strict}, {one, other, both, *prose}),
        ({"response_format": {"type": "json", "value": {"properties": {"name": {}}}}}, {one, other, both, json_answer}),
    ]:
        ask(model, **options)
        assert set(filter(model.allows, texts)) == allowed, options


def test_whatever_the_grammar_allows_is_read_as_valid_calls(model):
    model.says("</s>")
    options, generator = {"tool_choice": "required", "thinking": {"type": "disabled"}}, random.Random(0)
    ask(model, **options)
    for _ in range(5):
        model.shard.script = [*random_walk(model.shard, generator), model.tokenizer.token_to_id("</s>")]
        choice = ask(model, **options, max_tokens=10_000)
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
        for name, arguments in calls_of(choice):
            jsonschema.validate(arguments, TOOLS[0]["function"]["parameters"] if name == "dive" else {"const": {}})


@pytest.mark.parametrize("content", [None, "Down we go."])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("spell", [dict, lambda arguments: json.dumps(arguments, ensure_ascii=False)])
def test_tools_calls_and_results_reach_the_prompt(model, content, count, spell):
    model.says("</s>")
    calls = [
        {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": spell(arguments)}}
        for name, arguments in CALLS[:count]
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"{call['id']} is done"} for call in calls]
    turn = {"role": "assistant", "content": content, "tool_calls": calls}
    ask(model, messages=[QUESTION, turn, *results, {"role": "user", "content": "Well?"}])
    rest = model.prompt
    listed = json.dumps(TOOLS[0]["function"]["parameters"], ensure_ascii=False)
    for text in [
        listed,
        "Dive!",
        model.family.write(CALLS[:count]),
        *(result["content"] for result in results),
        "Well?",
    ]:
        assert text in rest
        rest = rest.partition(text)[2]


def test_tgis_spellings_of_tools(model):
    model.says("</s>")
    ask(model, tool_prompt="Pick one.")
    expected, function = model.prompt, dict(TOOLS[0]["function"])
    function["arguments"] = function.pop("parameters")
    ask(model, tools=[{"type": "function", "function": function}, TOOLS[1]], tool_choice=None, tool_prompt="Pick one.")
    assert model.prompt == expected
    assert "Pick one." in expected


def test_tool_choice_none_offers_and_reads_no_call(model):
    model.says(model.family.write(CALLS) + "</s>")
    assert ask(model, tool_choice="none").message.tool_calls is None
    assert "dive" not in model.prompt


def test_many_tools_compile_even_with_keywords_that_cannot_be_enforced(model):
    model.says("</s>")
    properties = {"text": {"type": "string", "maxLength": 65536}, "set": {"type": "array", "uniqueItems": True}}
    properties["email"] = {"type": "string", "pattern": r"^(?!\.).+@.+$"}
    tools = [{"function": {"name": f"tool_{index}", "parameters": {"properties": properties}}} for index in range(128)]
    ask(model, tools=tools, tool_choice="required")
    assert model.allows(model.family.write([("tool_127", {"text": "a"})]))


def test_a_template_that_writes_only_ids_gets_ids_that_hold_the_names(tmp_path):
    def turn(*ids):
        calls = [{"id": id_, "function": {"name": "dive", "arguments": "{}"}} for id_ in ids]
        results = [{"role": "tool", "tool_call_id": id_, "content": "it"} for id_ in reversed(ids)]
        return [{"role": "assistant", "tool_calls": calls}, *results]

    with scripted_model(FAMILIES["kimi-k2"].save(tmp_path)) as model:
        ask(model, messages=[QUESTION, *turn("a", "b"), *turn("a", "a"), *turn("functions.dive:9")], max_tokens=1)
        assert re.findall(r"functions\.dive:(\d)<", model.prompt) == list("01239")
        assert re.findall(r"functions\.dive:(\d) gave", model.prompt) == list("10239")
