"""The Dockerfile's steps, from a clean copy of the sources, and then the result used as TGI's image is."""

import shutil

import pytest

from api_client import http_client
from deployment.containers import container, process_one
from deployment.images import build
from deployment.network import network
from fake_hub import fake_hub

pytestmark = pytest.mark.deploy


@pytest.fixture
def image(tmp_path):
    try:
        # The cpu target differs in its build of torch, which comes from another index than PyPI.
        yield build("cuda", tmp_path / "stages")
    finally:
        # Gigabytes, which pytest would keep.
        shutil.rmtree(tmp_path / "stages")


def test_an_init_container_downloads_and_the_entry_point_serves_on_port_80(image, files, tmp_path):
    assert not list(image.root.glob("src")) + list(image.root.glob("opt/uv"))
    assert image.path("/data").stat().st_mode & 0o7777 == 0o1777
    (tmp_path / "data").mkdir()
    with network(1) as lan:
        [host] = lan.hosts
        with host.entered(), fake_hub() as hub:
            hub.publish("acme/tiny", files)
            command = ["text-generation-server", "download-weights", "acme/tiny"]
            mounts = {"/data": (tmp_path / "data", True)}
            with container(image, host, command, env={"HF_ENDPOINT": hub.url}, mounts=mounts) as download:
                assert download.wait() == 0
        assert (tmp_path / "data/hub/models--acme--tiny").is_dir()

        # Only /dev/shm can be written to.
        env = {"HOSTNAME": "tgi-7d9f8b6c5-x2x4z", "MODEL_ID": "acme/tiny", "HF_HUB_OFFLINE": "1"}
        command = [*image.entrypoint, "--max-input-length", "100", "--trust-remote-code", "--device=cpu"]
        mounts = {"/data": (tmp_path / "data", False)}
        with container(image, host, command, env=env, mounts=mounts, port=image.port) as server:
            server.wait_until_ready()
            with http_client(server) as http:
                reply = http.post("/generate", json={"inputs": "x", "parameters": {"max_new_tokens": 2}})
                assert (reply.status_code, http.get("/info").json()["max_input_tokens"]) == (200, 100)
            assert server.router().cmdline()[0] == "/opt/benthic/bin/text-generation-router"
            assert host.listeners() == {("0.0.0.0", 80)}
            process_one(server).terminate()
            assert server.wait() == 0
