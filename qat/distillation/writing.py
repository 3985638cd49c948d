"""Text that a language model writes for itself, so that distilling it needs no data."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch

from qat._utils.atomic import write_text
from qat._utils.imports import require
from qat._utils.tokens import opening_of
from qat.distillation.dialogue import Dialogues
from qat.distillation.logits import is_causal
from qat.distillation.sampling import Request, Sampler, is_degenerate
from qat.model.modes import evaluating, switched
from qat_kernels.checks import integer, number
from qat_kernels.functional import is_dtensor

Record: TypeAlias = dict[str, Any]
_Writer: TypeAlias = Callable[[Sequence[np.random.Generator]], Sequence[Record | None]]

_CHAT_SHARE = 0.75
_LONGEST_LEAD = 12
_ATTEMPTS = 20


def generate_text(
    model: Any,
    tokenizer: Any,
    samples: int,
    length: int = 256,
    *,
    path: str | os.PathLike[str] | None = None,
    chat_share: float | None = None,
    seed: int = 0,
    start: int = 0,
    batch_size: int = 64,
    progress: bool = True,
) -> list[Record]:
    """Have a causal language model write text to be distilled or calibrated on.

    Each text and each conversation starts from a random token of the vocabulary, and goes on by
    sampling among the 50 likeliest. A chat model writes the user's turns too. A sample that is
    blank or that loops is written again. The model runs in eval mode with its casts off, on its
    own device and in its own dtype. If it is sharded, every rank must make the same call.

    Args:
        model: A Hugging Face causal language model.
        tokenizer: Its tokenizer.
        samples: How many to write.
        length: The tokens in a text, and the most in a conversation with its template.
        path: A JSON Lines file to write them to, whole or not at all.
        chat_share: The share that are conversations. By default three quarters if the tokenizer
            has a chat template, and otherwise none.
        seed: With a sample's number, this seeds all that is random in it.
        start: The number of the first sample, to add to those of an earlier call.
        batch_size: How many are written at once, or fewer if a GPU runs out of memory. It changes
            them only through rounding.
        progress: Whether to show a bar on stderr.

    Returns:
        The records, each with `text` or with `messages`, as `qat train --train` reads them.

    Raises:
        TypeError: The model is not a causal language model.
        ValueError: An argument is wrong, or the model writes nothing but degenerate samples.
    """
    if not is_causal(model):
        raise TypeError(
            f"model must be a Hugging Face causal language model; got {type(model).__name__}"
        )
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    context = context if context > 0 else sys.maxsize
    integer("length", length, len(opening_of(tokenizer)) + 2, context)
    for name, value, least in (
        *(("samples", samples, 1), ("batch_size", batch_size, 1)),
        *(("seed", seed, 0), ("start", start, 0)),
    ):
        integer(name, value, least)
    has_template = bool(getattr(tokenizer, "chat_template", None))
    share = _CHAT_SHARE * has_template if chat_share is None else chat_share
    if number("chat_share", share, 0, 1) and not has_template:
        raise ValueError("chat_share needs a tokenizer that has a chat template")

    sampler, numbers = Sampler(model, tokenizer), range(start, start + samples)
    writers: dict[bool, _Writer] = {False: partial(_texts, sampler, length, context)}
    if share:
        writers[True] = Dialogues(sampler, length)
    records: dict[int, Record] = {}
    is_sharded = any(map(is_dtensor, model.parameters()))
    with evaluating(model), switched(model, enabled=False), _bar(samples, progress) as bar:
        sampler.on_step = partial(bar.update, 0)  # a batch can take minutes
        for is_chat, writer in writers.items():
            own = [n for n in numbers if (int((n + 1) * share) > int(n * share)) == is_chat]
            for n, record in _written(writer, own, seed, batch_size, is_sharded):
                records[n] = record
                bar.update()
    ordered = [records[n] for n in numbers]
    if path is not None:
        lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in ordered)
        write_text(Path(path).expanduser(), "".join(lines))
    return ordered


def _bar(samples: int, is_shown: bool) -> Any:
    # In a log file every refresh stays.
    pace = {"miniters": 0, "mininterval": 0.5 if sys.stderr.isatty() else 30, "smoothing": 0}
    tqdm = require("tqdm", "recipes").tqdm
    return tqdm(desc="writing text", total=samples, unit="sample", disable=not is_shown, **pace)


def _written(
    writer: _Writer, numbers: list[int], seed: int, batch_size: int, is_sharded: bool
) -> Iterator[tuple[int, Record]]:
    """Each of these samples, from the first attempt at it that is not degenerate."""
    waiting = [(n, 0) for n in numbers]
    while batch := waiting[:batch_size]:
        try:
            records = writer([np.random.default_rng([seed, *attempt]) for attempt in batch])
        except torch.OutOfMemoryError:
            if is_sharded or not (batch_size := len(batch) // 2):  # other ranks would go on
                raise
            continue
        outcomes = list(zip(batch, records, strict=True))
        yield from ((n, record) for (n, _), record in outcomes if record is not None)
        again = [(n, attempt + 1) for (n, attempt), record in outcomes if record is None]
        if any(attempt == _ATTEMPTS for _, attempt in again):
            raise ValueError(
                f"{_ATTEMPTS} times in a row, the model wrote a sample that is blank or loops, so "
                "it cannot write its own data; give it some"
            )
        waiting[:batch_size] = again


def _texts(
    sampler: Sampler, length: int, context: int, randoms: Sequence[np.random.Generator]
) -> list[Record | None]:
    """Plain text, which opens as the tokenizer opens any text.

    With no BOS the first token is the attention sink, so it has to vary as it does in use. Most of
    a vocabulary is rare, so half of the texts lose their first few tokens and start on a usual one.
    """
    opening = opening_of(sampler.tokenizer)
    longest = min(_LONGEST_LEAD, context - length)
    leads = [
        int(r.integers(1, longest + 1)) if longest and r.random() < 0.5 else 0 for r in randoms
    ]
    firsts = [sampler.ordinary[r.integers(len(sampler.ordinary))] for r in randoms]
    requests = [
        Request([*opening, first], length + lead - len(opening) - 1, random)
        for first, lead, random in zip(firsts, leads, randoms, strict=True)
    ]
    records: list[Record | None] = []
    for first, lead, rest in zip(firsts, leads, sampler(requests, may_end=False), strict=True):
        text = sampler.decode(tokens := [first, *rest][lead:])
        records.append(None if is_degenerate(tokens, text) else {"text": text})
    return records
