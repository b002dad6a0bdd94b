"""A proposer that a test controls."""

from text_generation_server.shard.spec_decode.proposer import Proposer


class ScriptedProposer(Proposer):
    """Drafts from given texts, which need not be the answers. A sequence takes the text that has its first token."""

    def __init__(self, texts):
        self._texts = {text[0]: text for text in texts}

    def add_sequence(self, sequence):
        pass

    def remove_sequence(self, sequence):
        pass

    def acceptance_probs(self, sequence, max_drafts):
        return [1] * len(self._drafts(sequence, max_drafts))

    def propose(self, proposals):
        return [self._drafts(*proposal) for proposal in proposals]

    def _drafts(self, sequence, count):
        return self._texts.get(sequence.tokens[0], [])[len(sequence.tokens) :][:count]
