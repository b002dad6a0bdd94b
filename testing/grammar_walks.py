"""Answers that a grammar allows, as a model that knows nothing would write them."""

import numpy as np

from text_generation_server.shard.structured_output.compile import next_tokens


def random_walk(shard, generator, favourites=()):
    """The ids of a whole answer to a scripted shard's latest request. `favourites` help it to end."""
    matcher, tokenizer, ids = shard.matcher(), shard.grammar_tokenizer, []
    while not (matcher.is_stopped() or (matcher.is_accepting() and generator.random() < 0.5)):
        bits = np.frombuffer(next_tokens(tokenizer, matcher).bits, np.uint8)
        allowed = np.flatnonzero(np.unpackbits(bits, count=tokenizer.vocab_size, bitorder="little")).tolist()
        liked = [token for token in favourites if token in allowed]
        ids.append(generator.choice(liked if liked and generator.random() < 0.3 else allowed))
        matcher.consume_token(ids[-1])
    return ids
