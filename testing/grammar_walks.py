"""Random walks through a grammar, which generate answers by picking any token that the grammar mask allows."""

import numpy as np

from text_generation_server.shard.structured_output.compile import next_tokens

STOP_PROBABILITY = 0.5
PREFERRED_PROBABILITY = 0.3
MAX_TOKENS = 10_000


def random_walk(shard, generator, preferred_tokens=()):
    """Returns the token ids of a random, complete answer under the grammar of a scripted shard's latest request.

    The walk favours `preferred_tokens`. Closing quotes and brackets there make it end sooner.
    """
    matcher = shard.matcher()
    ids = []
    while not matcher.is_stopped():
        if matcher.is_accepting() and generator.random() < STOP_PROBABILITY:
            break
        candidates = _allowed_tokens(shard.grammar_tokenizer, matcher)
        preferred = [token for token in preferred_tokens if token in candidates]
        if preferred and generator.random() < PREFERRED_PROBABILITY:
            candidates = preferred
        token = generator.choice(candidates)
        matcher.consume_token(token)
        ids.append(token)
        assert len(ids) < MAX_TOKENS, f"the walk does not end: {shard.grammar_tokenizer.decode_str(ids[:500])}"
    return ids


def _allowed_tokens(tokenizer, matcher):
    packed_mask = np.frombuffer(next_tokens(tokenizer, matcher).bits, np.uint8)
    mask = np.unpackbits(packed_mask, count=tokenizer.vocab_size, bitorder="little")
    return np.flatnonzero(mask).tolist()
