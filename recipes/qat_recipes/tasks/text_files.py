"""Opening the text files that people save."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

_COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ARCHIVES = (".zip", ".zst", ".lz4", ".7z", ".tar", ".tgz")
_DOCUMENTS = (".xlsx", ".xls", ".ods", ".docx", ".pdf", ".rtf", ".parquet")


def uncompressed(path: Path) -> Path:
    """The file's name in lower case, less any suffix of compression."""
    name = Path(path.name.lower())
    return name.with_suffix("") if name.suffix in _COMPRESSED else name


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    """A UTF-8 file, perhaps compressed, with or without a BOM and with any line ending."""
    if (suffix := uncompressed(path).suffix) in _ARCHIVES + _DOCUMENTS:
        advice = "unpack it" if suffix in _ARCHIVES else "save it as CSV or plain text"
        raise ValueError(f"{path} is a {suffix} file; {advice}")
    with _COMPRESSED.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:
        try:
            if "\0" in file.read(4096):
                raise ValueError(f"{path} is not UTF-8 text (it holds NUL bytes); save it as UTF-8")
            file.seek(0)
            yield file
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8"
            ) from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{path} is cut short or damaged: {error}") from None
