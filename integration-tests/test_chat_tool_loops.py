"""An agent's tool loop hits the prefix cache, in the last turn's prompt and in the model's own answer."""

import pytest

from chat_families import FAMILIES
from conversations import render
from scripted_shard import scripted_model
from tool_loops import AGENTS, assert_loop_hits_the_cache

V3_1 = FAMILIES["deepseek-v3.1"]
OFFERED = [{"function": {"name": "read_file", "parameters": {"properties": {"path": {}, "all": {"default": False}}}}}]


@pytest.mark.parametrize(("reasoning", "turns"), [("Let me see.</think>", 20), (None, 4)])
@pytest.mark.parametrize("name", ["deepseek-v3.2", "deepseek-v4"])
def test_the_built_in_formats(tmp_path, name, reasoning, turns):
    with scripted_model(FAMILIES[name].save(tmp_path)) as model:
        for agent in AGENTS:
            assert_loop_hits_the_cache(model, FAMILIES[name], agent, reasoning=reasoning, turns=turns)


@pytest.mark.parametrize("name", ["deepseek-v3", "plain", "functionary"])
def test_templates(tmp_path, name):
    with scripted_model(FAMILIES[name].save(tmp_path)) as model:
        for agent in AGENTS:
            assert_loop_hits_the_cache(model, FAMILIES[name], agent, turns=6)


@pytest.fixture(scope="module")
def v3_1(tmp_path_factory):
    with scripted_model(V3_1.save(tmp_path_factory.mktemp("model"))) as model:
        yield model


def prompt_after(model, answer, edit=lambda call: call):
    """Has the model give an answer, and renders it again once `edit` has been applied to its one call."""
    model.says(f"{answer}</s>")
    messages = [{"role": "user", "content": "Go."}]
    reply = model.http.post("/v1/chat/completions", json={"messages": messages, "tools": OFFERED}).json()
    message = reply["choices"][0]["message"]
    messages.append(message | {"tool_calls": [edit(*message["tool_calls"])]})
    return render(model, {"messages": messages, "tools": OFFERED, "add_generation_prompt": False})


def test_only_a_call_that_comes_back_unchanged_is_written_as_the_model_wrote_it(v3_1):
    def written(path="a", name="read_file"):
        return V3_1.write([(name, {"path": path})])

    def with_function(**fields):
        return lambda call: call | {"function": call["function"] | fields}

    answer = "So. \n" + written().replace(": ", ":")
    assert prompt_after(v3_1, answer, with_function(arguments={"path": "a"})).endswith(f"{answer}</s>")
    assert prompt_after(v3_1, answer, with_function(arguments={"path": "b"})).endswith(f"So.{written('b')}</s>")
    assert prompt_after(v3_1, answer, with_function(arguments={"all": False, "path": "a"})).endswith(f"{answer}</s>")
    assert '"all": true' in prompt_after(v3_1, answer, with_function(arguments={"all": True, "path": "a"}))
    renamed = with_function(name="f", arguments={"path": "a"})
    assert prompt_after(v3_1, answer, renamed).endswith(f"So.{written(name='f')}</s>")
    unknown = prompt_after(v3_1, f"So. \n{written()}", lambda call: call | {"id": "call_0"})
    assert unknown.endswith(f"So.{written()}</s>")


@pytest.mark.parametrize("spelled", ["<mark>", "</think>", "<｜tool▁sep｜>"])
def test_a_control_token_in_remembered_arguments_stays_text(v3_1, spelled):
    def count_in_history(path):
        # The model spells the token out, one character at a time.
        head, tail = f"So. {V3_1.write([('read_file', {'path': '?'})])}</s>".split("?")
        v3_1.shard.script = [id for text in (head, *path, tail) for id in v3_1.tokenizer.encode(text).ids]
        request = {"messages": [{"role": "user", "content": "Go."}], "tools": OFFERED}
        answer = v3_1.http.post("/v1/chat/completions", json=request).json()["choices"][0]["message"]
        request["messages"].append(answer)
        shown = v3_1.http.post("/chat_tokenize", json=request).json()
        assert f'"{path}"' in shown["templated_text"]
        return [token["id"] for token in shown["tokenize_response"]].count(v3_1.tokenizer.token_to_id(spelled))

    assert count_in_history(spelled) == count_in_history("plain")
