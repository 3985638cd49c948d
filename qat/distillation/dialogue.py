"""Conversations in which a chat model writes both sides, through its own template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from qat._utils.tokens import encode
from qat.distillation.sampling import Request, Sampler, is_degenerate

# Stands in for a message's content, to show where a template puts it.
_MARK = "QATMARK"
# A text may take a few more tokens when it is read a message at a time.
_SLACK = 4
_LEAST_ROOM, _ROOM_TO_GO_ON = 8, 40
_SENTENCES = re.compile(r"(?s).*(?:(?<!\d)[.?!](?=\s)|[\u3002\uff1f\uff01]|(?<![:\s])(?=\n))")


@dataclass
class _Talk:
    random: np.random.Generator
    messages: list[dict[str, str]] = field(default_factory=list)
    is_over: bool = False


class Dialogues:
    """Writes conversations of at most `length` tokens, their template included."""

    def __init__(self, sampler: Sampler, length: int) -> None:
        self.sampler, self.tokenizer, self.length = sampler, sampler.tokenizer, length
        if (room := self._room([])) < _LEAST_ROOM:
            raise ValueError(
                f"a conversation does not fit in {length} tokens, as the chat template needs "
                f"{length - room + _LEAST_ROOM}; give a greater length, or a chat share of 0"
            )

    def __call__(self, randoms: Sequence[np.random.Generator]) -> list[dict[str, Any] | None]:
        """A record for each generator, or None where the first exchange was degenerate."""
        talks = live = [_Talk(random) for random in randoms]
        while live:
            for role in ("user", "assistant"):
                self._add_turn([talk for talk in live if not talk.is_over], role)
            live = [t for t in live if not t.is_over and self._room(t.messages) >= _ROOM_TO_GO_ON]
        answered = [talk.messages[: len(talk.messages) // 2 * 2] for talk in talks]
        return [{"messages": messages} if messages else None for messages in answered]

    def _add_turn(self, talks: list[_Talk], role: str) -> None:
        requests, starts, closings = [], [], []
        for talk in talks:
            marked = self._render([*talk.messages, {"role": role, "content": _MARK}])
            prompt, found, closing = marked.partition(_MARK)
            if not found:
                raise ValueError(f"the chat template leaves out the {role}'s message")
            # Left to itself, a model asks about the same few things.
            start = (
                "" if talk.messages else self._subjects[talk.random.integers(len(self._subjects))]
            )
            tokens = encode((prompt + start).rstrip(" "), self.tokenizer)
            requests.append(Request(tokens, self._limit(talk, role), talk.random))
            starts.append(encode(start, self.tokenizer))
            closings.append(closing.split()[:1])
        written = self.sampler(requests, may_end=True)
        for talk, request, start_, closing_, tokens in zip(
            talks, requests, starts, closings, written, strict=True
        ):
            text = self.sampler.decode(start_ + tokens)
            if closing_ and closing_[0] in text:  # as [/INST], which is no special token
                text = text.partition(closing_[0])[0]
            elif len(tokens) == request.limit and (whole := _SENTENCES.match(text)):
                text = whole[0]
            message = {"role": role, "content": text.strip()}
            talk.is_over = (
                is_degenerate(tokens, text)
                or any(message["content"] == earlier["content"] for earlier in talk.messages)
                or self._size([*talk.messages, message]) > self.length - _SLACK // 2
            )
            if not talk.is_over:
                talk.messages.append(message)

    def _limit(self, talk: _Talk, role: str) -> int:
        """A question leaves room for its reply, and half of the replies for another question."""
        room = self._room(talk.messages)
        if role == "user":
            return max(room // 3, 1)
        leaves_room = room >= 3 * _ROOM_TO_GO_ON and talk.random.random() < 0.5
        return max(room * 2 // 5 if leaves_room else room, 1)

    def _room(self, messages: list[dict[str, str]]) -> int:
        """The tokens that are left for what is said, up to the end of the next reply."""
        roles = ("user", "assistant")[len(messages) % 2 :]
        blank = [{"role": role, "content": "a"} for role in roles]
        return self.length - _SLACK - self._size(messages + blank)

    def _size(self, messages: list[dict[str, str]]) -> int:
        return len(encode(self._render(messages), self.tokenizer))

    def _render(self, messages: list[dict[str, str]]) -> str:
        return self.tokenizer.apply_chat_template(messages, tokenize=False)

    @cached_property
    def _subjects(self) -> list[str]:
        """The vocabulary's whole words, or its letters if it has none."""
        first = encode("a", self.tokenizer)  # alone, a token may lose its leading space
        texts = self.tokenizer.batch_decode([[*first, token] for token in self.sampler.ordinary])
        pieces = [text[1:] for text in texts]
        words = [p[1:] for p in pieces if p[:1] == " " and p[1:].isalpha() and len(p) > 4]
        chosen = words or [piece for piece in pieces if piece.isalpha()] or [""]
        return sorted({word[:1].upper() + word[1:] for word in chosen})
