"""The recommender's settings."""

from dataclasses import dataclass, replace
from pathlib import Path

from qat.utils import integer
from qat_recipes.tasks.csv_files import CsvFile
from qat_recipes.tasks.settings import Settings

# The names that the label has by default.
LABELS = ("rating", "click", "clicked", "label")


@dataclass(frozen=True)
class RecommenderSettings(Settings):
    """The settings of `Recommender`.

    Attributes:
        label: The CSV's column to predict. By default, the one called rating, click or label.
        dense: The CSV's numeric columns, as in [price,age].
        features: The CSV's categorical columns. By default, all but timestamp and an index.
        table_rows: The rows of each embedding table, into which values are hashed.
    """

    label: str | None = None
    dense: list[str] | None = None
    features: list[str] | None = None
    table_rows: int = 2**16

    def __post_init__(self) -> None:
        super().__post_init__()
        integer("table_rows", self.table_rows, 1, 2**31)

    def as_in_version_1(self) -> Settings:
        # A saved index that had a name was a feature, and so has a table in the checkpoint.
        labels = [self.label.strip().lower()] if self.label else LABELS
        header = CsvFile(Path(self.required("train")).expanduser(), labels, padded=True).header
        dense = (name.strip().lower() for name in self.dense or ())
        others = sorted(set(header) - {*labels, *dense, "timestamp", ""})
        return replace(self, features=self.features or others)
