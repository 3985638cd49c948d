"""What a Hugging Face tokenizer makes of text."""

from typing import Any


def encode(text: str, tokenizer: Any) -> list[int]:
    """Tokenize a text, and add no special token.

    Args:
        text: Any text.
        tokenizer: A Hugging Face tokenizer.

    Returns:
        The ids of its tokens.
    """
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def opening_of(tokenizer: Any) -> list[int]:
    """Find what a tokenizer puts before a text. Some that have a BOS token do not use it.

    Args:
        tokenizer: A Hugging Face tokenizer.

    Returns:
        The ids of those tokens, if any.
    """
    bare, full = encode("a", tokenizer), tokenizer("a")["input_ids"]
    return full[: full.index(bare[0])] if bare else []
