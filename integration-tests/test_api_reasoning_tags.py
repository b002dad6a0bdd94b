"""Mistral's models put their reasoning between the special tokens `[THINK]` and `[/THINK]`."""

from dataclasses import replace

import pytest

from chat_families import CALLS, FAMILIES, TOOLS
from scripted_shard import scripted_model

INSTRUCTIONS = "{% if not messages %}Reason between [THINK] and [/THINK].{% endif %}"
DEVSTRAL = FAMILIES["devstral"]
FAMILY = replace(
    DEVSTRAL, template=INSTRUCTIONS + DEVSTRAL.template, markers=(*DEVSTRAL.markers, "[THINK]", "[/THINK]")
)
QUESTION = {"role": "user", "content": "Dive!"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted_model(FAMILY.save(tmp_path_factory.mktemp("model"), "special")) as model:
        yield model


def ask(model, **options):
    reply = model.http.post("/v1/chat/completions", json={"messages": [QUESTION], "max_tokens": 1000} | options)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]


def test_reasoning_is_split_from_the_answer(model):
    model.says("[THINK]Hm.[/THINK]Yes.</s>")
    message = ask(model)
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Yes.")


def test_a_grammar_applies_only_after_the_reasoning(model):
    model.says("</s>")
    ask(model, tools=TOOLS, tool_choice="required")
    assert model.allows(f"[THINK]Hm.[/THINK]{FAMILY.write(CALLS)}")
    assert not model.allows("[THINK]Hm.[/THINK]No.")


def test_turning_reasoning_off_closes_it_in_the_models_own_tags(model):
    model.says("</s>")
    ask(model, reasoning_effort="none")
    assert model.prompt.split()[-2:] == ["[THINK]", "[/THINK]"]


def test_a_system_prompt_keeps_the_tags_as_tokens(model):
    model.says("</s>")
    ask(model, messages=[{"role": "system", "content": "Use [THINK]."}, QUESTION | {"content": "[/THINK]"}])
    ids = model.shard.admitted[-1].token_ids
    assert [model.tokenizer.token_to_id(tag) in ids for tag in ("[THINK]", "[/THINK]")] == [True, False]
