"""Clients for a test's own server, which no proxy in the environment may intercept."""

import json
import socket

import anthropic
import httpx
import openai

from serving import TIMEOUT


def http_client(server):
    return httpx.Client(base_url=server.url, timeout=TIMEOUT, trust_env=False)


def openai_client(server):
    transport = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, http_client=transport)


def anthropic_client(server):
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0, http_client=transport)


def send_without_reading(server, route, body):
    connection = socket.create_connection(("127.0.0.1", server.port))
    content = json.dumps(body)
    head = f"POST {route} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
    connection.sendall(f"{head}\r\n\r\n{content}".encode())
    return connection


def events(response):
    """The data of each server-sent event: parsed, or `[DONE]`."""
    assert response.status_code == 200, response.read()
    assert response.headers["content-type"] == "text/event-stream"
    for line in response.iter_lines():
        if line.startswith("data: "):
            data = line.removeprefix("data: ")
            yield data if data == "[DONE]" else json.loads(data)
