"""Llama, and models that share its architecture, such as SmolLM2."""

from text_generation_server.config import Config
from text_generation_server.layers.attention import Attention
from text_generation_server.layers.builder import Builder
from text_generation_server.layers.mlp import MLP
from text_generation_server.layers.rotary import Rotary
from text_generation_server.models.decoder import Decoder


class Llama(Decoder):
    def __init__(self, config: Config, build: Builder) -> None:
        self.heads = config.integer("num_attention_heads")
        self.key_heads = config.integer("num_key_value_heads", self.heads)
        if self.heads % self.key_heads:
            raise config.refusal("num_key_value_heads", f"must divide num_attention_heads ({self.heads})")
        self.head_dim = config.integer("head_dim", config.integer("hidden_size") // self.heads)
        super().__init__(config, build, Rotary(build.backend, config, self.head_dim, "halves"))

    def load_attention(self, prefix: str) -> Attention:
        return Attention(
            self.build,
            prefix,
            self.rotary,
            hidden=self.hidden,
            heads=self.heads,
            key_heads=self.key_heads,
            width=self.head_dim,
            bias=self.config.flag("attention_bias"),
        )

    def load_mlp(self, prefix: str, index: int) -> MLP:
        width = self.config.integer("intermediate_size")
        return MLP(self.build, prefix, self.hidden, width, self.config.flag("mlp_bias"))
