"""A drafter that a test controls."""


class Foresight:
    """Drafts from a given text, which need not be the answer."""

    def __init__(self, text, tokens):
        self._text, self._tokens = text, tokens

    def chances(self, most):
        return [1] * len(self.drafts(most))

    def drafts(self, count):
        return self._text[len(self._tokens) :][:count]
