"""Access control: API keys, TLS, allowed origins and hosts, and the isolation of callers in the prefix cache."""

import codecs
import itertools
import os
import ssl
import subprocess

import httpx
import pytest

from api_client import example, operations
from certificates import write_certificate
from chat_families import FAMILIES
from scripted_shard import ROUTER, scripted_model, serve_scripted
from serving import scrape

ORIGIN = {"Origin": "https://app.example"}
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return FAMILIES["qwen"].save(tmp_path_factory.mktemp("model"))


def refusal(folder, *flags, **variables):
    """Runs the router's `--check`, which must fail, and returns its error message."""
    command = [ROUTER, "--check", "--model-path", folder, *flags]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 1
    return done.stderr


def test_the_key_guards_every_route_that_does_work(folder):
    with scripted_model(folder, env={"API_KEY": "Secret-1\n", "LOG_LEVEL": "debug"}) as model:
        for method, path, operation in operations(model):
            for headers, is_right in [
                ({}, False),
                ({"Authorization": "Bearer secret-1"}, False),
                ({"Authorization": "Secret-1"}, False),
                ({"x-api-key": ""}, False),
                ({"Authorization": "bearer Secret-1"}, True),
                ({"x-api-key": "Secret-1"}, True),
            ]:
                reply = model.http.request(method, path, json=example(operation), headers=headers)
                assert reply.status_code == (200 if method == "get" or is_right else 401), (path, headers)
        assert model.http.post("/generate", json={}).content == b""
        assert model.http.post("/v1/completions", json={}).json()["error"]["code"] == "invalid_api_key"
        model.router.drain()
        assert "Requests need the API key" in model.router.log
        assert "ecret-1" not in model.router.log


def test_a_key_file_is_read_as_an_editor_saves_it(folder, tmp_path):
    (keys := tmp_path / "keys").write_bytes(codecs.BOM_UTF8 + b"one\r\n\r\n# retired\r\n  t#wo  # the second team\r\n")
    with scripted_model(folder, "--api-key-file", keys, env={"API_KEY": "three"}) as model:
        for key, status in [("one", 200), ("t#wo", 200), ("three", 200), ("# retired", 401), ("", 401)]:
            assert model.http.post("/tokenize", json={"inputs": "x"}, headers={"x-api-key": key}).status_code == status


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "does not exist"), ("\n# none yet\n", "holds no key"), ("a\nalice hunter2", "line 2")],
)
def test_a_missing_empty_or_malformed_source_of_keys_is_refused(folder, tmp_path, content, message):
    if content:
        (tmp_path / "keys").write_text(content)
    error = refusal(folder, "--api-key-file", tmp_path / "keys")
    assert message in error
    assert "hunter2" not in error
    assert "API_KEY is empty" in refusal(folder, API_KEY=" ")


def test_https(folder, tmp_path):
    (certificate, key), (_, other_key) = write_certificate(tmp_path), write_certificate(tmp_path, "other")
    with serve_scripted(folder, "--tls-cert", certificate, "--tls-key", key) as (router, _):
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{router.url}/health", trust_env=False)
        with httpx.Client(verify=ssl.create_default_context(cafile=certificate), trust_env=False) as http:
            request = {"prompt": "x", "max_tokens": 3, "stream": True}
            assert "[DONE]" in http.post(f"https://127.0.0.1:{router.port}/v1/completions", json=request).text
    assert "cannot be used with --tls-cert" in refusal(folder, "--tls-cert", certificate, "--tls-key", other_key)
    assert "holds no valid PEM certificate" in refusal(folder, "--tls-cert", key, "--tls-key", certificate)


def test_by_default_no_other_sites_page_can_call(folder):
    with scripted_model(folder) as model:
        replies = model.http.get("/info", headers=ORIGIN), model.http.options("/generate", headers=ORIGIN | PREFLIGHT)
        assert not any("access-control-allow-origin" in reply.headers for reply in replies)
        # A browser posts a form without a CORS preflight, so the router must refuse its content type.
        form = model.http.post("/generate", content='{"inputs": "x"}', headers={"Content-Type": "text/plain"})
        assert form.status_code == 415
        for method, path, operation in operations(model):
            rebound = model.http.request(method, path, json=example(operation), headers={"Host": "site.example:3000"})
            assert (rebound.status_code, "--allowed-host" in rebound.text) == (403, True)
        assert not model.shard.admitted


def test_origins_and_hosts_can_be_allowed(folder):
    flags = (
        "--cors-allow-origin=https://a.example/",
        "--cors-allow-origin",
        ORIGIN["Origin"],
        "--allowed-host=llm.example",
    )
    with scripted_model(folder, *flags) as model:
        for origin, allowed in [(ORIGIN["Origin"],) * 2, ("https://a.example",) * 2, ("https://other.example", None)]:
            reply = model.http.post("/generate", json={}, headers={"Origin": origin, "Host": "llm.example"})
            assert (reply.status_code, reply.headers.get("access-control-allow-origin")) == (422, allowed)
        preflight = model.http.options("/generate", headers=ORIGIN | PREFLIGHT)
        assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (200, "authorization")


def generate(text, **parameters):
    return {"inputs": text, "parameters": {"max_new_tokens": 1, **parameters}}


def chat(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}


# Each entry is a route, and a function that builds its body from a prompt and the `cache_salt` field.
SALTED = [
    ("/v1/chat/completions", lambda text, salt: chat(text) | salt),
    ("/v1/completions", lambda text, salt: {"prompt": text, "max_tokens": 1} | salt),
    ("/v1/responses", lambda text, salt: {"input": text, "max_output_tokens": 1} | salt),
    ("/v1/messages", lambda text, salt: chat(text) | salt),
    ("/generate", lambda text, salt: generate(text) | salt),
    ("/generate_stream", lambda text, salt: generate(text, **salt)),
    ("/invocations", lambda text, salt: chat(text) | salt),
    ("/vertex", lambda text, salt: {"instances": [generate(text)]} | salt),
    ("/vertex", lambda text, salt: {"instances": [chat(text) | salt]}),
]


def test_a_prefix_is_shared_only_under_the_same_key_and_salt(folder, tmp_path):
    (tmp_path / "keys").write_text("one\ntwo\n")
    with scripted_model(folder, "--api-key-file", tmp_path / "keys") as model:

        def hits(route, body, key):
            before = scrape(model.router)["benthic_prefix_hit_tokens_total"]
            model.http.post(route, json=body, headers={"x-api-key": key}).raise_for_status()
            return scrape(model.router)["benthic_prefix_hit_tokens_total"] > before

        callers = list(itertools.product(["one", "two"], [{}, {"cache_salt": "a"}, {"cache_salt": "b"}]))
        for number, (route, body) in enumerate(SALTED):
            for is_again in (False, True):
                found = [hits(route, body(str(number) * 50, salt), key) for key, salt in callers]
                assert found == [is_again] * len(callers), route
            for salt in ("", 7):
                refused = model.http.post(route, json=body("x", {"cache_salt": salt}), headers={"x-api-key": "one"})
                assert (refused.is_client_error, "cache_salt" in refused.text) == (True, True)
