"""Structured output from generated JSON schemas: all that the grammar allows is valid, or the schema is refused."""

import json
import random
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import UUID4, BaseModel, Field, SecretStr, WithJsonSchema, create_model

from chat_families import FAMILIES
from grammar_walks import random_walk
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
TYPES = {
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


@pytest.mark.parametrize("name", TYPES)
def test_what_the_grammar_allows_is_valid(model, name):
    answer = create_model("Answer", value=(TYPES[name], ...))
    schema, generator = answer.model_json_schema(), random.Random(0)
    reply = ask(model, {"schema": schema})
    assert reply.status_code == 200, reply.text
    for _ in range(10):
        text = model.tokenizer.decode(random_walk(model.shard, generator, model.tokenizer.encode('"]}').ids))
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


def test_descriptions_do_not_count_against_a_grammars_size(model):
    schema = {"properties": {"description": {"const": 1, "description": "deep " * 200_000}}}
    assert ask(model, {"schema": schema}).status_code == 200
    assert list(map(model.allows, ['{"description": 1}', '{"description": 2}'])) == [True, False]


def test_a_schema_in_the_wrong_place_is_refused(model):
    reply = ask(model, Eel.model_json_schema())
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "response_format")
