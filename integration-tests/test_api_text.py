"""Detokenisation, stop conditions and finish reasons, with a scripted shard that generates the tokens a test sets."""

import json

import pytest

from api_client import events
from scripted_shard import FAILURE, scripted_model, write_tokenizer

TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"


class Model:
    """A scripted model that is asked through several routes, all of which must give the same answer."""

    def __init__(self, scripted):
        self.tokenizer, self.shard, self.http, self.says = (
            scripted.tokenizer,
            scripted.shard,
            scripted.http,
            scripted.says,
        )

    def openai(self, **options):
        """Returns the text and the finish reason, on which OpenAI's two routes must agree, streamed and whole."""
        answers = set()
        for route, body, whole_text, chunk_text in [
            ("completions", {"prompt": "x"}, lambda c: c["text"], lambda c: c["text"]),
            (
                "chat/completions",
                {"messages": [{"role": "user", "content": "x"}]},
                lambda c: c["message"]["content"],
                lambda c: c["delta"]["content"],
            ),
        ]:
            body |= {"max_tokens": 100} | options
            [choice] = self.http.post(f"/v1/{route}", json=body).json()["choices"]
            answers.add((whole_text(choice), choice["finish_reason"]))
            *chunks, done = events(self.http.post(f"/v1/{route}", json=body | {"stream": True}))
            choices = [chunk["choices"][0] for chunk in chunks]
            assert done == "[DONE]"
            assert not any(choice["finish_reason"] for choice in choices[:-1])
            answers.add(("".join(map(chunk_text, choices)), choices[-1]["finish_reason"]))
        [answer] = answers
        return answer

    def tgi(self, **parameters):
        """Returns the text and the finish reason, on which /generate and /generate_stream must agree."""
        body = {"inputs": "x", "parameters": {"details": True, "max_new_tokens": 100} | parameters}
        whole = self.http.post("/generate", json=body).json()
        stream = list(events(self.http.post("/generate_stream", json=body)))
        tokens = [event["token"] for event in stream]
        assert tokens == whole["details"]["tokens"]
        joined = "".join(token["text"] for token in tokens if not token["special"])
        assert joined == stream[-1]["generated_text"] == whole["generated_text"]
        assert stream[-1]["details"]["finish_reason"] == whole["details"]["finish_reason"]
        return joined, whole["details"]["finish_reason"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = write_tokenizer(folder, chat_template=TEMPLATE, add_bos_token=True)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokenizer.token_to_id("<end>")]}))
    with scripted_model(folder) as scripted:
        yield Model(scripted)


@pytest.mark.parametrize("end", ["</s>", "<end>"])
def test_any_end_id_ends_the_answer(model, end):
    model.says(f"海 <mark>a{end}b")
    assert model.openai() == ("海 a", "stop")
    assert model.tgi() == ("海 a", "eos_token")


def test_an_answer_cut_inside_a_character_ends_with_a_replacement(model):
    model.says("a海")
    assert model.openai(max_tokens=3) == model.tgi(max_new_tokens=3) == ("a\ufffd", "length")


def test_a_stop_string_may_end_inside_a_token(model):
    model.says("to London now")
    assert model.openai(stop="Lond") == ("to ", "stop")
    assert model.openai(stop="Lond", include_stop_str_in_output=True) == ("to Lond", "stop")
    assert model.tgi(stop=["Lond"]) == ("to Lond", "stop_sequence")


def test_text_held_for_a_stop_string_that_never_comes_is_not_lost(model):
    model.says("1 2 3</s>")
    assert model.openai(stop=["2 4", "3 4"]) == ("1 2 3", "stop")
    assert model.openai(stop=["2 4"], max_tokens=4) == ("1 2 ", "length")


def test_a_special_token_stops_as_a_string_or_an_id(model):
    model.says("a<mark>b")
    assert model.openai(stop="<mark>") == ("a", "stop")
    assert model.openai(stop_token_ids=[model.tokenizer.token_to_id("<mark>")]) == ("a", "stop")
    assert model.tgi(stop=["<mark>"]) == ("a", "stop_sequence")


def test_the_end_can_be_ignored_and_special_tokens_kept(model):
    model.says("a</s>")
    assert model.openai(ignore_eos=True, max_tokens=4) == ("aa", "length")
    assert model.openai(ignore_eos=True, max_tokens=3, skip_special_tokens=False) == ("a</s>a", "length")


def test_no_stop_string_ends_an_answer_before_min_tokens(model):
    model.says("a.b.c.")
    assert model.openai(stop=".", min_tokens=2) == ("a.b", "stop")
    sampling = model.shard.admitted[-1].sampling
    assert (sampling.min_tokens, set(sampling.end_token_ids)) == (2, set(model.tokenizer.encode("</s><end>").ids))


def test_only_tgi_reports_length_for_an_end_token_at_the_limit(model):
    model.says("a</s>")
    assert model.openai(max_tokens=2) == ("a", "stop")
    assert model.tgi(max_new_tokens=2) == ("a", "length")


def test_an_id_that_the_tokenizer_lacks_has_no_text(model):
    model.says("ab</s>")
    model.shard.script.insert(1, 99_999)
    assert model.openai()[0] == model.tgi()[0] == "ab"


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/generate", {"inputs": "ab"}),
        ("/generate", {"inputs": "<s>ab"}),
        ("/generate", {"inputs": "xyzab", "parameters": {"truncate": 3}}),
        ("/v1/completions", {"prompt": "ab"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "ab"}]}),
    ],
)
def test_bos_comes_exactly_once(model, route, body):
    model.says("</s>")
    model.http.post(route, json=body).raise_for_status()
    assert model.shard.admitted[-1].token_ids == model.tokenizer.encode("<s>ab").ids


@pytest.mark.parametrize(
    ("body", "temperature"),
    [
        ({}, 1),
        ({"parameters": {}}, 0),
        ({"parameters": {"temperature": 1.0, "top_p": 1.0}}, 0),
        ({"parameters": {"do_sample": True, "temperature": 0}}, 0),
        ({"parameters": {"do_sample": False, "top_k": 5}}, 1),
        ({"parameters": {"temperature": 0.5}}, 0.5),
    ],
)
def test_tgi_samples_when_tgi_would(model, body, temperature):
    model.says("</s>")
    model.http.post("/generate", json={"inputs": "x"} | body).raise_for_status()
    assert model.shard.admitted[-1].sampling.temperature == temperature


def test_each_sampling_option_reaches_the_shard(model):
    model.says("</s>")
    shared = {"temperature": 2, "top_k": 7, "top_p": 0.5, "typical_p": 0.25, "repetition_penalty": 1.5, "seed": 9}
    openai_only = {"frequency_penalty": -1, "presence_penalty": 0.75, "min_p": 0.125, "logit_bias": {5: -3}}
    for route, body, expected in [
        ("/v1/completions", {"prompt": "x"} | shared | openai_only, shared | openai_only),
        (
            "/generate",
            {"inputs": "x", "parameters": shared | {"frequency_penalty": 1}},
            shared | {"relative_frequency_penalty": 1},
        ),
    ]:
        model.http.post(route, json=body).raise_for_status()
        assert {field.name: value for field, value in model.shard.admitted[-1].sampling.ListFields()} == expected


def test_a_failure_in_the_shard_reaches_its_client_in_the_routes_shape(model):
    model.shard.script = [70, FAILURE]
    expected = {"error": "Request failed during generation: the logits are not finite", "error_type": "generation"}
    whole = model.http.post("/generate", json={"inputs": "x"})
    assert (whole.status_code, whole.json()) == (424, expected)
    assert list(events(model.http.post("/generate_stream", json={"inputs": "x"})))[1:] == [expected]

    whole = model.http.post("/v1/completions", json={"prompt": "x"})
    assert (whole.status_code, whole.json()["error"]["message"]) == (500, expected["error"])
    stream = events(model.http.post("/v1/completions", json={"prompt": "x", "stream": True}))
    assert list(stream)[1:] == [whole.json(), "[DONE]"]

    model.says("a</s>")
    assert model.tgi() == ("a", "eos_token")
