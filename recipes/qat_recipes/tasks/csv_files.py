"""The header and the rows of a CSV file, as spreadsheets and dataframes save it."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from qat_recipes.tasks.text_files import opened, uncompressed

_DELIMITERS = (",", ";", "\t", "|", "::")
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_LONGEST_CELL = 2**26
_MOST_TITLE_ROWS = 20

Row = tuple[int, list[str]]


class CsvFile:
    """A table under a header, which may itself lie under a `sep=` line and title rows.

    Pandas would fill a short row with blanks and lose count of lines, so `csv` splits the cells.

    Args:
        path: The file.
        expected: Column names in lower case, of which a header should have one.
        padded: Whether the space around a cell means nothing.

    Attributes:
        header: The names of the columns, in lower case.
        delimiter: What lies between cells.
    """

    def __init__(self, path: Path, expected: Collection[str], padded: bool) -> None:
        self.path, self.padded = path, padded
        with opened(path) as file:
            declared = _SEP_LINE.fullmatch(file.readline(100))
        self._start = 1 if declared else 0
        usual = "\t" if uncompressed(path).suffix == ".tsv" else ","
        delimiters = [declared[1]] if declared else dict.fromkeys((usual, *_DELIMITERS))
        candidates = [(d, *row) for d in delimiters for row in self._possible_headers(d)]
        if not candidates:
            list(self._rows(usual))  # a bad quote on the first line is the cause, if there is one
            raise ValueError(f"{path} is empty")
        # With no expected name, the first of the longest rows is taken, for the caller to refuse.
        self.delimiter, self._start, self.header = max(
            candidates, key=lambda found: _likelihood(found[2], expected)
        )
        numbered = self.header == [str(number) for number in range(len(self.header))]
        named = any(name in expected and not _NUMBER.fullmatch(name) for name in self.header)
        if not (named or numbered) and any(map(_NUMBER.fullmatch, self.header)):
            raise ValueError(
                f"{path} has no header: line {self._start} holds values. Add a first line that "
                f"names its {len(self.header)} columns, with {self.delimiter!r} between them"
            )
        if repeated := [name for name in self.header if name and self.header.count(name) > 1]:
            raise ValueError(f"{path} has two columns called {repeated[0]!r}")

    def __iter__(self) -> Iterator[Row]:
        """Each row that holds something, after its line number."""
        for line, cells in self._rows(self.delimiter):
            if len(cells) != len(self.header):
                raise ValueError(
                    f"{self.path}, line {line}: {len(cells)} cells under {len(self.header)} "
                    "column names"
                )
            # Files that were joined repeat their header.
            if len(cells) == 1 or any(
                _name(cell) != name for cell, name in zip(cells, self.header, strict=True)
            ):
                yield line, cells

    def _possible_headers(self, delimiter: str) -> list[Row]:
        """The first rows that are wider than all above them, as a header is than its titles."""
        found: list[Row] = []
        with suppress(_BadQuotes):  # under the wrong delimiter
            for line, cells in islice(self._rows(delimiter), _MOST_TITLE_ROWS):
                if not found or _width(cells) > _width(found[-1][1]):
                    found.append((line, [_name(cell) for cell in cells]))
        return found

    def _rows(self, delimiter: str) -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        start = self._start
        with opened(self.path) as file:
            lines: Iterator[str] = islice(file, start, None)
            if delimiter == "::":  # MovieLens has it, and csv takes one character
                lines, delimiter = (line.replace("::", "\x1f") for line in lines), "\x1f"
            reader = csv.reader(
                lines, delimiter=delimiter, skipinitialspace=self.padded, strict=True
            )
            line = start + 1
            try:
                for cells in reader:
                    if any(stripped := [cell.strip() for cell in cells]):
                        yield line, stripped if self.padded else cells
                    line = start + reader.line_num + 1
            except csv.Error as error:
                raise _BadQuotes(f"{self.path}, line {line}: bad quotes ({error})") from None


class _BadQuotes(ValueError):
    pass


def _name(cell: str) -> str:
    return cell.strip().lower()


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _likelihood(names: list[str], expected: Collection[str]) -> tuple[bool, int, int]:
    """Higher for a row that is more like a header. Spreadsheets pad titles with empty cells."""
    return any(name in expected for name in names), len(names), min(_width(names), 3)
