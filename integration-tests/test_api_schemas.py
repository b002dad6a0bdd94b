"""Structured output from generated JSON schemas: a strict one is enforced or refused, and no other is refused."""

import json
import random
import re
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import UUID4, BaseModel, Field, SecretStr, WithJsonSchema, create_model

from chat_families import FAMILIES
from grammar_walks import random_walk
from random_schemas import ODD_KEYWORDS, random_schema
from scripted_shard import scripted_model


class Eel(BaseModel):
    kind: Literal["eel"] = "eel"
    is_electric: bool = False


class Ray(BaseModel):
    kind: Literal["ray"] = "ray"
    young: list["Ray"] = Field([], max_length=1)


# Some versions of pydantic write this schema for a Decimal.
DECIMAL = {"anyOf": [{"type": "number", "minimum": 0, "maximum": 9}, {"type": "string", "pattern": r"^(?!\.$)[\d.]+$"}]}
# zod writes this schema for a record.
RECORD = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}}
# zod writes this schema for an optional value.
OPTIONAL = {"anyOf": [{"not": {}}, {"type": "boolean"}]}
TYPES = {
    "zod-optional": Annotated[bool, WithJsonSchema(OPTIONAL)],
    "tagged-union": Annotated[Eel | Ray, Field(discriminator="kind")],
    "optional": Eel | None,
    "recursive": Ray,
    "tuple": tuple[bool, date],
    "free-formats": tuple[Path, bytes, SecretStr],
    "uuid4": UUID4,
    "int64": Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    "float64": Annotated[float, Field(gt=-1e308, lt=1e308)],
    "decimal": Annotated[Decimal, WithJsonSchema(DECIMAL)],
    "record": Annotated[dict[str, bool], WithJsonSchema(RECORD)],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted_model(FAMILIES["plain"].save(tmp_path_factory.mktemp("model"))) as model:
        yield model


def ask(model, json_schema):
    response_format = {"type": "json_schema", "json_schema": json_schema}
    return model.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1, "response_format": response_format})


def walk(model, generator):
    return model.tokenizer.decode(random_walk(model.shard, generator, model.tokenizer.encode('"]}').ids))


@pytest.mark.parametrize("name", TYPES)
def test_what_the_grammar_allows_is_valid(model, name):
    answer = create_model("Answer", value=(TYPES[name], ...))
    schema, generator = answer.model_json_schema(), random.Random(0)
    reply = ask(model, {"schema": schema, "strict": True})
    assert reply.status_code == 200, reply.text
    for _ in range(10):
        text = walk(model, generator)
        jsonschema.validate(json.loads(text), schema)
        answer.model_validate_json(text)


@pytest.mark.parametrize(
    ("type_", "reason"),
    [
        (set[int], "uniqueItems"),
        (dict[Literal["a", "b"], int], "propertyNames"),
        (Annotated[Any, WithJsonSchema(DECIMAL["anyOf"][1])], "look-around"),
        (Annotated[Any, WithJsonSchema({"oneOf": [{"type": "number"}, {"properties": {}}]})], "oneOf"),
    ],
)
def test_what_cannot_be_enforced_is_refused(model, type_, reason):
    reply = ask(model, {"schema": create_model("Answer", value=(type_, ...)).model_json_schema(), "strict": True})
    assert reply.status_code == 400
    assert reason in reply.json()["error"]["message"]


def test_random_strict_schemas_are_enforced_or_refused(model):
    generator, num_served = random.Random(0), 0
    for _ in range(100):
        schema = random_schema(generator)
        reply = ask(model, {"schema": schema, "strict": True})
        assert reply.is_success or re.search("no value fits|oneOf|Unsatisfiable", reply.text), reply.text
        num_served += reply.is_success
        for _ in range(3 * reply.is_success):
            jsonschema.validate(json.loads(walk(model, generator)), schema)
    assert num_served > 60


def test_random_schemas_that_are_not_strict_are_served(model):
    generator = random.Random(0)
    for _ in range(100):
        reply = ask(model, {"schema": random_schema(generator, is_odd=True)})
        assert reply.status_code == 200, reply.text
        json.loads(walk(model, generator))


@pytest.mark.parametrize("keywords", ODD_KEYWORDS, ids=json.dumps)
def test_the_rest_of_a_schema_is_enforced_beside_what_is_ignored(model, keywords):
    schema = {"properties": {"odd": {"allOf": [keywords]}, "sea": {"enum": ["red"]}}, "required": ["sea"]}
    assert ask(model, {"schema": schema, "strict": False}).status_code == 200
    assert list(map(model.allows, ['{"sea": "red"}', '{"sea": "dead"}', "{}"])) == [True, False, False]


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1, 2], ["a"]),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 2.5, "a"),
        ({"type": "string", "format": "url", "maxLength": 3}, "a.b", "a.bc"),
        ({"type": "string", "pattern": "^(?!a)", "minLength": 1}, "b", ""),
        ({"properties": {"a": {"type": "any", "required": True}}}, {"a": [1]}, {}),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"items": [{"type": "null"}], "additionalItems": False}, [None], [None, None]),
        ({"properties": {"a": {"$ref": "#/nowhere"}, "b": False}}, {"a": 1}, {"b": 1}),
        ({"properties": {"a": {"type": "string", "enum": [1]}, "b": {"const": 1}}}, {"a": 1}, {"b": 2}),
        ({"required": ["a"], "additionalProperties": False}, {"a": 1}, {}),
        ({"properties": {"a": {"$ref": "#"}}, "required": ["a"]}, {"a": 1}, {}),
        (
            {
                "$id": "urn:a",
                "items": {"$ref": "urn:b#n"},
                "$defs": {"b": {"$id": "urn:b", "$anchor": "n", "const": 1}},
            },
            [1],
            [2],
        ),
        ({"properties": {"a": {"enum": list(range(100_000))}, "b": {"const": 1}}}, {"a": 1}, {"b": 2}),
        ({"type": "object", "allOf": [{"anyOf": [{"required": [f"a{i}"]}, {}]} for i in range(40)]}, {"a1": 1}, []),
    ],
)
def test_a_schema_that_is_not_strict_keeps_its_meaning(model, schema, allowed, forbidden):
    assert ask(model, {"schema": schema}).status_code == 200
    assert model.allows(json.dumps(allowed))
    assert not model.allows(json.dumps(forbidden))


INTEGER = {"type": "integer"}
CLOSED_MAP = {"type": "object", "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        ({"items": {"type": "string"}, "enum": [["a"], [1], None]}, ["a"], [1]),
        ({"properties": {"a": {"minimum": 2}}, "enum": [{"a": 1}, {"a": 2.5, "b": []}]}, {"a": 2.5, "b": []}, {"a": 1}),
        ({"oneOf": [{"const": []}, {"type": "array", "minItems": 1, "items": INTEGER}]}, [], ["a"]),
        ({"oneOf": [{"enum": [index], "title": "Port"} for index in range(2000)]}, 1999, 2000),
        ({"properties": {"a\x7f": {"const": "\x7f"}}}, {"a\x7f": "\x7f"}, {"a": "\x7f"}),
        (CLOSED_MAP | {"patternProperties": {r"^\p{L}+$": INTEGER}}, {"é": 1}, {"1": 1}),
        (CLOSED_MAP | {"patternProperties": {"^.{1,1024}$": INTEGER}}, {"a": 1}, {"": 1}),
        (CLOSED_MAP | {"patternProperties": {r"^[\w-.]+$": INTEGER}, "required": ["a-b"]}, {"a-b": 1}, {"a-b": ""}),
        ({"items": {"id": "row", "items": {"$ref": "#/definitions/n"}}, "definitions": {"n": INTEGER}}, [[1]], [[""]]),
        ({"type": "integer", "extends": "Number"}, 1, ""),
    ],
)
def test_an_unusual_strict_schema_is_enforced(model, schema, allowed, forbidden):
    reply = ask(model, {"schema": schema, "strict": True})
    assert reply.status_code == 200, reply.text
    assert [model.allows(json.dumps(value, ensure_ascii=False)) for value in (allowed, forbidden)] == [True, False]


def test_an_answer_has_inherited_keys_where_the_schema_has_them(model):
    base = {"allOf": [{"properties": {"reason": INTEGER}, "required": ["reason"]}]}
    own = {"properties": {"verdict": INTEGER}, "required": ["verdict"]}
    texts = ['{"reason": 1, "verdict": 1}', '{"verdict": 1, "reason": 1}']
    for schema, expected in [(base | own, [True, False]), (own | base, [False, True])]:
        assert ask(model, {"schema": schema, "strict": True}).status_code == 200
        assert list(map(model.allows, texts)) == expected


def test_no_comma_is_allowed_once_a_pattern_has_no_name_left(model):
    schema = CLOSED_MAP | {"patternProperties": {"^(x|y)$": INTEGER}, "required": ["x", "y"]}
    assert ask(model, {"schema": schema, "strict": True}).status_code == 200
    ids = model.tokenizer.encode('{"x": 1, "y": 2,').ids
    assert model.shard.matcher().try_consume_tokens(ids) == len(ids) - 1


def test_only_so_many_subschemas_are_read(model):
    schema = {"properties": {"a": {"const": [0] * 70_000}, "b": INTEGER}}
    assert ask(model, {"schema": schema, "strict": True}).status_code == 400
    assert ask(model, {"schema": schema}).status_code == 200
    assert list(map(model.allows, ['{"a": [0], "b": 1}', '{"b": ""}'])) == [True, False]


def test_a_grammar_that_nothing_fits_is_refused_in_plain_words(model):
    reply = model.http.post("/v1/completions", json={"prompt": "a", "guided_grammar": "start: start"})
    assert reply.json()["error"]["message"].endswith("it allows no next token")


def test_a_pattern_may_rule_out_all_of_an_option(model):
    schema = {"anyOf": [{"const": "bool"}, {"const": "integer"}], "pattern": "^int"}
    assert ask(model, {"schema": schema, "strict": True}).status_code == 200
    assert list(map(model.allows, ['"integer"', '"bool"'])) == [True, False]


def test_true_is_a_schema(model):
    assert ask(model, {"schema": True}).status_code == 200
    assert list(map(model.allows, ["[1]", "[1"])) == [True, False]


def test_a_schema_with_no_flag_is_strict_except_in_openais_form(model):
    schema = {"type": "array", "uniqueItems": True}
    messages = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    json_schema = {"type": "json_schema", "schema": schema}
    for route, body, is_served in [
        ("/generate", {"inputs": "Hi", "parameters": {"grammar": {"type": "json", "value": schema}}}, False),
        ("/v1/messages", messages | {"output_config": {"format": json_schema}}, False),
        ("/v1/chat/completions", messages | {"guided_json": schema}, False),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 1, "text": {"format": json_schema}}, True),
        ("/v1/responses", {"input": "Hi", "text": {"format": json_schema | {"strict": True}}}, False),
    ]:
        reply = model.http.post(route, json=body)
        assert reply.is_success if is_served else "uniqueItems" in reply.text, (route, reply.text)


@pytest.mark.parametrize(
    "bad",
    [
        {"properties": {"a": {"pattern": r"\p{Nonsense}"}}},
        {"properties": {f"{i:0200}": {} for i in range(4000)}},
        {"type": "string"},
    ],
    ids=["refused-by-llguidance", "too-large", "not-an-object"],
)
def test_a_bad_tool_does_not_weaken_a_strict_one(model, bad):
    good = {"properties": {"a": {"type": "string", "pattern": "^x$"}}}
    functions = [{"name": "bad", "parameters": bad}, {"name": "good", "parameters": good, "strict": True}]
    tools = [{"type": "function", "function": function} for function in functions]
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "tools": tools, "tool_choice": "required"}
    reply = model.http.post("/v1/chat/completions", json=body)
    assert reply.status_code == 200, reply.text
    calls = [("bad", {"a": "y"}), ("good", {"a": "x"}), ("good", {"a": "y"}), ("bad", "y")]
    assert [model.allows(FAMILIES["plain"].write([call])) for call in calls] == [True, True, False, False]


def test_descriptions_do_not_count_against_a_grammars_size(model):
    schema = {"properties": {"description": {"const": 1, "description": "deep " * 200_000}}}
    assert ask(model, {"schema": schema}).status_code == 200
    assert list(map(model.allows, ['{"description": 1}', '{"description": 2}'])) == [True, False]


def test_a_long_enum_takes_no_more_room_than_its_json(model):
    values = [f"{number:016x}" for number in range(24_000)]
    assert ask(model, {"schema": {"enum": values}, "strict": True}).status_code == 200
    assert [model.allows(json.dumps(text)) for text in (values[0], values[-1], "f" * 16)] == [True, True, False]


def test_a_schema_in_the_wrong_place_is_refused(model):
    reply = ask(model, Eel.model_json_schema())
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "response_format")


def test_a_reasoning_budget_goes_with_many_bounded_values(tmp_path):
    schema = {"properties": {f"a{bound}": {"type": "integer", "maximum": bound} for bound in range(300)}}
    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 9,
        "thinking": {"type": "enabled", "budget_tokens": 3},
        "response_format": {"type": "json", "value": schema},
    }
    with scripted_model(FAMILIES["deepseek-v3.1"].save(tmp_path)) as model:
        reply = model.http.post("/v1/chat/completions", json=body)
        assert reply.status_code == 200, reply.text
        assert list(map(model.allows, ['Hm</think>{"a7": 7}', 'Hm</think>{"a7": 8}'])) == [True, False]
