"""The vocabulary-parallel token embedding and output (LM) head."""

from torch import Tensor

from text_generation_kernels.layouts import Shape
from text_generation_server.layers.builder import Builder


class Vocabulary:
    """A model's token embedding and output head. Each rank holds a range of token ids of both."""

    def __init__(self, builder: Builder, embedding_prefix: str, head_prefix: str, shape: Shape, tied: bool) -> None:
        """`shape` is [vocab_size, hidden_size]."""
        self.size, _ = shape
        self._backend = builder.backend
        self._ranks = builder.ranks
        self._shard = builder.ranks.shard_range(self.size)
        if tied:
            embedding_prefix, head_prefix = _tied_prefixes(builder, embedding_prefix, head_prefix)

        self._embedding = self._backend.pack_embedding(
            builder.stored_loader.get_weights_col(builder.weights, embedding_prefix, shape, self._shard)
        )
        # A tied head needs a copy of its own if it is quantised, because the embedding never is.
        if head_prefix == embedding_prefix and builder.head_loader == builder.stored_loader:
            self._head = self._embedding
        else:
            self._head = self._backend.pack_matrix(
                builder.head_loader.get_weights_col(builder.weights, head_prefix, shape, self._shard)
            )

    def embed(self, token_ids: Tensor) -> Tensor:
        """[tokens] → [tokens, hidden_size]."""
        if self._ranks.world_size == 1:
            return self._backend.embed(token_ids, self._embedding)
        # Each rank contributes the rows of its own ids and zeros for the others, and the all-reduce combines them.
        clamped_ids = token_ids.clamp(self._shard.start, self._shard.stop - 1)
        rows = self._backend.embed(clamped_ids - self._shard.start, self._embedding)
        is_on_other_rank = clamped_ids != token_ids
        return self._ranks.all_reduce(rows.masked_fill_(is_on_other_rank[:, None], 0))

    def logits(self, hidden_states: Tensor) -> Tensor:
        """[tokens, hidden_size] → [tokens, vocab_size], whole on every rank."""
        return self._ranks.all_gather(self._backend.linear(hidden_states, self._head), self.size)


def _tied_prefixes(builder: Builder, embedding_prefix: str, head_prefix: str) -> tuple[str, str]:
    """Returns where to read the embedding and the head. A tied matrix is saved under either name, or under both."""
    tensors = builder.weights.tensors
    if not tensors.has_layer(head_prefix):
        return embedding_prefix, embedding_prefix
    if not tensors.has_layer(embedding_prefix):
        return head_prefix, head_prefix
    return embedding_prefix, head_prefix
