"""The masks of a request's `allowed_token_ids` and `bad_words`."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from text_generation_server.shard.sampling.base import TokenMask
from text_generation_server.shard.sampling.params import SamplingParams


class TokenFilter:
    """Bans every token that is not allowed, and the token that would complete a bad word."""

    def __init__(self, params: SamplingParams, vocab_size: int) -> None:
        self._allowed = np.full(vocab_size, not params.allowed_token_ids)
        self._allowed[list(params.allowed_token_ids)] = True
        self._banned_after: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for *prefix, last in params.bad_words:
            self._banned_after[tuple(prefix)].append(last)
        self._prefix_lengths = {len(prefix) for prefix in self._banned_after}

    def mask_after(self, output: Sequence[int]) -> TokenMask:
        """Returns the tokens that may follow `output`. A bad word that began in the prompt does not count."""
        mask = self._allowed.copy()
        for length in self._prefix_lengths:
            if length <= len(output) and (banned := self._banned_after.get(tuple(output[len(output) - length :]))):
                mask[banned] = False
        return mask
