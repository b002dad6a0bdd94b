"""A request's sampling parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum


class LogprobsMode(Enum):
    """The distribution under which a sampled token's log-probability is reported."""

    NONE = 0
    # The model's own distribution, as OpenAI reports.
    RAW = 1
    # The distribution after penalties, temperature and filters, as TGI reports.
    PROCESSED = 2


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one sequence is sampled. The fields apply in order, and zero turns one off. shard.proto defines each."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 0.0
    relative_frequency_penalty: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    grammar: str = ""
    min_tokens: int = 0
    end_token_ids: Sequence[int] = ()
    allowed_token_ids: Sequence[int] = ()
    bad_words: Sequence[Sequence[int]] = ()
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 0.0
    typical_p: float = 0.0
    min_p: float = 0.0
    seed: int = 0
    logprobs: LogprobsMode = LogprobsMode.NONE
    top_logprobs: int = 0

    @property
    def has_penalties(self) -> bool:
        additive = self.relative_frequency_penalty, self.frequency_penalty, self.presence_penalty
        return self.repetition_penalty not in (0, 1) or any(additive)

    @property
    def bans_tokens(self) -> bool:
        return bool(self.allowed_token_ids or self.bad_words)

    @property
    def has_filters(self) -> bool:
        return bool(self.top_k or 0 < self.top_p < 1 or 0 < self.typical_p < 1 or self.min_p)
