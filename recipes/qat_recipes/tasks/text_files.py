"""Opening the text files that people save."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


@contextmanager
def opened(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    """A UTF-8 file, with or without a BOM and with any line ending."""
    try:
        with path.open(encoding="utf-8-sig", newline=newline) as file:
            if "\0" in file.read(4096):
                raise ValueError(f"{path} is not UTF-8 text (it holds NUL bytes); save it as UTF-8")
            file.seek(0)
            yield file
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
