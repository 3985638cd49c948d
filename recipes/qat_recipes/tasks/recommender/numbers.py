"""The numbers in a CSV's cells, with a point or a comma for decimals."""

from pathlib import Path

import numpy as np
import pandas as pd

_BOOLEANS = {"true": "1", "false": "0"}
_NUMBER = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?"
# 1,200 and 1.200 may be thousands, so only other numbers show which mark a file has for decimals.
_GROUPED = r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}"


class Numbers:
    """Reads a file's numbers a block at a time. Call `check` after the last."""

    def __init__(self, path: Path, delimiter: str) -> None:
        self.path, self.takes_commas = path, delimiter != ","
        self._first: dict[str, str] = {}

    def read(self, cells: pd.Series) -> np.ndarray:
        """The values of a column's cells, which are indexed by their lines."""
        text = cells.str.normalize("NFKC").str.replace("−", "-").str.lower().replace(_BOOLEANS)
        if self.takes_commas:
            grouped = text.str.fullmatch(_GROUPED)
            point, comma = (text.str.contains(mark, regex=False) for mark in ".,")
            kinds = {"point": point, "comma": comma & ~grouped, "doubt": comma & grouped}
            for kind, found in kinds.items():
                if found.any():
                    self._first.setdefault(kind, self._place(cells, found))
            text = text.str.replace(",", ".", regex=False)
        values = text.where(text.str.fullmatch(_NUMBER), "nan").to_numpy(object).astype(float)
        if (bad := ~(np.abs(values) < 1e38)).any():
            line, form = cells.index[bad][0], "no separators" if self.takes_commas else "a point"
            raise ValueError(
                f"{self.path}, line {line}: {cells.name} must be a number, with {form} for "
                f"{'thousands' if self.takes_commas else 'decimals'}; got {cells[line]!r}"
            )
        return values.astype(np.float32)

    def check(self) -> None:
        """Raise ValueError if a comma or a point might have marked thousands."""
        first = self._first
        if "comma" in first and "point" in first:
            raise ValueError(
                f"{self.path} has a comma in {first['comma']} and a point in {first['point']}; "
                "use one mark for decimals, and none for thousands"
            )
        if "doubt" in first and "comma" not in first:
            raise ValueError(
                f"{self.path}: the comma in {first['doubt']} may mark decimals or thousands; "
                "use a point for decimals, and nothing for thousands"
            )

    @staticmethod
    def _place(cells: pd.Series, found: pd.Series) -> str:
        line = found.idxmax()
        return f"{cells[line]!r} (line {line}, {cells.name})"
