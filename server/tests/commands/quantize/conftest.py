"""Fixtures for the tests of the `quantize` command."""

from itertools import count

import pytest

from text_generation_server.commands.quantize.command import convert
from text_generation_server.commands.quantize.options import Activations, Dialect, LayerPattern, Options, Scheme, Target
from tiny_models import V3_ROUTING, write_deepseek


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A tiny DeepSeek-V3 with an MTP layer. Its input widths are multiples of 32, but mostly not of FP8's 128."""
    sizes = {"hidden_size": 160, "q_lora_rank": 64, "moe_intermediate_size": 96, "num_hidden_layers": 2}
    return write_deepseek(tmp_path_factory.mktemp("source"), **V3_ROUTING, **sizes, num_nextn_predict_layers=1)


@pytest.fixture
def quantize(tmp_path):
    """A function that converts a checkpoint into a new folder, and returns that folder and the summary."""
    numbers = count()

    def quantize(source, scheme, dialect=None, activations=None, ignore=(), **settings):
        out = tmp_path / f"out-{next(numbers)}"
        target = Target.choose(Scheme(scheme), dialect and Dialect(dialect), activations and Activations(activations))
        options = Options(source=str(source), out=str(out), target=target, ignore=list(map(LayerPattern, ignore)))
        return out, convert(options, **settings)

    return quantize
