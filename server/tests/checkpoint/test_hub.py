"""Downloads from a fake Hub, and the cache that they leave behind."""

import pytest
from huggingface_hub import constants

from fake_hub import fake_hub, write_cache
from text_generation_server.checkpoint.hub import HubError
from text_generation_server.checkpoint.resolve import WeightsOverride, resolve

REPO = "acme/tiny"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
FILES = {"config.json": b"{}", "model.safetensors": b"weights"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Points huggingface_hub, which read the environment when it was imported, at a fake Hub and an empty cache."""
    for variable in ("HF_API_TOKEN", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with fake_hub() as hub:
        overrides = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
        }
        for name, value in overrides.items():
            monkeypatch.setattr(constants, name, value)
        yield hub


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
