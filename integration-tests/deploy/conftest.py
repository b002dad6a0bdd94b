"""The tiny model that the deployment tests serve."""

import pytest

from tiny_models import write_deepseek


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_deepseek(tmp_path_factory.mktemp("model"), max_position_embeddings=32_000)


@pytest.fixture(scope="session")
def files(model):
    return {file.name: file.read_bytes() for file in model.iterdir()}
