"""Llama, and the models that differ from it by a few settings: Mistral, Qwen2, Qwen3 and Qwen3-MoE."""

from text_generation_kernels.moe import Routing
from text_generation_server.checkpoint.config import Config
from text_generation_server.layers.attention import Attention, AttentionShape
from text_generation_server.layers.builder import Builder
from text_generation_server.layers.mlp import MLP, ExpertShape, MoE
from text_generation_server.layers.rotary import Rotary
from text_generation_server.models.decoder import Decoder, FeedForward
from text_generation_server.models.model import norm_eps

# No sequence is longer, and the kernels count positions in 32 bits.
_LONGEST_WINDOW = 1 << 30


class Llama(Decoder):
    def __init__(self, config: Config, build: Builder) -> None:
        self.kind = kind = config.values["model_type"]
        hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        bias = config.flag("attention_bias")
        self.shape = AttentionShape(
            hidden=hidden,
            heads=heads,
            key_heads=config.integer("num_key_value_heads", heads),
            width=config.integer("head_dim", 128 if kind == "qwen3" else hidden // heads),
            qkv_bias=bias or kind == "qwen2",
            output_bias=bias and kind != "qwen2",
            head_norm_eps=norm_eps(config) if kind in ("qwen3", "qwen3_moe") else None,
        )
        if heads % self.shape.key_heads:
            raise config.refusal("num_key_value_heads", f"must divide num_attention_heads ({heads})")
        super().__init__(config, build, Rotary(build.backend, config, self.shape.width, "halves"))

    def load_attention(self, prefix: str, index: int) -> Attention:
        window = min(self.config.integer("sliding_window"), _LONGEST_WINDOW) if self._is_windowed(index) else None
        return Attention(self.build, prefix, self.rotary, self.shape, window)

    def _is_windowed(self, index: int) -> bool:
        config = self.config
        if "sliding_window" not in config or not (self.kind == "mistral" or config.flag("use_sliding_window")):
            return False
        if "layer_types" in config:
            types = ["full_attention", "sliding_attention"]
            return config.choices("layer_types", config.integer("num_hidden_layers"), types)[index] == types[1]
        return self.kind in ("mistral", "qwen3_moe") or index >= config.integer("max_window_layers", 28, minimum=0)

    def load_mlp(self, prefix: str, index: int) -> FeedForward:
        config = self.config
        if (
            self.kind != "qwen3_moe"
            or index in config.integers("mlp_only_layers", None, [], minimum=0)
            or (index + 1) % config.integer("decoder_sparse_step", 1)
        ):
            return MLP(
                self.build, prefix, self.hidden_size, config.integer("intermediate_size"), config.flag("mlp_bias")
            )
        # transformers 5 saves it under the first name.
        routed = config.integer("num_local_experts" if "num_local_experts" in config else "num_experts")
        routing = Routing(config.integer("num_experts_per_tok"), normalize=config.flag("norm_topk_prob"))
        if routing.top_k > routed:
            raise config.refusal("num_experts_per_tok", f"is more than the {routed} to choose from")
        width = config.integer("moe_intermediate_size")
        return MoE(self.build, prefix, routing, ExpertShape(self.hidden_size, width), routed, shared=0)
