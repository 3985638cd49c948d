"""The records of a file or of a Hugging Face data set, each after the place where it was found."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from qat_recipes.tasks.csv_files import CsvFile
from qat_recipes.tasks.text_files import opened

Records: TypeAlias = Iterator[tuple[str, Any]]

_LONGEST_RECORD = 2**26
_COLUMNS = ("text", "messages", "conversations", "prompt", "instruction")


def data_set_records(source: str, splits: Sequence[str]) -> Records:
    """The records of NAME[:CONFIG][@SPLIT], by default from the first of `splits` that it has."""
    import datasets

    located, _, split = source.partition("@")
    name, _, configuration = located.partition(":")
    try:
        parts = datasets.load_dataset(
            str(Path(name).expanduser()), configuration or None, streaming=True
        )
    except Exception as error:  # the hub and each file format raise their own kinds
        raise ValueError(
            f"{source} is neither a file nor a data set that can be loaded: {error}"
        ) from None
    chosen = next((part for part in ([split] if split else splits) if part in parts), None)
    if chosen is None:
        raise ValueError(
            f"{name} has the splits {', '.join(map(str, parts))}; name one, as in {located}@SPLIT"
        )
    yield from _arrow_rows(source, lambda: parts[chosen])


def _json(path: Path) -> Records:
    """JSON Lines or an array. Arrow would make dates of strings, and merge tools' schemas."""
    with opened(path) as file:
        is_array = file.read(4096).lstrip().startswith("[")
        file.seek(0)
        if is_array:
            try:
                records = json.load(file)
            except (json.JSONDecodeError, RecursionError) as error:
                raise ValueError(f"{path} is not one JSON array: {error}") from None
            for number, record in enumerate(records, 1):
                yield f"{path}, record {number}", record
            return
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_RECORD), ""), 1):
            try:
                if line.strip():
                    yield f"{path}, line {number}", json.loads(line)
            except (json.JSONDecodeError, RecursionError) as error:
                raise ValueError(
                    f"{path}, line {number}: each line must be one JSON object of at most 64 "
                    f"MB, or the file one array ({error})"
                ) from None


def _csv(path: Path) -> Records:
    table = CsvFile(path, _COLUMNS, padded=False)
    for line, cells in table:
        yield f"{path}, line {line}", dict(zip(table.header, cells, strict=True))


def _parquet(path: Path) -> Records:
    from pyarrow import parquet

    def rows() -> Iterator[Any]:
        with parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(256):
                yield from batch.to_pylist()

    return _arrow_rows(path, rows)


def _arrow(path: Path) -> Records:
    import datasets

    return _arrow_rows(path, lambda: datasets.Dataset.from_file(str(path)))


def _arrow_rows(source: Path | str, rows: Callable[[], Any]) -> Records:
    try:
        for number, row in enumerate(rows(), 1):
            yield f"{source}, row {number}", _without_nulls(row)
    except Exception as error:  # the hub and each file format raise their own kinds
        raise ValueError(f"cannot read {source}: {error}") from None


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column, with nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


# By suffix. Any other file is plain text.
READERS: dict[str, Callable[[Path], Records]] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _json),
    **dict.fromkeys((".csv", ".tsv"), _csv),
    **dict.fromkeys((".parquet", ".pq"), _parquet),
    ".arrow": _arrow,
}
