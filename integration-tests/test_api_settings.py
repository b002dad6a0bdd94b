"""Sampling defaults for the settings that a request omits, and refusals of the settings that its route ignores."""

import json

import pytest

from chat_families import FAMILIES
from scripted_shard import scripted_model

CHAT = {"messages": [{"role": "user", "content": "x"}], "max_tokens": 1}
V1 = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "x", "max_tokens": 1},
    "/v1/responses": {"input": "x", "max_output_tokens": 1},
    "/v1/messages": CHAT,
}
GENERATE = {"inputs": "x", "parameters": {"max_new_tokens": 1}}
EVERY_ROUTE = V1 | {"/generate": GENERATE, "/invocations": CHAT, "/vertex": {"instances": [GENERATE]}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = FAMILIES["qwen"].save(tmp_path_factory.mktemp("model"))
    recommended = {"do_sample": True, "temperature": 0.25, "top_p": 0.75, "top_k": 20, "max_new_tokens": 2}
    (folder / "generation_config.json").write_text(json.dumps(recommended))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    with scripted_model(folder) as model:
        yield model


def sampling(model, route, body):
    """Sends a request, and returns the temperature, top_p and top_k that the shard got."""
    model.http.post(route, json=body).raise_for_status()
    settings = model.shard.admitted[-1].sampling
    return settings.temperature, settings.top_p, settings.top_k


@pytest.mark.parametrize("route", V1)
def test_the_models_recommendations_fill_what_a_request_leaves_out(model, route):
    assert sampling(model, route, V1[route] | {"top_p": None}) == (0.25, 0.75, 20)
    assert sampling(model, route, V1[route] | {"temperature": 1, "top_p": 1, "top_k": 0}) == (1, 0, 0)


def test_the_recommendations_are_logged_and_echoed_and_leave_tgis_routes_and_lengths_alone(model):
    model.router.wait_for_log("temperature 0.25, top_k 20, top_p 0.75")
    assert model.http.post("/v1/responses", json=V1["/v1/responses"]).json()["temperature"] == 0.25
    assert sampling(model, "/generate", {"inputs": "x", "parameters": {"do_sample": True, "max_new_tokens": 1}}) == (
        1,
        0,
        0,
    )
    model.says("abcde</s>")
    assert model.openai.completions.create(model="tgi", prompt="x").choices[0].text == "abcde"


def test_a_flag_overrides_the_recommendations(folder):
    with scripted_model(folder, "--override-generation-config", '{"temperature": 0.5, "top_k": null}') as model:
        assert sampling(model, "/v1/chat/completions", CHAT) == (0.5, 0.75, 0)


@pytest.mark.parametrize("route", EVERY_ROUTE)
@pytest.mark.parametrize(
    ("name", "asks", "asks_nothing"),
    [
        ("max_new_tokens", 5, None),
        ("n_predict", 5, -1),
        ("repeat_penalty", 1.1, 1),
        ("adapter_id", "sql", ""),
        ("lora", [{"id": 0, "scale": 1}], []),
        ("mirostat", 2, 0),
        ("ebnf", 'root ::= "a"', None),
        ("options", {"num_predict": 5}, {"num_thread": 8}),
        ("extra_body", {"cache_salt": "a"}, {}),
    ],
)
def test_another_servers_setting_is_refused_by_name_unless_it_asks_for_nothing(model, route, name, asks, asks_nothing):
    refused = model.http.post(route, json=EVERY_ROUTE[route] | {name: asks})
    assert (refused.status_code in (400, 422), f"`{name}" in refused.text) == (True, True)
    model.http.post(route, json=EVERY_ROUTE[route] | {name: asks_nothing, "user": "a", "trace": {}}).raise_for_status()


@pytest.mark.parametrize(
    ("route", "more", "message"),
    [
        ("/v1/chat/completions", {"max_new_tokens": 5}, "`max_new_tokens` is not supported here: use `max_tokens`"),
        ("/v1/chat/completions", {"do_sample": False}, "a `temperature` of 0 is greedy"),
        ("/v1/chat/completions", {"system": "Be brief."}, "`system` is not supported"),
        ("/v1/messages", {"stop": ["a"]}, "use `stop_sequences`"),
        ("/v1/messages", {"guided_json": {}}, "`guided_json` is not supported"),
        ("/v1/messages", {"seed": 1}, "`seed` is not supported"),
        ("/generate", {"temperature": 0.5}, "`temperature` is not supported here: use `parameters.temperature`"),
        ("/generate", {"do_sample": True}, "use `parameters.do_sample`"),
        ("/v1/chat/completions", {"options": {"temperature": 0.5}}, "`options.temperature` is not supported here: use"),
        ("/generate", {"parameters": {"max_tokens": 5}}, "use `parameters.max_new_tokens`"),
        ("/generate", {"parameters": {"num_beams": 4}}, "`parameters.num_beams` is not supported"),
    ],
)
def test_a_setting_of_another_route_or_in_the_wrong_place_is_refused(model, route, more, message):
    assert message in model.http.post(route, json=EVERY_ROUTE[route] | more).text


def test_a_setting_may_be_repeated_under_other_names(model):
    same = {"max_new_tokens": 1, "repetition_penalty": 1.5, "repeat_penalty": 1.5, "do_sample": False, "temperature": 0}
    model.http.post("/v1/chat/completions", json=CHAT | same).raise_for_status()


@pytest.mark.parametrize(
    ("more", "is_served"),
    [
        ({"temp": 1}, False),
        ({"options": {"top_p": 1}}, False),
        ({"topK": 0}, False),
        ({"temp": 0.25, "topK": 20.0}, True),
        ({"temperature": 0.5, "temp": 1, "extra_body": {"temperature": 0.5}}, True),
    ],
)
def test_a_neutral_value_under_another_name_is_refused_if_the_models_default_would_replace_it(model, more, is_served):
    assert model.http.post("/v1/chat/completions", json=CHAT | more).is_success == is_served


def test_do_sample_must_agree_with_a_model_that_is_greedy_by_default(folder):
    with scripted_model(folder, "--override-generation-config", '{"temperature": 0}') as model:
        replies = [model.http.post("/v1/chat/completions", json=CHAT | {"do_sample": on}) for on in (False, True)]
        assert [reply.status_code for reply in replies] == [200, 400]


def test_a_list_of_biases_is_by_token_id(model):
    model.http.post("/v1/chat/completions", json=CHAT | {"logit_bias": [0, 0, -5]}).raise_for_status()
    assert dict(model.shard.admitted[-1].sampling.logit_bias) == {2: -5}


def test_other_servers_switches_for_reasoning_are_honoured(model):
    def prompt(**switch):
        model.http.post("/v1/chat/completions", json=CHAT | switch).raise_for_status()
        return model.prompt

    off = prompt(reasoning_effort="none")
    assert off != prompt()
    assert (
        off
        == prompt(enable_thinking=False)
        == prompt(reasoning={"enabled": False})
        == prompt(reasoning={"effort": "none"})
    )
