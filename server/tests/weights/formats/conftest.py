"""Fixtures for testing one layer in a stored format."""

import json
from itertools import count

import pytest
import torch
from safetensors.torch import save_file

from text_generation_server.checkpoint.config import Config
from text_generation_server.checkpoint.quant_config import read_quantization_config
from text_generation_server.checkpoint.safetensors_headers import read_headers
from text_generation_server.weights.formats import StoredFormatLoader
from text_generation_server.weights.tensors import Tensors


class StoredLayer:
    """A checkpoint of one layer, named `layer`, with the loader that reads it."""

    def __init__(self, folder, tensors, config, shape, side_files=None):
        file = folder / "model.safetensors"
        save_file({f"layer.{suffix}": tensor.contiguous() for suffix, tensor in tensors.items()}, file)
        for name, settings in (side_files or {}).items():
            (folder / name).write_text(json.dumps(settings, indent=2), encoding="utf-8-sig", newline="\r\n")
        self.loader = StoredFormatLoader(read_quantization_config(Config(config), folder))
        self.tensors = Tensors(read_headers([file]))
        self.shape = shape
        self.format = self.loader.describe(self.tensors, "layer", shape)

    def read(self, rows=None, columns=None):
        num_outputs, num_inputs = self.shape
        rows = rows or range(num_outputs)
        columns = columns or range(num_inputs)
        return self.loader.read(self.tensors, "layer", self.shape, rows, columns)

    def assert_holds(self, weights):
        # The two sides can differ only in the order of their float32 multiplications.
        torch.testing.assert_close(self.read().dequantize().float(), weights, rtol=1e-6, atol=0)


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """Returns a function that writes a `StoredLayer` to a new folder."""
    root = tmp_path_factory.mktemp("layers")
    numbers = count()

    def store(*arguments, **options):
        folder = root / str(next(numbers))
        folder.mkdir()
        return StoredLayer(folder, *arguments, **options)

    return store


@pytest.fixture
def random():
    return torch.Generator().manual_seed(0)


@pytest.fixture(autouse=True)
def one_thread():
    """On tensors this small, torch's threads mostly wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
