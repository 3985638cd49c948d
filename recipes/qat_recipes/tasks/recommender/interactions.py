"""A CSV of ratings or clicks, as arrays."""

import csv
import hashlib
import math
import re
import unicodedata
import zlib
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qat.utils import one_of
from qat_recipes.tasks.recommender.settings import RecommenderSettings
from qat_recipes.tasks.text_files import opened

_LABELS = ("rating", "click", "clicked", "label")
_BOOLEANS = {"true": "1", "false": "0"}
_WHOLE_WITH_POINT = re.compile(r"(-?\d+)\.0+")


class Columns(NamedTuple):
    label: str
    dense: list[str]
    features: list[str]

    @classmethod
    def of(cls, header: list[str], settings: RecommenderSettings, source: Path) -> "Columns":
        """The columns that the settings name. By default, all others are categorical features."""

        def column(setting: str, name: str) -> str:
            return one_of(f"{setting}, as a column of {source},", name, header)

        likely = [name for name in _LABELS if name in header]
        if settings.label is None and len(likely) != 1:
            raise ValueError(f"give --label: {source} has the columns {', '.join(header)}")
        label = column("label", settings.label or likely[0])
        dense = [column("dense", name) for name in settings.dense or ()]
        others = sorted(set(header) - {label, "timestamp", "", *dense})
        features = [column("features", name) for name in settings.features or others]
        if len(features) < 2 or label in features + dense:
            raise ValueError(
                f"{source} needs two or more features, such as user and item, other than the label"
            )
        return cls(label, dense, features)


class Interactions:
    """Each row's label, its numbers, and for each feature a bag of hashed values, split at `|`."""

    def __init__(
        self, source: str, settings: RecommenderSettings, columns: Columns | None = None
    ) -> None:
        path = Path(source).expanduser()
        rows = _rows(path)
        header = [name.lower() for name in next(rows, (0, []))[1]]
        if not header:
            raise ValueError(f"{path} is empty")
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise ValueError(f"{path} has two columns called {repeated[0]!r}")
        self.columns = columns = columns or Columns.of(header, settings, path)
        if missing := {columns.label, *columns.dense, *columns.features} - set(header):
            raise ValueError(f"{path} lacks the column {min(missing)!r}")

        numbers, ids, ends = array("f"), array("i"), array("q", [0])
        for line, cells in rows:
            if len(cells) != len(header):
                raise ValueError(
                    f"{path}, line {line}: {len(cells)} cells under {len(header)} column names"
                )
            row = dict(zip(header, cells, strict=True))
            numbers.append(_number(row[columns.label], f"{path}, line {line}: {columns.label}"))
            numbers.extend(
                _number(row[name] or "0", f"{path}, line {line}: {name}") for name in columns.dense
            )
            for name in columns.features:
                ids.extend(zlib.crc32(v.encode()) % settings.table_rows for v in _values(row[name]))
                ends.append(len(ids))
        if not numbers:
            raise ValueError(f"{path} has no rows")
        self.numbers = np.frombuffer(numbers, np.float32).reshape(-1, 1 + len(columns.dense))
        self.ids, self.ends = np.frombuffer(ids, np.int32), np.frombuffer(ends, np.int64)
        self.digest = "".join(
            hashlib.sha256(part).hexdigest()[:16] for part in (numbers, ids, ends)
        )

    @property
    def labels(self) -> np.ndarray:
        return self.numbers[:, 0]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitems__(self, indices: Sequence[int]) -> dict[str, Tensor]:
        numbers, count = torch.from_numpy(self.numbers[list(indices)]), len(self.columns.features)
        batch = {
            "labels": numbers[:, 0],
            "dense": numbers[:, 1:].sign() * numbers[:, 1:].abs().log1p(),
        }
        for feature in range(count):
            places = np.asarray(indices) * count + feature
            bags = [
                self.ids[start:end]
                for start, end in zip(self.ends[places], self.ends[places + 1], strict=True)
            ]
            batch[f"ids {feature}"] = torch.from_numpy(np.concatenate(bags)).long()
            batch[f"offsets {feature}"] = torch.tensor([0, *map(len, bags[:-1])]).cumsum(0)
        return batch


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold something, with their line numbers and without surrounding space."""
    with opened(path, newline="") as file:
        first = next((line for line in file if line.strip()), "")
        file.seek(0)
        reader = csv.reader(
            file, delimiter=max(",;\t", key=first.count), skipinitialspace=True, strict=True
        )
        try:
            for cells in reader:
                if any(stripped := [cell.strip() for cell in cells]):
                    yield reader.line_num, stripped
        except csv.Error as error:
            raise ValueError(f"{path}, line {reader.line_num}: {error}") from None


def _values(cell: str) -> Iterator[str]:
    """A bag's values. Pandas writes the id 31 as 31.0 once its column has a blank."""
    for value in map(str.strip, unicodedata.normalize("NFKC", cell).split("|")):
        if value:
            yield whole[1] if (whole := _WHOLE_WITH_POINT.fullmatch(value)) else value


def _number(text: str, where: str) -> float:
    try:
        value = float(_BOOLEANS.get(text.lower(), text))
    except ValueError:
        value = math.nan
    if not abs(value) < 1e38:
        raise ValueError(f"{where} must be a number, with a point for decimals; got {text!r}")
    return value
