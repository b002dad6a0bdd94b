"""DeepSeek-V4: compressed attention and a mixture of experts in every layer, over several residual streams.

Tensors go by their published names. Settings are read as published, or as transformers saves them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast, get_args

from torch import Tensor

from text_generation_kernels.moe import Routing, Scoring
from text_generation_server.checkpoint.config import Config
from text_generation_server.layers.builder import Builder
from text_generation_server.layers.compressed_attention import CompressedAttention, CompressedShape, Compression
from text_generation_server.layers.forward_batch import ForwardBatch
from text_generation_server.layers.hyper_connections import HyperConnection, StreamsShape
from text_generation_server.layers.indexer import IndexShape
from text_generation_server.layers.kv_cache_spec import KVCacheSpec, LayerKVCache
from text_generation_server.layers.mlp import ExpertShape, MoE
from text_generation_server.layers.norm import RMSNorm
from text_generation_server.layers.rotary import Rotary
from text_generation_server.models.deepseek_v4_names import published_name
from text_generation_server.models.model import Model, norm_eps
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.gptq import skip_zero_biases

# transformers' layer types, and their usual runs.
_WINDOWED, _INDEXED, _POOLED = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_RUNS = {_WINDOWED: 0, _INDEXED: 4, _POOLED: 128}
# Every running sequence is assured of a window's worth of cache. The published models' is 128.
_LONGEST_WINDOW = 1 << 16


class Layer(NamedTuple):
    hc_attn: HyperConnection
    attn_norm: RMSNorm
    attn: CompressedAttention
    hc_ffn: HyperConnection
    ffn_norm: RMSNorm
    ffn: MoE
    # In a hash layer, each token id's experts.
    tid2eid: Tensor | None


class DeepseekV4(Model):
    def __init__(self, config: Config, build: Builder) -> None:
        build.stored.tensors.respell(published_name)
        build.stored.tensors.skip(r"mtp\..*")
        for name in ("attention_bias", "mlp_bias"):
            if config.flag(name):
                raise config.refusal(name, "is not supported")
        shape = _attention_shape(config)
        plain, stretched = (Rotary(build.backend, own, shape.rope, "interleaved") for own in _rotary_configs(config))
        super().__init__(config, build, min(plain.max_positions, stretched.max_positions), "embed", "head")
        self.streams = streams = StreamsShape(
            count=config.integer("hc_mult"),
            hidden=self.hidden_size,
            norm_eps=self.eps,
            eps=config.number("hc_eps", 1e-6, allow_zero=True),
            iterations=config.integer("hc_sinkhorn_iters", 20),
        )
        self.layers = []
        for index, (compression, is_hashed) in enumerate(_layer_kinds(config, shape)):
            prefix = f"layers.{index}"
            layer = Layer(
                HyperConnection(build, f"{prefix}.hc_attn", streams),
                RMSNorm(build, f"{prefix}.attn_norm", self.hidden_size, self.eps),
                CompressedAttention(build, f"{prefix}.attn", stretched if compression else plain, shape, compression),
                HyperConnection(build, f"{prefix}.hc_ffn", streams),
                RMSNorm(build, f"{prefix}.ffn_norm", self.hidden_size, self.eps),
                *self._load_ffn(f"{prefix}.ffn", is_hashed),
            )
            self.layers.append(layer)
        self.hc_head = HyperConnection(build, "hc_head", streams, reads_only=True)
        self.norm = RMSNorm(build, "norm", self.hidden_size, self.eps)
        skip_zero_biases(build.stored.tensors)

    def _load_ffn(self, prefix: str, is_hashed: bool) -> tuple[MoE, Tensor | None]:
        config, stored = self.config, self.build.stored
        routed, top_k = config.integer("n_routed_experts"), config.integer("num_experts_per_tok")
        if top_k > routed:
            raise config.refusal("num_experts_per_tok", f"is more than the {routed} to choose from")
        routing = Routing(
            top_k,
            scoring=cast(Scoring, config.choice("scoring_func", get_args(Scoring), "sqrtsoftplus")),
            bias=None if is_hashed else stored.get_vector(f"{prefix}.gate.bias", routed),
            # As in transformers, whatever `norm_topk_prob` says.
            normalize=True,
            scale=config.number("routed_scaling_factor"),
        )
        table = None
        if is_hashed:
            name = f"{prefix}.gate.tid2eid"
            table = stored.get_table(name, (self.vocabulary.size, top_k), ["I64", "I32"]).long()
            if table.min() < 0 or table.max() >= routed:
                raise StartupError(f"Tensor {name} names an expert that is not among the {routed} of config.json")
            table = table.to(self.build.backend.device)
        limit = config.number("swiglu_limit", 10, allow_zero=True) or math.inf
        expert = ExpertShape(self.hidden_size, config.integer("moe_intermediate_size"), ("w1", "w3", "w2"), limit)
        return MoE(self.build, prefix, routing, expert, routed, config.integer("n_shared_experts", 1, minimum=0)), table

    @property
    def kv_cache_specs(self) -> list[list[KVCacheSpec]]:
        return [layer.attn.kv_cache_specs for layer in self.layers]

    def forward(self, step: ForwardBatch, caches: Sequence[LayerKVCache]) -> Tensor:
        ops, ids = self.build.backend, step.token_ids
        streams = ops.concat([self.vocabulary.embed(ids)[:, None]] * self.streams.count)
        streams = streams.view(-1, self.streams.count, self.hidden_size)
        for layer, cache in zip(self.layers, caches, strict=True):
            x, mixing = layer.hc_attn(streams)
            ops.hc_post(streams, layer.attn(layer.attn_norm(x), cache, step), mixing)
            if layer is self.layers[-1] and step.output_rows is not None:
                # All is cached now, so the other rows have no further use.
                streams, ids = streams[step.output_rows], ids[step.output_rows]
            x, mixing = layer.hc_ffn(streams)
            experts = None if layer.tid2eid is None else ops.gather_rows(ids, layer.tid2eid)
            ops.hc_post(streams, layer.ffn(layer.ffn_norm(x), experts), mixing)
        return self.norm(self.hc_head(streams)[0])


def _attention_shape(config: Config) -> CompressedShape:
    width = config.integer("head_dim")
    shape = CompressedShape(
        hidden=config.integer("hidden_size"),
        heads=config.integer("num_attention_heads"),
        query_rank=config.integer("q_lora_rank"),
        width=width,
        rope=config.integer("qk_rope_head_dim", int(width * min(config.number("partial_rotary_factor", 1 / 8), 2))),
        window=config.integer("sliding_window", maximum=_LONGEST_WINDOW),
        groups=config.integer("o_groups"),
        group_rank=config.integer("o_lora_rank"),
        eps=norm_eps(config),
    )
    if config.integer("num_key_value_heads", 1) != 1:
        raise config.refusal("num_key_value_heads", "must be 1")
    if shape.heads % shape.groups:
        raise config.refusal("o_groups", f"must divide num_attention_heads ({shape.heads})")
    if shape.rope > width or shape.rope % 2:
        raise config.refusal("qk_rope_head_dim", f"must be even, and at most head_dim ({width})")
    return shape


def _rotary_configs(config: Config) -> list[Config]:
    """For the layers that have only a window, and for those that compress. Yarn leaves the amplitude alone."""
    rope = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    if "compress" in rope:
        both = [rope.section("main").values, rope.section("compress").values]
    else:
        theta = rope.number("rope_theta", config.number("rope_theta", 10_000))
        both = [{"rope_theta": theta}, rope.values | {"rope_theta": config.number("compress_rope_theta", 160_000)}]
    length = {"max_position_embeddings": config.integer("max_position_embeddings")}
    return [
        Config(length | {"rope_scaling": {"attention_factor": 1, **own, "partial_rotary_factor": 1}}) for own in both
    ]


def _layer_kinds(config: Config, shape: CompressedShape) -> list[tuple[Compression | None, bool]]:
    """How each layer compresses, and whether it routes by hash."""
    count = config.integer("num_hidden_layers")
    if "layer_types" in config:
        rates = config.section("compress_rates").with_defaults(_RUNS)
        types = config.choices("layer_types", count, _RUNS)
        runs = [0 if kind == _WINDOWED else rates.integer(kind) for kind in types]
        indexed = [kind == _INDEXED for kind in types]
    else:
        # More follow, for multi-token prediction.
        runs = config.integers("compress_ratios", None, minimum=0)[:count]
        if len(runs) < count:
            raise config.refusal("compress_ratios", f"must have an item for each of the {count} layers")
        indexed = [run == _RUNS[_INDEXED] for run in runs]
    if "mlp_layer_types" in config:
        hashed = [kind == "hash_moe" for kind in config.choices("mlp_layer_types", count, ["hash_moe", "moe"])]
    else:
        hashed = [index < config.integer("num_hash_layers", 3, minimum=0) for index in range(count)]
    return [
        (Compression(run, IndexShape.read(config, shape.rope) if is_indexed else None) if run else None, is_hashed)
        for run, is_indexed, is_hashed in zip(runs, indexed, hashed, strict=True)
    ]
