"""A grammar lets the model write an object's keys in any order, once each, as JSON and in every tool-call syntax.

Only an answer's required keys keep the schema's order among themselves.
"""

import json
from itertools import permutations

import jsonschema
import pytest

from chat_families import FAMILIES
from scripted_shard import scripted_model

INTEGER = {"type": "integer"}
RANGE = {"type": "object", "properties": {"end": INTEGER, "start": INTEGER, "step": INTEGER}}
CLOSED = {"additionalProperties": False}
MEMBERS = {"end": 9, "start": 3, "step": 1, "note": "x"}
# Each schema says exactly which keys it allows, so that a validator can judge the grammar both ways.
SCHEMAS = {
    "optional": RANGE | CLOSED,
    "required": RANGE | CLOSED | {"required": ["step", "end"]},
    "open": RANGE | {"required": ["start"], "additionalProperties": {"type": "string"}},
    "patterns": {"patternProperties": {"^st": INTEGER, "t": {"minimum": 2}}, "properties": {"end": {}}} | CLOSED,
    "counted": RANGE | CLOSED | {"required": ["end"], "minProperties": 2, "maxProperties": 2},
    "counted-open": RANGE | {"additionalProperties": True, "minProperties": 1, "maxProperties": 3},
    "all-of": {"allOf": [{"$ref": "#/$defs/range"}, {"properties": {"note": {}}}], "$defs": {"range": RANGE}},
    "any-of": {"anyOf": [{"properties": {name: {}}, "required": [name]} for name in MEMBERS]},
    "one-of": {"oneOf": [RANGE | CLOSED | {"required": ["end"]}, {"required": ["note"]}], "type": "object"},
}
OBJECTS = [dict(members) for count in range(5) for members in permutations(MEMBERS.items(), count)]


class Answer:
    """Objects as the whole answer."""

    def __init__(self, model):
        self.model = model

    def ask(self, schema, strict=True):
        self.post(response_format={"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}})

    def post(self, **fields):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "thinking": {"type": "disabled"}}
        reply = self.model.http.post("/v1/chat/completions", json=body | fields)
        assert reply.status_code == 200, reply.text

    def write(self, value):
        return json.dumps(value)

    def allows(self, value):
        return self.model.allows(self.write(value))


class Call(Answer):
    """Objects as the arguments of a forced call."""

    def __init__(self, model, family):
        self.model, self.family = model, family

    def ask(self, schema, strict=True):
        tool = {"type": "function", "function": {"name": "read", "parameters": schema, "strict": strict}}
        self.post(tools=[tool], tool_choice="required")

    def write(self, value):
        return self.family.write([("read", value)])


@pytest.fixture(scope="module", params=["answer", "deepseek-v3.1", "deepseek-v4", "llama"])
def form(request, tmp_path_factory):
    family = FAMILIES["plain" if request.param == "answer" else request.param]
    with scripted_model(family.save(tmp_path_factory.mktemp("model"))) as model:
        yield Answer(model) if request.param == "answer" else Call(model, family)


@pytest.mark.parametrize("name", SCHEMAS)
def test_an_object_is_allowed_in_any_order_if_it_is_valid(form, name):
    form.ask(SCHEMAS[name])
    validator = jsonschema.Draft202012Validator(SCHEMAS[name])
    expected = list(filter(validator.is_valid, OBJECTS))
    if name == "required" and not isinstance(form, Call):
        expected = [value for value in expected if list(value).index("end") < list(value).index("step")]
    assert list(filter(form.allows, OBJECTS)) == expected


def test_nested_objects_take_any_order(form):
    form.ask({"properties": {"next": {"$ref": "#"}, "ranges": {"items": {"anyOf": [RANGE, {"type": "null"}]}}}})
    assert form.allows({"ranges": [None, {"start": 3, "end": 9}], "next": {"ranges": [], "next": {}}})
    assert not form.allows({"ranges": [{"start": 3, "end": "9"}]})


@pytest.mark.parametrize("name", ["optional", "required", "open"])
def test_a_listed_key_comes_only_once(form, name):
    form.ask(SCHEMAS[name] | {"required": ["end"]})
    text = form.write({"end": 9, "start": 3, "step": 1})
    assert form.model.allows(text)
    assert not form.model.allows(text.replace("step", "end"))
    assert not form.model.allows(text.replace("step", "start"))


def test_an_object_that_lists_its_keys_gets_no_others(form):
    form.ask(RANGE, strict=False)
    assert not form.allows({"start": 3, "stpe": 1})


def test_a_key_that_only_an_ignored_keyword_names_can_be_written(form):
    form.ask(RANGE | {"if": {"required": ["step"]}, "then": {"properties": {"unit": {}}}}, strict=False)
    assert form.allows({"unit": "m", "step": 1})


@pytest.mark.parametrize(("num_required", "num_optional"), [(0, 64), (64, 0), (30, 200), (150, 150)])
def test_a_wide_object_loses_no_key(form, num_required, num_optional):
    required, optional = [f"r{i}" for i in range(num_required)], [f"o{i}" for i in range(num_optional)]
    form.ask({"properties": dict.fromkeys(optional + required, INTEGER), "required": required})
    # Beyond 64, the last required keys keep their order among themselves.
    in_order = required[::-1] if num_required <= 64 else required[49::-1] + required[50:]
    if not isinstance(form, Call):
        in_order = required
    assert form.allows(dict.fromkeys(optional[::-2] + in_order + optional[-2::-2], 1))
    for missing in required[:1] + required[-1:]:
        assert not form.allows({name: 1 for name in required if name != missing})
