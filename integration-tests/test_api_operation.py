"""What an operator sets and sees: the router's flags, its log, its metrics and the API's own description."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from prometheus_client.parser import text_string_to_metric_families

from api_client import events, example, operations, send_without_reading
from chat_families import CALLS, FAMILIES, TOOLS
from scripted_shard import FAILURE, ROUTER, scripted_model, write_tokenizer
from serving import wait_for

CHAT = {"messages": [{"role": "user", "content": "x"}], "max_tokens": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return FAMILIES["qwen"].save(tmp_path_factory.mktemp("model"))


def generate(model, route="/generate", inputs="x", **parameters):
    return model.http.post(route, json={"inputs": inputs, "parameters": {"max_new_tokens": 3} | parameters})


def test_flags_cap_a_request(folder):
    caps = {"max_best_of": 3, "max_stop_sequences": 1, "max_client_batch_size": 2, "validation_workers": 1}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in caps.items()]
    flags += ["--max-top-n-tokens=1", "--payload-limit=1000", "--disable-grammar-support"]
    with scripted_model(folder, *flags) as model:
        assert caps.items() <= model.http.get("/info").json().items()
        for name, most, more in [("best_of", 3, 4), ("stop", ["a"], ["a", "b"]), ("top_n_tokens", 1, 2)]:
            assert [generate(model, top_k=5, **{name: value}).status_code for value in (most, more)] == [200, 422]
        assert [generate(model, inputs="x" * size).status_code for size in (900, 1000)] == [200, 413]
        assert "disabled" in generate(model, grammar={"type": "regex", "value": "a"}).json()["error"]
        for route, body, error_type in [
            ("/v1/completions", {"prompt": ["a"] * 3}, "batch size exceeded"),
            ("/vertex", {"instances": [CHAT] * 3}, "batch size exceeded"),
            ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 2}, "validation"),
            ("/v1/chat/completions", CHAT | {"tools": TOOLS, "tool_choice": "required"}, "validation"),
        ]:
            assert model.http.post(route, json=body).json()["error_type"] == error_type


def test_best_of_takes_a_slot_for_each_answer(folder):
    with scripted_model(folder, "--max-best-of=3", max_concurrent_requests=2) as model:
        assert [generate(model, do_sample=True, best_of=count).status_code for count in (3, 2)] == [429, 200]


def test_prefill_is_empty_without_its_flag_and_the_log_says_why(folder):
    with scripted_model(folder) as model:
        assert generate(model, decoder_input_details=True).json()["details"]["prefill"] == []
        model.router.wait_for_log("--enable-prefill-logprobs")


def test_a_reply_names_the_model_that_gave_it(folder):
    with scripted_model(folder, "--served-model-name=eel", env={"COMPUTE_TYPE": "2-abacus"}) as model:
        for route, body in [
            ("chat/completions", CHAT),
            ("completions", {"prompt": "x", "max_tokens": 1}),
            ("responses", {"input": "x", "max_output_tokens": 1}),
            ("messages", CHAT),
        ]:
            reply = model.http.post(f"/v1/{route}", json=body | {"model": "my-sql-lora"})
            assert (reply.json()["model"], reply.headers["x-compute-type"]) == ("eel", "2-abacus")
        assert [listed.id for listed in model.openai.models.list()] == ["eel"]


def logged(model, request_id):
    """Waits for a request's line in the JSON log, and returns it parsed."""
    return json.loads(model.router.wait_for_log(f'"request_id":{json.dumps(request_id)}'))


def test_every_request_has_an_id_and_a_line_in_the_log(folder):
    with scripted_model(folder, "--json-output") as model:
        given = 'its own "id"'
        reply = model.http.post("/v1/chat/completions", json=CHAT, headers={"x-request-id": given})
        line = logged(model, reply.headers["x-request-id"])
        expected = {"request_id": given, "route": "/v1/chat/completions", "finish_reason": "length"}
        assert line.items() >= (expected | {"level": "INFO", "message": "Success", "generated_tokens": 3}).items()
        assert 0 < line["inference_time"] <= line["total_time"]

        reply = model.http.post("/generate", json={"inputs": "private words", "parameters": {"top_p": 7}})
        expected = {"message": "Refused", "route": "/generate", "status": 422, "parameter": "top_p"}
        assert logged(model, reply.headers["x-request-id"]).items() >= expected.items()

        with send_without_reading(model.router, "/generate", {"inputs": "x"}, {"x-request-id": "leaves"}):
            wait_for(lambda: model.shard.admitted[1:], "the request to start")
        assert logged(model, "leaves")["finish_reason"] == "cancelled"
        model.shard.script = [FAILURE]
        assert logged(model, generate(model).headers["x-request-id"])["finish_reason"] == "error"
        model.router.drain()
        assert model.router.log.count('"request_id":') == 4
        assert "private words" not in model.router.log


def test_refusals_are_all_counted_and_a_flood_of_them_is_not_all_logged(folder):
    with scripted_model(folder, env={"API_KEY": "key"}) as model:
        ids = {generate(model).headers["x-request-id"] for _ in range(200)}
        assert (len(ids), scrape(model)['benthic_refused_requests_total{status="401"}']) == (200, 200)
        model.http.get("/nowhere")
        model.router.drain()
        assert "/nowhere" in model.router.log
        assert 20 <= model.router.log.count("unauthorized") < 200


@pytest.mark.parametrize(("flags", "cached"), [((), 32), (("--no-prefix-caching",), 0)])
def test_prefix_caching_can_be_turned_off(folder, flags, cached):
    with scripted_model(folder, *flags) as model:
        _, again = (model.openai.completions.create(model="tgi", prompt="x" * 40, max_tokens=1) for _ in range(2))
        assert again.usage.prompt_tokens_details.cached_tokens == cached


def test_a_given_tokenizer_config_beats_the_models_own_template(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("own")
    (other := tmp_path / "other.json").write_text(
        json.dumps({"chat_template": "{{ bos_token }}", "bos_token": "<end>"})
    )
    with scripted_model(tmp_path, "--tokenizer-config-path", other) as model:
        assert model.http.post("/chat_tokenize", json=CHAT).json()["templated_text"] == "<end>"
    command = [ROUTER, "--check", "--model-path", tmp_path, "--tokenizer-config-path", tmp_path / "absent.json"]
    assert "absent.json" in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_suffix_uses_the_models_infill_tokens(tmp_path):
    write_tokenizer(tmp_path, added=["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"], add_bos_token=True)
    with scripted_model(tmp_path) as model:
        model.openai.completions.create(model="tgi", prompt="a", suffix="c", max_tokens=1)
        assert model.prompt == "<s><｜fim▁begin｜>a<｜fim▁hole｜>c<｜fim▁end｜>"


def scrape(model):
    """Returns the value of each series at /metrics, by its name and labels. Prometheus's parser checks the format."""
    text = model.http.get("/metrics").text
    assert list(text_string_to_metric_families(text))
    samples = (line.rsplit(" ", 1) for line in text.splitlines() if line and not line.startswith("#"))
    return {name: float(value) for name, value in samples}


def failures(samples):
    """Returns the count of failed requests for each value of the `err` label."""
    prefix = "tgi_request_failure"
    return {name.split('"')[1]: value for name, value in samples.items() if name.startswith(prefix)}


def test_metrics_start_at_zero_and_count_what_happens(folder):
    with scripted_model(folder, "--max-batch-size=1", "--max-total-tokens=100000", max_concurrent_requests=2) as model:
        before = scrape(model)
        not_zero = {series.partition("{")[0] for series, value in before.items() if value}
        assert not_zero == {"tgi_batch_max_total_tokens", "benthic_cache_blocks", "benthic_model_info"}
        bounds = [name.split('"')[1] for name in before if name.startswith("tgi_request_queue_duration_bucket")]
        assert list(map(float, bounds)) == pytest.approx([*(0.0001 * 1.5**k for k in range(1, 36)), float("inf")])

        def gauges():
            samples = scrape(model)
            return samples["tgi_batch_current_size"], samples["tgi_queue_size"]

        with ThreadPoolExecutor() as pool:
            with send_without_reading(model.router, "/generate", {"inputs": "x"}):
                wait_for(lambda: gauges() == (1, 0), "the first request to run")
                waiting = pool.submit(model.http.post, "/v1/completions", json={"prompt": "abcde", "max_tokens": 3})
                wait_for(lambda: gauges() == (1, 1), "the second request to wait")
                refused = generate(model)
                assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            waiting.result().raise_for_status()
        generate(model, top_k=0)
        model.http.post("/v1/chat/completions", json=CHAT | {"messages": [{"role": "eel", "content": "x"}]})
        model.shard.script = [FAILURE]
        generate(model)

        after = scrape(model)
        assert after.keys() == before.keys()
        once = dict.fromkeys(["validation", "overloaded", "template", "generation", "dropped"], 1)
        assert failures(after) == once | {"incomplete": 0}
        expected = {"count": 6, "success": 1, "duration_count": 1, "generated_tokens_sum": 3, "input_length_sum": 7}
        assert {name: after[f"tgi_request_{name}"] for name in expected} == expected
        assert after['tgi_request_generated_tokens_bucket{le="1000"}'] == 1
        assert gauges() == (0, 0)


def test_the_documents_examples_and_their_replies_fit_its_schemas(folder):
    with scripted_model(folder) as model:
        model.says(f"<think>a</think>b{FAMILIES['qwen'].write(CALLS)}</s>")
        components = model.http.get("/api-doc/openapi.json").json()["components"]

        def check(value, content):
            jsonschema.validate(value, content["schema"] | {"components": components})

        for method, path, operation in operations(model):
            request = example(operation)
            if path == "/v1/chat/completions":
                request = request | {"tools": TOOLS, "max_tokens": 500, "logprobs": True}
            if request:
                check(request, operation["requestBody"]["content"]["application/json"])
                check(
                    model.http.post(path, json={}).json(),
                    operation["responses"]["default"]["content"]["application/json"],
                )
            for media_type, content in operation["responses"]["200"].get("content", {}).items():
                streams = media_type == "text/event-stream"
                reply = model.http.request(method, path, json=request and request | {"stream": streams})
                assert reply.headers["content-type"].startswith(media_type)
                if streams:
                    data = content["schema"]["properties"]["data"]
                    chunk, *last = data.get("anyOf", [data])
                    for event in events(reply):
                        check(event, {"schema": {"anyOf": [chunk["contentSchema"], *last]}})
                else:
                    check(reply.json() if "json" in media_type else reply.text, content)
        assert "swagger-ui" in model.http.get("/docs", follow_redirects=True).text
