"""DeepSeek-V2, and the models that differ from it only in their config.

V3, R1 and Kimi-K2 route tokens to experts by another rule, and V3 adds multi-token prediction (MTP). V3.2 is V3 with
a lightning indexer in each layer, which selects the positions that a token attends to.
"""

from text_generation_server.layers.builder import Builder
from text_generation_server.layers.mla import MLAAttention
from text_generation_server.models.configs.deepseek_v2 import DeepseekV2Config
from text_generation_server.models.decoder import Decoder
from text_generation_server.models.mtp import MtpLayer


class DeepseekV2(Decoder):
    """A decoder with multi-head latent attention (MLA), and a mixture of experts in most layers."""

    config: DeepseekV2Config

    def __init__(self, config: DeepseekV2Config, builder: Builder) -> None:
        super().__init__(config, builder)
        self.draft_model = self._load_mtp_layer(builder)

    def load_attention(self, builder: Builder, prefix: str, layer_index: int) -> MLAAttention:
        return MLAAttention(builder, prefix, self.config.attention, self.rotary_emb)

    def _load_mtp_layer(self, builder: Builder) -> MtpLayer | None:
        """Loads the first MTP layer if it is wanted and stored, and skips the tensors of those that are not loaded."""
        config = self.config
        tensors = builder.weights.tensors
        # The MTP layers are numbered after the model's own. Many exports declare one but drop its tensors.
        first = config.num_hidden_layers
        declared = range(first, first + config.num_nextn_predict_layers)
        loads_first = builder.speculative and len(declared) > 0 and tensors.has_layer(f"model.layers.{first}")

        for index in declared[1:] if loads_first else declared:
            tensors.skip(rf"model\.layers\.{index}\..*")
        return MtpLayer(builder, self, first, config.parse_mtp_mlp()) if loads_first else None
