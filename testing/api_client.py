"""Clients for a test's own server, which no proxy in the environment may intercept."""

import json

import httpx
import openai

from serving import TIMEOUT


def http_client(server):
    return httpx.Client(base_url=server.url, timeout=TIMEOUT, trust_env=False)


def openai_client(server):
    transport = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, http_client=transport)


def events(response):
    """The data of each server-sent event: parsed, or `[DONE]`."""
    assert response.status_code == 200, response.read()
    assert response.headers["content-type"] == "text/event-stream"
    for line in response.iter_lines():
        if line.startswith("data: "):
            data = line.removeprefix("data: ")
            yield data if data == "[DONE]" else json.loads(data)
