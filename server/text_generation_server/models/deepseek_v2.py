"""DeepSeek-V2. V3, R1 and Kimi-K2 are the same model with another way of choosing experts.

V3.2 is V3 with an indexer in each layer, which chooses the positions that a token attends to.
"""

from text_generation_kernels.backend import RopeStyle
from text_generation_kernels.moe import Routing
from text_generation_server.checkpoint.config import Config
from text_generation_server.layers.builder import Builder
from text_generation_server.layers.indexer import IndexShape
from text_generation_server.layers.mla import LatentShape, MLAAttention
from text_generation_server.layers.mlp import MLP, ExpertShape, MoE
from text_generation_server.layers.rotary import Rotary, yarn_mscale
from text_generation_server.models.decoder import Decoder, FeedForward
from text_generation_server.models.mtp import MtpLayer

# transformers leaves out of config.json what a model type always does.
_V2 = {"scoring_func": "softmax", "topk_method": "greedy", "norm_topk_prob": False, "routed_scaling_factor": 1}
_V3 = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True, "routed_scaling_factor": 2.5}

# How many of a group's best experts rank it, or 0 for no grouping. "gready" is how the first release spelt it.
_GROUP_SCORE_TERMS = {"greedy": 0, "gready": 0, "group_limited_greedy": 1, "noaux_tc": 2}


class DeepseekV2(Decoder):
    def __init__(self, config: Config, build: Builder) -> None:
        self.is_v2 = config.values["model_type"] == "deepseek_v2"
        config = config.with_defaults(_V2 if self.is_v2 else _V3)
        is_sparse, rope = config.values["model_type"] == "deepseek_v32", config.integer("qk_rope_head_dim")
        self.shape = LatentShape(
            hidden=config.integer("hidden_size"),
            heads=config.integer("num_attention_heads"),
            query_rank=config.integer("q_lora_rank") if is_sparse else config.integer("q_lora_rank", 0, minimum=0),
            latent=config.integer("kv_lora_rank"),
            nope=config.integer("qk_nope_head_dim"),
            rope=rope,
            value=config.integer("v_head_dim"),
            index=IndexShape.read(config, rope) if is_sparse else None,
        )
        style: RopeStyle = "interleaved" if config.flag("rope_interleave", True) else "halves"
        super().__init__(config, build, Rotary(build.backend, config, self.shape.rope, style))

    def load_attention(self, prefix: str, index: int) -> MLAAttention:
        scale = yarn_mscale(self.rotary.rope, "mscale_all_dim", 0) ** 2 / (self.shape.nope + self.shape.rope) ** 0.5
        return MLAAttention(self.build, prefix, self.rotary, self.shape, scale, self.config.flag("attention_bias"))

    def load_mlp(self, prefix: str, index: int) -> FeedForward:
        config = self.config
        routed = config.integer("n_routed_experts", 0, minimum=0)
        if not routed or self._is_dense(index):
            return MLP(
                self.build, prefix, self.hidden_size, config.integer("intermediate_size"), config.flag("mlp_bias")
            )
        expert = ExpertShape(self.hidden_size, config.integer("moe_intermediate_size"))
        shared = config.integer("n_shared_experts", 0, minimum=0)
        return MoE(self.build, prefix, self._routing(prefix, routed), expert, routed, shared)

    def load_draft_model(self) -> MtpLayer | None:
        """Such layers follow the model's own, and only the first is used. Many exports declare one and drop it."""
        tensors, first = self.build.stored.tensors, self.config.integer("num_hidden_layers")
        declared = self.config.integer("num_nextn_predict_layers", 0, minimum=0)
        is_used = self.build.speculative and declared > 0 and tensors.has_layer(f"model.layers.{first}")
        for index in range(first + is_used, first + declared):
            tensors.skip(rf"model\.layers\.{index}\..*")
        return MtpLayer(self, first) if is_used else None

    def _is_dense(self, index: int) -> bool:
        config, layers = self.config, self.config.integer("num_hidden_layers")
        if "mlp_layer_types" in config and index < layers:
            return config.choices("mlp_layer_types", layers, ["dense", "sparse"])[index] == "dense"
        first_sparse = config.integer("first_k_dense_replace", 0, minimum=0)
        return index < first_sparse or index % config.integer("moe_layer_freq", 1) > 0

    def _routing(self, prefix: str, routed: int) -> Routing:
        config = self.config
        method, top_k = config.choice("topk_method", _GROUP_SCORE_TERMS), config.integer("num_experts_per_tok")
        terms = _GROUP_SCORE_TERMS[method]
        groups, kept = (config.integer("n_group", 1), config.integer("topk_group", 1)) if terms else (1, 1)
        if routed % groups or kept > groups:
            raise config.refusal("n_group", f"must divide n_routed_experts ({routed}), and be at least topk_group")
        if top_k > kept * routed // groups:
            raise config.refusal("num_experts_per_tok", f"is more than the {kept * routed // groups} to choose from")
        normalize = config.flag("norm_topk_prob") and top_k > 1
        bias = f"{prefix}.gate.e_score_correction_bias"
        return Routing(
            top_k=top_k,
            scoring="sigmoid" if config.choice("scoring_func", ["softmax", "sigmoid"]) == "sigmoid" else "softmax",
            bias=self.build.stored.get_vector(bias, routed) if method == "noaux_tc" else None,
            groups=groups,
            kept_groups=kept,
            group_score_terms=max(1, min(terms, routed // groups)),
            normalize=normalize,
            # V2 either normalises or scales. Its successors do both.
            scale=1 if normalize and self.is_v2 else config.number("routed_scaling_factor"),
        )
