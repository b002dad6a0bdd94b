"""Fixtures that the tests of several packages share."""

import pytest
from huggingface_hub import constants

from fake_hub import fake_hub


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
