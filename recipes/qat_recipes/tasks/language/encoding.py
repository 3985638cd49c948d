"""Text as tokens. A token that has no loss is written ~id."""

from typing import Any

from qat.utils import encode


class Row:
    """The tokens of a text that grows, a prompt or a reply at a time."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.text = tokenizer, ""
        self.tokens: list[int] = []
        self._encoded: list[int] = []

    def leads_to(self, text: str) -> bool:
        """Whether `text` goes on from this row. An EOS that only closed the row is taken off."""
        if text.startswith(self.text):
            return True
        closed = self.tokens[-1] == self.tokenizer.eos_token_id
        if closed and text.startswith(rest := self.text.removesuffix(self.tokenizer.eos_token)):
            self.text, self.tokens, self._encoded = rest, self.tokens[:-1], self._encoded[:-1]
            return True
        return False

    def extend_to(self, text: str, has_loss: bool) -> None:
        """Add what `text` has after the row's own text."""
        # Encoded alone, the new part could gain a leading space.
        encoded = encode(text, self.tokenizer)
        if encoded[: len(self._encoded)] == self._encoded:
            added = encoded[len(self._encoded) :]
        else:  # a token spans the join, which it cannot do in generation
            added = encode(text[len(self.text) :], self.tokenizer)
        self.tokens += added if has_loss else [~token for token in added]
        self.text, self._encoded = text, encoded
