"""Checkpoints that real quantisers wrote give the same log-probabilities as the quantisers' own weights do."""

import json

import pytest
import torch

from api_client import http_client, openai_client
from local_ranks import logprobs_on_ranks
from local_shard import LocalShard
from references import SHARED, needs_shared
from serving import serve

CHECKPOINTS = SHARED / "checkpoints"
FOLDERS = sorted(file.parent for file in CHECKPOINTS.glob("*/expected.json"))
BACKENDS = ["reference", "cpu"]

pytestmark = needs_shared
each_folder = pytest.mark.parametrize("folder", FOLDERS, ids=[folder.name for folder in FOLDERS])
each_backend = pytest.mark.parametrize("backend", BACKENDS)


def expected(folder):
    case = json.loads((folder / "expected.json").read_text())
    return case["input_ids"], case["logprobs"]


@pytest.fixture(scope="module")
def on_two_shards():
    cases = [(folder, backend) for folder in FOLDERS for backend in BACKENDS]
    scored = logprobs_on_ranks(2, [(folder, backend, expected(folder)[0]) for folder, backend in cases])
    return dict(zip(cases, scored, strict=True))


@each_folder
@each_backend
def test_float32_is_exact(folder, backend):
    ids, logprobs = expected(folder)
    assert LocalShard(folder, backend).logprobs(ids) == pytest.approx(logprobs, abs=1e-3)


@each_folder
@each_backend
def test_float32_is_exact_on_two_shards(on_two_shards, folder, backend):
    assert on_two_shards[folder, backend] == pytest.approx(expected(folder)[1], abs=1e-3)


@each_folder
@each_backend
def test_the_default_dtype_is_close(folder, backend):
    ids, logprobs = expected(folder)
    scored = LocalShard(folder, backend, torch.bfloat16).logprobs(ids)
    assert (torch.tensor(scored) - torch.tensor(logprobs)).abs().mean() < 0.15


@pytest.mark.parametrize(
    ("name", "flags", "reported"),
    [("exl2", ["--num-shard", "2"], "exl2"), ("gptq-actorder", ["--quantize", "gptq"], "gptq")],
)
def test_over_http(name, flags, reported):
    ids, logprobs = expected(CHECKPOINTS / name)
    with serve(CHECKPOINTS / name, "--dtype", "float32", *flags) as server:
        reply = openai_client(server).completions.create(model="tgi", prompt=ids, echo=True, logprobs=0, max_tokens=0)
        assert http_client(server).get("/info").json()["quantize"] == reported
    assert reply.choices[0].logprobs.token_logprobs[1:] == pytest.approx(logprobs, abs=1e-3)
