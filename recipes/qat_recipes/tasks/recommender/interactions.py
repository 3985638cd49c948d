"""A CSV of ratings or clicks, as arrays."""

import hashlib
import re
import unicodedata
import zlib
from array import array
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from qat.utils import one_of
from qat_recipes.tasks.csv_files import CsvFile
from qat_recipes.tasks.folders import counted
from qat_recipes.tasks.recommender.numbers import Numbers
from qat_recipes.tasks.recommender.settings import LABELS, RecommenderSettings

# The time, and the names under which pandas and R save the numbers of the rows.
_NOT_FEATURES = re.compile(r"timestamp||index|level_0|unnamed: [\d.]+|__index_level_\d+__|\.\.\.1")
_BLOCK = 2**15
_DECIMAL_COMMA = re.compile(r"(-?\d+),(\d+)")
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

        likely = [name for name in LABELS if name in header]
        if settings.label is None and len(likely) != 1:
            raise ValueError(f"give --label: {source} has the columns {', '.join(header)}")
        label = column("label", settings.label or likely[0])
        dense = [column("dense", name) for name in settings.dense or ()]
        others = sorted(n for n in set(header) - {label, *dense} if not _NOT_FEATURES.fullmatch(n))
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
        label = columns.label if columns else settings.label
        table = CsvFile(path, [label.strip().lower()] if label else LABELS, padded=True)
        header = table.header
        self.columns = columns = columns or Columns.of(header, settings, path)
        if missing := {columns.label, *columns.dense, *columns.features} - set(header):
            raise ValueError(f"{path} lacks the column {min(missing)!r}")

        numbers, ids, ends = array("f"), array("i"), array("q", [0])
        reader, rows = Numbers(path, table.delimiter), iter(table)
        while block := dict(islice(rows, _BLOCK)):
            frame = pd.DataFrame(list(block.values()), list(block), header)
            values = [frame[columns.label], *(frame[n].replace("", "0") for n in columns.dense)]
            numbers.frombytes(np.stack([reader.read(cells) for cells in values], 1).tobytes())
            # Each distinct cell is hashed once.
            codes, cells = pd.factorize(frame[columns.features].to_numpy().ravel())
            bags = [_bag(cell, settings.table_rows, table.delimiter == ";") for cell in cells]
            for code in codes.tolist():
                ids.extend(bags[code])
                ends.append(len(ids))
        reader.check()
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

    def describe(self) -> str:
        """The rows, and what each column is taken for."""
        label, dense, features = self.columns
        return (
            f"{counted(len(self), 'row')}; label {label}, from {self.labels.min():g} to "
            f"{self.labels.max():g}; features {', '.join(features)}"
        ) + (f"; dense {', '.join(dense)}" if dense else "")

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


def _bag(cell: str, table_rows: int, has_decimal_commas: bool) -> list[int]:
    if has_decimal_commas and (number := _DECIMAL_COMMA.fullmatch(cell)):
        cell = f"{number[1]}.{number[2]}"
    return [zlib.crc32(value.encode()) % table_rows for value in _values(cell)]


def _values(cell: str) -> Iterator[str]:
    """A bag's values. Pandas writes the id 31 as 31.0 once its column has a blank."""
    for value in map(str.strip, unicodedata.normalize("NFKC", cell).split("|")):
        if value:
            yield whole[1] if (whole := _WHOLE_WITH_POINT.fullmatch(value)) else value
