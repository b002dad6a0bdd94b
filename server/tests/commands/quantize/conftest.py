from itertools import count

import pytest

from text_generation_server.commands.quantize.command import convert
from text_generation_server.commands.quantize.options import Activations, Dialect, LayerPattern, Options, Scheme, Target
from tiny_models import V3_ROUTING, write_deepseek


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """Every input width is whole groups of 32, and most are not whole FP8 blocks. Its last layer is an MTP one."""
    sizes = {"hidden_size": 160, "q_lora_rank": 64, "moe_intermediate_size": 96, "num_hidden_layers": 2}
    return write_deepseek(tmp_path_factory.mktemp("source"), **V3_ROUTING, **sizes, num_nextn_predict_layers=1)


@pytest.fixture
def quantize(tmp_path):
    """Converts into a new folder, and returns that with the report."""
    numbers = count()

    def quantize(source, scheme, dialect=None, activations=None, ignore=(), **settings):
        out = tmp_path / f"out-{next(numbers)}"
        target = Target.choose(Scheme(scheme), dialect and Dialect(dialect), activations and Activations(activations))
        options = Options(source=str(source), out=str(out), target=target, ignore=list(map(LayerPattern, ignore)))
        return out, convert(options, **settings)

    return quantize
