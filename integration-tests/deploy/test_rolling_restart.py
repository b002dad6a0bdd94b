"""Two replicas behind nginx, configured as docs/deploy.md says, are restarted in turn under load."""

import contextlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from api_client import events, http_client
from deployment.programs import ROOT, daemon
from serving import free_port, scrape, serve, wait_for

pytestmark = pytest.mark.deploy

CLIENTS = 8
MAX_REQUESTS_PER_CLIENT = 5000


def nginx_config(port, replicas):
    [example] = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.DOTALL)
    for documented, actual in zip((8080, 3001, 3002), (port, *replicas), strict=True):
        assert f"127.0.0.1:{documented}" in example
        example = example.replace(f"127.0.0.1:{documented}", f"127.0.0.1:{actual}")
    folders = " ".join(f"{use}_temp_path {use};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    return f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {folders} {example} }}"


def ask(http, client):
    request = {"prompt": f"Client {client}", "max_tokens": 10 + 10 * client, "temperature": 0, "ignore_eos": True}
    if client % 2:
        return http.post("/v1/completions", json=request).raise_for_status().json()["choices"][0]["text"]
    with http.stream("POST", "/v1/completions", json=request | {"stream": True}) as response:
        *chunks, done = events(response)
    assert done == "[DONE]"
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


def test_no_request_is_lost(model, tmp_path):
    port, finished = free_port(), threading.Event()
    with contextlib.ExitStack() as stack:

        def replica(port=None):
            return stack.enter_context(serve(model, "--dtype", "float32", port=port))

        def load(client):
            with http_client(proxy) as http:
                for _ in range(MAX_REQUESTS_PER_CLIENT):
                    assert ask(http, client) == expected[client]
                    if finished.is_set():
                        return
            raise AssertionError("The load ran out before the restarts had ended")

        def wait_until_busy(server):
            def is_busy():
                assert not any(client.done() and client.result() is None for client in clients)
                return scrape(server)["tgi_request_success"] > 3 * CLIENTS

            wait_for(is_busy, "the replica to have its share of the load")

        replicas = [replica(), replica()]
        (tmp_path / "nginx.conf").write_text(nginx_config(port, [server.port for server in replicas]))
        proxy = stack.enter_context(daemon("nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr", port=port))
        with http_client(replicas[0]) as http:
            expected = [ask(http, client) for client in range(CLIENTS)]

        pool = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        clients = [pool.submit(load, client) for client in range(CLIENTS)]
        try:
            for old in replicas:
                wait_until_busy(old)
                old.drain()
                wait_until_busy(replica(old.port))
        finally:
            finished.set()
        for client in clients:
            client.result()
