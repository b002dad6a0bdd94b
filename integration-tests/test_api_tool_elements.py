"""Calls in Qwen3-Coder's syntax, where only the schema tells a string from another value and nothing is escaped."""

import json
import random

import jsonschema
import pytest

from chat_families import FAMILIES
from grammar_walks import random_walk
from scripted_shard import scripted_model

FAMILY = FAMILIES["qwen3-coder"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted_model(FAMILY.save(tmp_path_factory.mktemp("model"))) as model:
        yield model


def ask(model, schema, *, strict=True, **options):
    """Offers a tool with one parameter, `a`, and returns the answer's message."""
    parameters = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}}]
    request = {"messages": [{"role": "user", "content": "Call."}], "tools": tools, "max_tokens": 10_000}
    reply = model.http.post("/v1/chat/completions", json=request | options)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]


def call(value):
    return FAMILY.write([("f", {"a": value})])


def values_of(message):
    return [json.loads(call["function"]["arguments"])["a"] for call in message["tool_calls"]]


def test_a_strict_tool_is_enforced_without_the_opening_tag_too(model):
    fit, unfit = ("So.\n" + call(value).removeprefix("<tool_call>\n") for value in (1, "one"))
    model.says(f"{fit}</s>")
    message = ask(model, {"type": "integer"})
    assert (message["content"], values_of(message)) == ("So.", [1])
    assert model.allows(fit)
    assert not model.allows(unfit)


def test_the_grammar_allows_no_string_that_the_parser_would_end_early(model):
    model.says("</s>")
    ask(model, {"type": "string"}, tool_choice="required")
    assert model.allows(call("a</parameter> b"))
    assert not model.allows(call("a</parameter> <parameter=b>"))


def test_a_bound_on_its_length_does_not_keep_a_string_from_holding_code(model):
    model.says("</s>")
    ask(model, {"type": "string", "maxLength": 10_000}, strict=False, tool_choice="required")
    assert model.allows(call("a < b"))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": "^[0-9]{2}$"},
        {"type": "string", "format": "date"},
        {"enum": ["1", 2, "None", True]},
        {"anyOf": [{"type": "string", "pattern": "^[0-9]$"}, {"type": "integer", "minimum": 10, "maximum": 99}]},
        {"type": ["boolean", "null"]},
    ],
    ids=json.dumps,
)
def test_whatever_a_strict_grammar_allows_is_read_as_a_value_that_fits(model, schema):
    model.says("</s>")
    generator = random.Random(0)
    ask(model, schema, tool_choice="f")
    for _ in range(5):
        model.shard.script = [*random_walk(model.shard, generator), model.tokenizer.token_to_id("</s>")]
        [value] = values_of(ask(model, schema, tool_choice="f"))
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    "parameters",
    [
        {"const": {"a": "1"}},
        {"patternProperties": {"^a$": {"const": "1"}}, "required": ["a"], "additionalProperties": False},
        {"allOf": [{"properties": {"a": {"anyOf": [{"const": "1"}, {"const": [2]}]}}, "required": ["a"]}]},
    ],
    ids=json.dumps,
)
def test_a_strict_parameter_keeps_its_type_wherever_it_is_described(model, parameters):
    model.says("</s>")
    generator = random.Random(0)
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}]
    ask(model, {}, tools=tools, tool_choice="f")
    for _ in range(5):
        model.shard.script = [*random_walk(model.shard, generator), model.tokenizer.token_to_id("</s>")]
        [value] = values_of(ask(model, {}, tools=tools, tool_choice="f"))
        jsonschema.validate({"a": value}, parameters)
