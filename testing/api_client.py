"""HTTP clients for a server under test. They ignore any proxy that the environment sets."""

import contextlib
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


def send_without_reading(server, route, body, headers=None):
    """Sends a POST with a JSON body on a bare socket, and returns the socket with the response unread."""
    content = json.dumps(body).encode()
    connection = send_headers(server, route, len(content), headers)
    connection.sendall(content)
    return connection


def send_headers(server, route, length, headers=None):
    """Sends only the headers of a POST that announces `length` bytes, and returns the socket."""
    connection = socket.create_connection(("127.0.0.1", server.port), TIMEOUT)
    fields = {"Host": "localhost", "Content-Type": "application/json", "Content-Length": length} | (headers or {})
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    connection.sendall(f"POST {route} HTTP/1.1\r\n{lines}\r\n".encode())
    return connection


def status_on(connection):
    """Returns the status code of the socket's next response, or None if the server closes the connection."""
    with contextlib.suppress(ConnectionError), connection.makefile("rb") as lines:
        if line := lines.readline():
            return int(line.split()[1])
    return None


def operations(model):
    """Returns the method, the path and the operation object of each route in the OpenAPI document."""
    paths = model.http.get("/api-doc/openapi.json").json()["paths"]
    return [(method, path, operation) for path, methods in paths.items() for method, operation in methods.items()]


def example(operation):
    """Returns the example of an OpenAPI operation's request body, or None if it has none."""
    return operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("example")


def events(response):
    """Yields the data of each server-sent event, as parsed JSON or as the string "[DONE]"."""
    assert response.status_code == 200, response.read()
    assert response.headers["content-type"] == "text/event-stream"
    for line in response.iter_lines():
        if line.startswith("data: "):
            data = line.removeprefix("data: ")
            yield data if data == "[DONE]" else json.loads(data)
