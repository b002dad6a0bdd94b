"""Llama, and the models that differ from it only in their config: Mistral, Qwen2, Qwen3 and Qwen3-MoE."""

from text_generation_server.layers.attention import Attention
from text_generation_server.layers.builder import Builder
from text_generation_server.models.configs.llama import LlamaConfig
from text_generation_server.models.decoder import Decoder


class Llama(Decoder):
    """A decoder with grouped-query attention."""

    config: LlamaConfig

    def load_attention(self, builder: Builder, prefix: str, layer_index: int) -> Attention:
        sliding_window = self.config.sliding_windows[layer_index]
        return Attention(builder, prefix, self.config.attention, self.rotary_emb, sliding_window)
