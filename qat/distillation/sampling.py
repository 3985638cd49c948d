"""Continuing prompts in a batch, each with random numbers and a length of its own."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_TOP_K = 50
# What a model's own generation config may ask for, and would change its distribution.
_PLAIN = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}


class Request(NamedTuple):
    """A prompt, the most tokens to add to it, and the generator that chooses them."""

    prompt: list[int]
    limit: int
    random: np.random.Generator


class Sampler:
    """Samples ordinary tokens from a causal language model.

    Attributes:
        ordinary: The ids that stand for text.
        on_step: Is called after each token.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.on_step: Callable[[], object] = lambda: None
        added = tokenizer.added_tokens_decoder
        special = {*tokenizer.all_special_ids, *(i for i in added if added[i].special)}
        endings = model.generation_config.eos_token_id
        special.update(endings if isinstance(endings, list) else [endings])
        size = model.get_input_embeddings().weight.shape[0]
        known = {i for i in tokenizer.get_vocab().values() if i < size}
        self.ordinary, self._special = sorted(known - special), sorted(known & special)

    def __call__(self, requests: Sequence[Request], may_end: bool) -> list[list[int]]:
        """What follows each prompt. With `may_end`, it stops before any special token."""
        if not requests:
            return []
        width, steps = max(len(r.prompt) for r in requests), max(r.limit for r in requests)
        # Padding repeats a real token, and is masked.
        ids = [r.prompt[:1] * (width - len(r.prompt)) + r.prompt for r in requests]
        mask = [[0] * (width - len(r.prompt)) + [1] * len(r.prompt) for r in requests]
        draws = np.stack([np.resize(r.random.random(r.limit), steps) for r in requests], 1)
        ids_, mask_, uniform, limits, ordinary, special = (
            torch.tensor(values, device=self.model.device, dtype=dtype)
            for values, dtype in (
                (ids, torch.long),
                (mask, torch.long),
                (draws, torch.float32),
                ([r.limit for r in requests], torch.long),
                (self.ordinary, torch.long),
                (self._special, torch.long),
            )
        )

        def choose(so_far: Tensor, scores: Tensor) -> Tensor:
            step, barred = so_far.shape[1] - width, scores.new_full(scores.shape[1:], -torch.inf)
            barred[ordinary] = 0
            if may_end and step:
                barred[special] = 0
            best, tokens = (scores + barred).topk(min(_TOP_K, len(ordinary)))
            place = (best.softmax(-1).cumsum(-1)[:, :-1] < uniform[step, :, None]).sum(-1, True)
            return torch.full_like(scores, -torch.inf).scatter_(1, tokens.gather(1, place), 0.0)

        def is_done(so_far: Tensor, *_: Any, **__: Any) -> Tensor:
            self.on_step()
            return torch.isin(so_far[:, -1], special) | (so_far.shape[1] - width >= limits)

        rows = self.model.generate(
            input_ids=ids_,
            attention_mask=mask_,
            max_new_tokens=steps,
            max_length=None,
            logits_processor=[choose],
            stopping_criteria=[is_done],
            pad_token_id=(self._special or self.ordinary)[0],
            use_cache=True,
            return_dict_in_generate=False,
            **_PLAIN,
        )
        found = rows[:, width:].tolist()
        return [self._to_end(row[: r.limit]) for row, r in zip(found, requests, strict=True)]

    def decode(self, tokens: list[int]) -> str:
        """Their text, less any part of a character."""
        text = self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return text.replace("\ufffd", "")

    def _to_end(self, tokens: list[int]) -> list[int]:
        special = set(self._special)
        return tokens[: next((n for n, token in enumerate(tokens) if token in special), None)]


def is_degenerate(tokens: Sequence[int], text: str) -> bool:
    """Whether it is blank, or much of it repeats eight tokens that came earlier."""
    runs = [tuple(tokens[start : start + 8]) for start in range(len(tokens) - 7)]
    return not text.strip() or len(set(runs)) < 0.7 * len(runs)
