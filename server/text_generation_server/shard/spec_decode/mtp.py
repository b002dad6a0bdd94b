"""Drafts from a model's predictor, such as DeepSeek-V3's MTP layer.

The predictor's row at position p takes the model's state at p and the token at p + 1, and predicts the token at p + 2.
So it follows each of the model's passes, once the tokens have been sampled, and its last row gives the first draft.
Each further draft takes a pass of its own, on the predictor's last state and draft. Those wait for the next step, which
brings the blocks for their rows and tells how many drafts would pay.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, islice
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_kernels.backend import Chunk
from text_generation_server.shard.model_runner import ModelRunner
from text_generation_server.shard.sampling.device import Questions
from text_generation_server.shard.sampling.host import Sampler
from text_generation_server.shard.spec_decode.proposer import Order

_FIRST_RATE = 0.8
_LEARNING_RATE = 0.1
# A depth that is no longer drafted teaches nothing. Its rate creeps towards that of the one before, until it is tried.
_FORGETTING_RATE = 0.01


class MtpProposer:
    """One sequence's guesses, and how often they come true. `tokens` and `blocks` are lists that their owner updates.

    The first guess is made in every step, verified or not, so it takes no row to learn that drafts succeed again.
    """

    def __init__(self, tokens: Sequence[int], blocks: Sequence[int], sampler: Sampler | Questions) -> None:
        self.tokens, self.blocks, self.sampler = tokens, blocks, sampler
        # At the tokens from `_first` on.
        self.guesses: list[int] = []
        self._first = len(tokens)
        # The predictor's, from which the last guess was made.
        self.state = torch.empty(0)
        # For each depth, how often its guess was right when those before it were.
        self._rates = defaultdict[int, float](lambda: _FIRST_RATE)

    @property
    def next_position(self) -> int:
        """Of the token that is to be guessed next."""
        return self._first + len(self.guesses)

    def chances(self, most: int) -> list[float]:
        return list(accumulate((self._rates[depth] for depth in range(most if self.guesses else 0)), mul))

    def drafts(self, count: int) -> list[int]:
        return self.guesses[:count]

    def settle(self) -> None:
        """Learns from the tokens that have been sampled since the guesses, and starts again after them."""
        rates, outcomes = self._rates, list(zip(self.guesses, self.tokens[self._first :], strict=False))
        self.guesses, self._first = [], len(self.tokens)
        for depth, (guess, token) in enumerate(outcomes):
            rates[depth] += _LEARNING_RATE * ((guess == token) - rates[depth])
            if guess != token:
                return
        if untried := len(outcomes):
            rates[untried] += _FORGETTING_RATE * (rates[untried - 1] - rates[untried])


class Computed(NamedTuple):
    """What stands of a sequence's rows in the model's pass: its chunk, then each accepted draft."""

    forecast: MtpProposer
    spans: Sequence[Chunk]
    first_row: int
    has_sampled: bool


def follow(passes: ModelRunner, sequences: Sequence[Computed], states: Tensor) -> None:
    """Brings the predictor's cache level with the model's, whose pass gave `states`, and makes the first guesses."""
    sources, token_ids, last_rows = list[int](), list[int](), list[int]()
    for forecast, spans, first_row, _ in sequences:
        forecast.settle()
        start, end = spans[0].start, spans[-1].end
        sources += range(first_row, first_row + end - start)
        # A last token that nothing follows stands in for its follower: the block may be shared, so it must be written.
        token_ids += [*forecast.tokens[start + 1 : end + 1], forecast.tokens[-1]][: end - start]
        last_rows.append(len(token_ids) - 1)
    spans = [span for sequence in sequences for span in sequence.spans]
    guessers = [sequence.forecast if sequence.has_sampled else None for sequence in sequences]
    _guess(passes, guessers, spans, token_ids, last_rows, passes.select(states, sources))


def look_further(passes: ModelRunner, orders: Sequence[Order]) -> None:
    """Makes the guesses after the first, for the orders that were placed with a `MtpProposer`."""
    wanted = [(drafter, length) for drafter, length in orders if isinstance(drafter, MtpProposer)]
    made = 1
    while going := [forecast for forecast, length in wanted if len(forecast.guesses) == made < length]:
        # `follow` writes these rows again from the model's own states, before a block that has them can be shared.
        spans = [Chunk(forecast.next_position - 2, 1, forecast.blocks) for forecast in going]
        states = torch.stack([forecast.state for forecast in going])
        _guess(passes, going, spans, [forecast.guesses[-1] for forecast in going], range(len(going)), states)
        made += 1


def _guess(
    passes: ModelRunner,
    forecasts: Sequence[MtpProposer | None],
    spans: Sequence[Chunk],
    token_ids: Sequence[int],
    rows: Sequence[int],
    earlier: Tensor,
) -> None:
    """Runs the predictor, and adds a guess to the forecast of each of `rows`, unless its logits are not finite."""
    predicted = passes.run(spans, token_ids, rows, earlier)
    # A copy, as the next replay overwrites them.
    owners = zip(forecasts, predicted.states.clone(), strict=True)
    for logits in predicted.logits:
        asked = {}
        for row, (forecast, state) in enumerate(islice(owners, len(logits))):
            if forecast:
                asked[row], forecast.state = forecast, state
        for forecast, token in zip(asked.values(), _choose(passes, asked, logits) if asked else (), strict=True):
            if token is not None:
                forecast.guesses.append(token)


def _choose(passes: ModelRunner, forecasts: dict[int, MtpProposer], logits: Tensor) -> list[int | None]:
    """With the very draw that will sample the position: where the two distributions are close, so are its results."""
    if sample := passes.backend.sample:
        questions = []
        for row, forecast in forecasts.items():
            assert isinstance(forecast.sampler, Questions)
            question = forecast.sampler.sample(row, forecast.next_position, forecast.tokens, None)
            questions.append(question._replace(return_logprobs=False, num_top_logprobs=0))
        return [answer.token if answer else None for answer in sample(logits, questions)()]
    tokens, rows = list[int | None](), logits.float().numpy(force=True)
    for row, forecast in forecasts.items():
        assert isinstance(forecast.sampler, Sampler)
        is_finite = forecast.sampler.can_use(rows[row])
        tokens.append(forecast.sampler.choose(rows[row], forecast.next_position)[0] if is_finite else None)
    return tokens
