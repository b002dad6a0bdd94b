"""Answers that a grammar allows, as a model that knows nothing would write them."""

import numpy as np

from text_generation_server.shard.matchers import next_tokens


def random_walk(shard, generator, favourites=()):
    """The ids of a whole answer to a scripted shard's latest request. `favourites` help it to end."""
    matcher, tokenizer, ids = shard.matcher(), shard.grammar_tokenizer, []
    while not (matcher.is_stopped() or (matcher.is_accepting() and generator.random() < 0.5)):
        allowed = np.flatnonzero(next_tokens(tokenizer, matcher, tokenizer.vocab_size)).tolist()
        liked = [token for token in favourites if token in allowed]
        ids.append(generator.choice(liked if liked and generator.random() < 0.3 else allowed))
        matcher.consume_token(ids[-1])
    return ids
