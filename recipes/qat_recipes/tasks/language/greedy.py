"""A few greedy generations, which show damage that a mean loss can hide."""

from typing import Any

import torch

from qat.utils import encode, opening_of

NEW_TOKENS = 32
_OPENINGS = ("The three largest cities in Europe are", "def is_prime(n):\n", "When she got home,")
_QUESTIONS = (
    "What is the capital of Japan, and what is it known for?",
    "Write a Python function that tests whether a number is prime.",
    "What is 17 plus 26?",
)


def greedy_generations(
    model: Any, tokenizer: Any, prompts: list[str] | None, device: torch.device
) -> dict[str, str]:
    """What follows each prompt, or for a chat model, its reply. None stands for the defaults."""
    is_chat = bool(getattr(tokenizer, "chat_template", None))
    if prompts is None:
        prompts = list(_QUESTIONS if is_chat else _OPENINGS)
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    written = {}
    for prompt in prompts:  # one at a time, or a scale that spans the batch would join them
        if is_chat:
            turn = [{"role": "user", "content": prompt}]
            text = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
            tokens = encode(text, tokenizer)
        else:
            tokens = opening_of(tokenizer) + encode(prompt, tokenizer)
        room = min(NEW_TOKENS, limit - len(tokens)) if limit > 0 else NEW_TOKENS
        new = _continued(model, torch.tensor([tokens], device=device), room) if room > 0 else []
        written[prompt] = tokenizer.decode(new, skip_special_tokens=True)
    return written


def _continued(model: Any, tokens: torch.Tensor, count: int) -> list[int]:
    # The model's own generation config may ask for sampling, beams or penalties.
    plain = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
    plain |= {"no_repeat_ngram_size": 0, "num_return_sequences": 1}
    lengths = {"max_new_tokens": count, "max_length": None}
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    # One row is never padded, but transformers warns if it has no token for that.
    output = model.generate(**inputs, **plain, **lengths, pad_token_id=0)
    return output[0, tokens.shape[1] :].tolist()
