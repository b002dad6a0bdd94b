"""GGUF models over HTTP: the files that llama.cpp wrote, and one that comes from a fake Hub."""

import json

import pytest
import torch

from api_client import http_client, openai_client
from fake_hub import fake_hub
from gguf_models import write_gguf
from local_shard import LocalShard
from oracle import Oracle
from references import SHARED, needs_shared
from serving import serve

# The mean error of llama.cpp's own log-probabilities on each of the reference files.
LLAMA_CPP_ERRORS = {"v2lite-q4_k_m": 0.054, "v3-q2_k": 0.092, "v3-iq2_xxs": 0.125, "v2lite-iq4_xs-split": 0.065}


def expected(name):
    return json.loads((SHARED / "gguf" / name / "expected.json").read_text())


def last_file(name):
    return max((SHARED / "gguf" / name).glob("*.gguf"))


def score(server, ids):
    reply = openai_client(server).completions.create(model="tgi", prompt=ids, echo=True, logprobs=0, max_tokens=0)
    return reply.choices[0].logprobs.token_logprobs[1:]


def mean_error(logprobs, exact):
    return (torch.tensor(logprobs) - torch.tensor(exact)).abs().mean()


@needs_shared
@pytest.mark.parametrize("num_shard", [1, 2])
@pytest.mark.parametrize("name", LLAMA_CPP_ERRORS)
def test_float32_is_exact(name, num_shard):
    case = expected(name)
    model = SHARED / "gguf" / name if num_shard == 1 else last_file(name)
    with serve(model, "--dtype", "float32", "--num-shard", num_shard) as server, http_client(server) as http:
        tokens = http.post("/tokenize", json={"inputs": case["text"]}).json()
        assert [token["id"] for token in tokens] == case["input_ids"]
        assert score(server, case["input_ids"]) == pytest.approx(case["logprobs"], abs=1e-3)
        parameters = {"max_new_tokens": len(case["greedy"]), "details": True}
        reply = http.post("/generate", json={"inputs": case["text"], "parameters": parameters}).json()
        assert [token["id"] for token in reply["details"]["tokens"]] == case["greedy"]


@needs_shared
@pytest.mark.parametrize("name", LLAMA_CPP_ERRORS)
def test_the_default_dtype_is_about_as_close_as_llama_cpp(name):
    case = expected(name)
    logprobs = LocalShard(last_file(name), "cpu", torch.bfloat16).logprobs(case["input_ids"])
    error = mean_error(logprobs, case["logprobs"])
    print(f"{name}: mean abs Δ logprob {error:.3f}")
    assert error < 2 * LLAMA_CPP_ERRORS[name]


def test_a_tag_on_the_hub_chats_and_follows_a_schema(tmp_path):
    path, twin = write_gguf(tmp_path, "deepseek2", ["Q4_K", "IQ2_XXS", "Q6_K"], parts=2)
    parts = {f"Q4_K_M/{part.name}": part.read_bytes() for part in sorted(path.parent.iterdir())}
    messages = [{"role": "user", "content": "Is the sea salty?"}]
    schema = {"type": "object", "properties": {"salty": {"type": "boolean"}}, "additionalProperties": False}
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema | {"required": ["salty"]}}}
    ids = list(range(10, 110))
    with fake_hub() as hub:
        commit = hub.publish("acme/tiny", parts | dict.fromkeys(["config.json", "tiny-Q8_0.gguf"], b"unwanted"))
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path / "hub", "no_proxy": "127.0.0.1"}
        env |= dict.fromkeys(["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
        with serve("acme/tiny:Q4_K_M", "--quantization", "gguf", "--load-format", "gguf", env=env) as server:
            info = http_client(server).get("/info").json()
            logprobs = score(server, ids)
            reply = openai_client(server).chat.completions.create(
                model="tgi", messages=messages, response_format=response_format, max_tokens=200, temperature=0
            )
            server.wait_for_log("/v1/chat/completions -H")
    assert hub.downloads == list(parts)
    assert (info["model_id"], info["model_sha"], info["quantize"]) == ("acme/tiny:Q4_K_M", commit, "gguf")
    assert mean_error(logprobs, Oracle(twin).logprobs(ids)) < 0.15
    assert json.loads(reply.choices[0].message.content) in ({"salty": True}, {"salty": False})
