"""Builds the Dockerfile's steps from a clean copy of the sources, and uses the result as TGI's image is used."""

import re
import shutil
from importlib import metadata

import pytest
from packaging.utils import canonicalize_name

from api_client import http_client
from deployment.containers import container, process_one
from deployment.images import build
from deployment.network import network
from deployment.programs import ROOT
from fake_hub import fake_hub

pytestmark = pytest.mark.deploy


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    stages = tmp_path_factory.mktemp("stages")
    try:
        # The cpu target is not built, because its torch comes from another index than PyPI.
        yield build("cuda", stages)
    finally:
        # The stages take gigabytes, and pytest would keep them.
        shutil.rmtree(stages)


def test_every_installed_package_has_its_locked_version(image):
    locked = set(re.findall(r"^(\S+)==(\S+)", (ROOT / "requirements.lock").read_text(), re.MULTILINE))
    [site_packages] = image.path("/opt/benthic").glob("lib/python*/site-packages")
    distributions = metadata.distributions(path=[str(site_packages)])
    installed = {(canonicalize_name(package.name), package.version) for package in distributions}
    assert [name for name, _ in installed - locked] == ["benthic"]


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

        # In this container, only /dev/shm is writable.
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
