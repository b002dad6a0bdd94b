"""Fuzzes the API with schemathesis. No request may cause a server error, a hang, or a reply outside its schema."""

import subprocess
import sys

import pytest

from api_client import http_client
from serving import serve
from tiny_models import write_llama

pytestmark = pytest.mark.clients


def test_generated_requests_harm_nothing(tmp_path):
    folder = write_llama(tmp_path / "model", num_hidden_layers=1)
    flags = ("--dtype", "float32", "--max-total-tokens", 256, "--enable-prefill-logprobs")
    question = {"inputs": "The sea", "parameters": {"max_new_tokens": 20}}
    with serve(folder, *flags) as server, http_client(server) as http:
        expected = http.post("/generate", json=question).json()
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/api-doc/openapi.json"]
        command += ["--url", server.url, "--checks", "not_a_server_error,response_schema_conformance"]
        command += ["--phases", "examples,coverage,fuzzing", "--max-examples", "20", "--seed", "0"]
        command += ["--request-timeout", "120", "--suppress-health-check", "all", "--no-shrink"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        print(run.stdout, run.stderr)
        assert run.returncode == 0
        assert http.post("/generate", json=question).json() == expected
        # TGI's routes give 424 for a failure in the model, which is not a 5xx.
        assert 'tgi_request_failure{err="generation"} 0' in http.get("/metrics").text
        server.drain()
        assert "panicked" not in server.log
