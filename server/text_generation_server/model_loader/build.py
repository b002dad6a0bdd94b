"""Constructing a model from its typed config. A real load and a dry run both go through here."""

from text_generation_server.layers.builder import Builder
from text_generation_server.layers.sharding import TooManyRanksError
from text_generation_server.models.configs.base import ModelConfig
from text_generation_server.models.model import Model
from text_generation_server.models.registry import model_class
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.gptq import skip_zero_biases


def build_model(config: ModelConfig, builder: Builder) -> Model:
    try:
        model: Model = model_class(config.model_type)(config, builder)
    except TooManyRanksError as error:
        raise StartupError(
            f"--num-shard {builder.ranks.world_size} is more than the model's {error.num_units} {error.units}"
        ) from None
    # This comes last, because the spare biases are those that no layer has read.
    skip_zero_biases(builder.weights.tensors)
    return model
