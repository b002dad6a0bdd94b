"""From token ids to hidden states and back. Every rank has a share of the vocabulary."""

from torch import Tensor

from text_generation_server.layers.builder import Builder


class Vocabulary:
    def __init__(self, build: Builder, embedding: str, head: str, size: int, hidden: int, tied: bool) -> None:
        self.size = size
        self._backend, self._ranks = build.backend, build.ranks
        self._share = build.ranks.shard_range(size)
        if tied:
            # A tied matrix is saved under either name, or both.
            names = [name for name in (embedding, head) if build.stored.tensors.has_layer(name)] or [embedding]
            embedding, head = names[0], names[-1]
        ops, shape = build.backend, (size, hidden)
        self._embedding = self._head = ops.pack_embedding(build.stored.get_weights_col(embedding, shape, self._share))
        if (head, build.head) != (embedding, build.stored):
            self._head = ops.pack_matrix(build.head.get_weights_col(head, shape, self._share))

    def embed(self, ids: Tensor) -> Tensor:
        if self._ranks.world_size == 1:
            return self._backend.embed(ids, self._embedding)
        own = ids.clamp(self._share.start, self._share.stop - 1)
        rows = self._backend.embed(own - self._share.start, self._embedding)
        return self._ranks.all_reduce(rows.masked_fill_((own != ids)[:, None], 0))

    def logits(self, x: Tensor) -> Tensor:
        return self._ranks.all_gather(self._backend.linear(x, self._head), self.size)
