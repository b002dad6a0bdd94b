"""Downloads from a fake Hub, and the cache that they leave behind."""

import time

import numpy
import pytest
import safetensors.numpy
from huggingface_hub import constants

from fake_hub import write_cache
from text_generation_server.checkpoint.hub import HubError
from text_generation_server.checkpoint.resolve import WeightsOverride, resolve
from text_generation_server.system.errors import StartupError

REPO = "acme/tiny"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
FILES = {"config.json": b"{}", "model.safetensors": b"weights"}


@pytest.fixture
def waits(monkeypatch):
    """Lists the pauses between attempts, which take no time."""
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    return waits


def download_model(revision=None):
    checkpoint, download = resolve(REPO, revision)
    download.finish()
    return checkpoint


def offline_commit():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        checkpoint, _ = resolve(REPO, None)
    return checkpoint.commit


def test_the_tool_template_is_downloaded(hub):
    hub.publish(REPO, FILES | {TOOL_TEMPLATE: b"tools"})
    assert (download_model().folder / TOOL_TEMPLATE).read_bytes() == b"tools"


def test_the_tool_template_is_linked_beside_overridden_weights(hub, tmp_path):
    hub.publish(REPO, FILES | {TOOL_TEMPLATE: b"tools"})
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/model.safetensors").touch()
    checkpoint, _ = resolve(REPO, None, override=WeightsOverride(tmp_path / "weights", tmp_path / "links"))
    assert checkpoint.folder == tmp_path / "links"
    assert (checkpoint.folder / TOOL_TEMPLATE).read_bytes() == b"tools"


def test_files_in_other_subfolders_are_neither_weights_nor_companions(hub):
    wanted = {"config.json": b"{}", "output.safetensors": b"weights", "additional_chat_templates/rag.jinja": b"rag"}
    hub.publish(REPO, wanted | {"original/model.safetensors": b"copy", "inference/model.py": b"code"})
    _, download = resolve(REPO, None)
    download.fetch_companions()
    download.finish()
    assert sorted(hub.downloads) == sorted(wanted)


def test_a_failed_update_leaves_the_earlier_commit_in_use(hub):
    earlier_commit = hub.publish(REPO, FILES)
    download_model()
    hub.publish(REPO, FILES | {"model.safetensors": b"new weights"})
    _, download = resolve(REPO, None)
    assert download.missing_bytes == len(b"new weights")
    hub.gate_token = "revoked"
    with pytest.raises(HubError):
        download.finish()
    assert offline_commit() == earlier_commit


def test_a_branch_that_moves_during_a_download_means_the_downloaded_commit_offline(hub):
    downloaded_commit = hub.publish(REPO, FILES)
    _, download = resolve(REPO, None)
    hub.publish(REPO, FILES | {"model.safetensors": b"new weights"})
    download.finish()
    assert offline_commit() == downloaded_commit


def test_a_new_revision_goes_into_the_old_tgi_cache_that_has_the_model(hub, tmp_path):
    write_cache(tmp_path, REPO, FILES)
    hub.publish(REPO, FILES, "v2")
    assert download_model("v2").folder.is_relative_to(tmp_path / "models--acme--tiny")


def test_files_that_an_old_tgi_cache_holds_under_another_commit_are_not_fetched_again(hub, tmp_path):
    pinned_commit = hub.publish(REPO, FILES)
    _, download = resolve(REPO, pinned_commit, cache=tmp_path)
    download.finish()
    hub.publish(REPO, FILES | {"README.md": b"news"})
    hub.downloads.clear()
    assert download_model().folder.is_relative_to(tmp_path / "models--acme--tiny")
    assert hub.downloads == []


def test_the_size_of_a_download_is_known_with_no_request_for_its_weights(hub):
    hub.publish(REPO, FILES)
    _, download = resolve(REPO, None)
    assert download.missing_bytes == len(b"weights")
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


@pytest.mark.parametrize("fault", [429, 500, 503, None], ids=lambda status: str(status or "dropped"))
@pytest.mark.parametrize("request_pattern", ["/revision/", "/tree/", "HEAD .*json", "GET .*json", "GET .*safetensors"])
def test_a_passing_fault_is_retried(hub, waits, request_pattern, fault):
    hub.publish(REPO, FILES)
    hub.faults[request_pattern] = [fault] * 2
    folder = download_model().folder
    assert {name: (folder / name).read_bytes() for name in FILES} == FILES
    assert hub.faults[request_pattern] == []


def test_the_read_of_a_header_is_retried(hub, waits):
    commit = hub.publish(REPO, FILES | {"model.safetensors": safetensors.numpy.save({"x": numpy.zeros(3)})})
    _, download = resolve(REPO, None)
    hub.faults["safetensors"] = [429, None, 502]
    assert download.repository.fetch_header("model.safetensors", commit)["x"].shape == [3]


@pytest.mark.parametrize(
    ("headers", "wait"),
    [({"Retry-After": "7"}, 7), ({"RateLimit": '"api";r=0;t=9'}, 9), ({"Retry-After": "9999"}, 300)],
)
def test_a_retry_waits_as_long_as_the_hub_asks_within_reason(hub, waits, headers, wait):
    hub.publish(REPO, FILES)
    hub.faults["/revision/"] = [429]
    hub.fault_headers = headers
    download_model()
    assert waits == [wait]


@pytest.mark.parametrize(("status", "num_requests", "message"), [(503, 6, "answered 503"), (401, 1, "was not found")])
def test_retries_end_and_a_refusal_gets_none(hub, waits, status, num_requests, message):
    hub.outage_status = status
    with pytest.raises(StartupError, match=message):
        resolve(REPO, None)
    assert len([path for path in hub.requests if "/revision/" in path]) == num_requests


def test_only_a_complete_cached_copy_is_used_without_waiting(hub, waits):
    hub.publish(REPO, FILES)
    folder = download_model().folder
    hub.faults["/revision/"] = [503]
    assert resolve(REPO, None)[1] is None
    assert waits == []

    (folder / "model.safetensors").unlink()
    hub.faults["/revision/"] = [503]
    assert (download_model().folder / "model.safetensors").exists()
