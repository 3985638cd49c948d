"""The tokens of what --train or --eval names."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from qat.utils import encode, opening_of
from qat_recipes.tasks.folders import counted
from qat_recipes.tasks.language.chat import rows_of
from qat_recipes.tasks.language.conversations import conversation_of
from qat_recipes.tasks.language.encoding import Row
from qat_recipes.tasks.language.files import files_of
from qat_recipes.tasks.language.records import READERS, Records, data_set_records
from qat_recipes.tasks.text_files import opened, uncompressed

_CHUNK = 2**18


class Piece(NamedTuple):
    """Text that may be cut anywhere, or one conversation's rows. A token with no loss is ~id."""

    text: Sequence[int] = ()
    rows: Sequence[Sequence[int]] = ()


class Source:
    """Files or a data set, read a piece at a time.

    Attributes:
        name: As the user gave it.
        opening: The tokens with which the tokenizer starts a text, as ~id.
    """

    def __init__(self, name: str, tokenizer: Any, splits: Sequence[str]) -> None:
        self.name, self.tokenizer, self.splits = name, tokenizer, splits
        self.files, self.records = files_of(name, splits), 0
        self.opening = [~token for token in opening_of(tokenizer)]
        self._ending = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def __iter__(self) -> Iterator[Piece]:
        self.records = 0
        if self.files is None:
            yield from self._pieces(data_set_records(self.name, self.splits))
        for read, files in groupby(self.files or (), lambda f: READERS.get(uncompressed(f).suffix)):
            if read:
                for file in files:
                    yield from self._pieces(read(file))
            else:
                yield from self._plain(files)

    def describe(self) -> str:
        """The files and the records that were read."""
        files = self.name if self.files is None else counted(len(self.files), "file")
        return f"{files}, {counted(self.records, 'record')}" if self.records else files

    def _plain(self, files: Iterable[Path]) -> Iterator[Piece]:
        for number, text in enumerate(_chunks(files)):
            if len(text) < _CHUNK and not number and text.isspace():
                return
            tokens = encode(text, self.tokenizer)
            yield Piece(tokens if number else self._opened(tokens))

    def _pieces(self, records: Records) -> Iterator[Piece]:
        for where, record in records:
            try:
                piece = self._piece(record)
            except (ValueError, TypeError, jinja2.TemplateError) as error:
                raise ValueError(f"{where}: {error}") from None
            self.records += any(piece)
            yield piece

    def _piece(self, record: Any) -> Piece:
        if not isinstance(record, dict):
            raise ValueError(f'a record must have "text" or "messages"; got {record!r:.60}')
        record = {key: value for key, value in record.items() if value is not None}
        if "text" in record and not record.get("messages"):
            if not isinstance(text := record["text"], str):
                raise ValueError(f'"text" must be a string; got {text!r:.60}')
            tokens = encode(text, self.tokenizer) + self._ending
            return Piece(self._opened(tokens) if text.strip() else ())
        prompt, completion = record.get("prompt"), record.get("completion")
        if "messages" not in record and isinstance(prompt, str) and isinstance(completion, str):
            row = Row(self.tokenizer)
            row.extend_to(prompt, has_loss=False)
            row.extend_to(prompt + completion, has_loss=True)
            ending = [] if row.tokens[-1:] == self._ending else self._ending
            return Piece(rows=[self._opened(row.tokens + ending)])
        return Piece(rows=rows_of(conversation_of(record), self.tokenizer))

    def _opened(self, tokens: list[int]) -> list[int]:
        """The tokens after the opening, once, though the text may have spelled it out itself."""
        size = len(self.opening)
        has_it = [min(token, ~token) for token in tokens[:size]] == self.opening
        return self.opening + tokens[size * has_it :]


def _chunks(files: Iterable[Path]) -> Iterator[str]:
    """The files as one text, in which each starts a line, cut at the ends of lines."""
    text, last = "", "\n"
    for path in files:
        gap = "" if last == "\n" else "\n"
        with opened(path) as file:
            while more := file.read(max(_CHUNK - len(text), 1)):
                text, gap = text + gap + more, ""
                if full := len(text) >= _CHUNK:
                    text += file.readline(_CHUNK)
                    yield text
                text, last = "" if full else text, text[-1]
    if text:
        yield text
