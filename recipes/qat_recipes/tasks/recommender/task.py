"""A DLRM-style recommender: embedding bags, a bilinear interaction, and two small MLPs."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import MeanSquaredError, Metric
from torchmetrics.classification import BinaryAUROC

from qat.utils import one_of
from qat_recipes.tasks.base import Prediction, Task, shipped_defaults
from qat_recipes.tasks.recommender.interactions import Interactions
from qat_recipes.tasks.recommender.settings import RecommenderSettings

WIDTH = 32


class DLRM(nn.Module):
    """Predicts `start` plus what it has learned from the hashed features and the numbers."""

    def __init__(self, features: int, dense: int, rows: int, start: float) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, WIDTH) for _ in range(features))
        for weight in self.tables.parameters():
            nn.init.normal_(weight, std=0.05)
        self.bottom = nn.Sequential(nn.Linear(dense, WIDTH), nn.ReLU()) if dense else None
        joined = WIDTH * (features + bool(dense))
        self.interaction = nn.Bilinear(joined, joined, WIDTH)
        self.top = nn.Sequential(
            nn.Linear(joined + WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, 1)
        )
        self.register_buffer("start", torch.tensor(float(start)))

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        parts = [
            table(batch[f"ids {i}"], batch[f"offsets {i}"]) for i, table in enumerate(self.tables)
        ]
        x = torch.cat(parts if self.bottom is None else [*parts, self.bottom(batch["dense"])], 1)
        return self.start + self.top(torch.cat([x, self.interaction(x, x)], 1))[:, 0]


class Recommender(Task):
    """Predicts a click by its log-odds, or a rating by its value."""

    settings_class = RecommenderSettings
    defaults = shipped_defaults("recommender")

    def __init__(self, settings: RecommenderSettings) -> None:
        super().__init__(settings)
        one_of("model", settings.required("model"), ["dlrm"])

    @cached_property
    def predicts_clicks(self) -> bool:
        """Whether every label is 0 or 1."""
        parts = [self.training_data, *(self.held_out_sets if self.settings.eval else [])]
        return all(np.isin(part.labels, (0, 1)).all() for part in parts)

    def load_data(self, source: str, for_training: bool) -> Interactions:
        columns = None if for_training else self.training_data.columns
        return Interactions(source, self.settings, columns)

    def describe_data(self, examples: Any) -> str:
        is_own = isinstance(examples, Interactions)  # a subclass may load others
        return examples.describe() if is_own else super().describe_data(examples)

    def collate(self, examples: dict[str, Tensor]) -> dict[str, Tensor]:
        return examples  # `__getitems__` has made the batch

    def build_model(self) -> nn.Module:
        columns, labels = self.training_data.columns, self.training_data.labels
        start = 0 if self.predicts_clicks else float(labels.mean())
        return DLRM(len(columns.features), len(columns.dense), self.settings.table_rows, start)

    def skeleton(self) -> nn.Module:
        with torch.device("meta"):
            return self.build_model()

    def predict(self, model: Any, batch: dict[str, Tensor]) -> Prediction:
        predicted, labels = model(batch).float(), batch["labels"].float()
        if not self.predicts_clicks:
            loss = functional.mse_loss(predicted, labels, reduction="sum")
            return Prediction(loss, len(labels), (predicted, labels))
        loss = functional.binary_cross_entropy_with_logits(predicted, labels, reduction="sum")
        prediction = Prediction(loss, len(labels), (predicted.sigmoid(), labels.long()))
        return prediction.with_logits(functional.pad(predicted[:, None], (1, 0)), labels.long())

    def example_inputs(self, model: Any, batch: dict[str, Tensor]) -> Any:
        unread = ("labels", "dense") if model.bottom is None else ("labels",)
        return ({name: x for name, x in batch.items() if name not in unread},)

    def metrics(self) -> dict[str, Metric]:
        if self.predicts_clicks:
            return {"auroc": BinaryAUROC()}
        return {"rmse": MeanSquaredError(squared=False)}

    def input_digests(self) -> dict[str, Any]:
        return {"train data": self.training_data.digest, "eval data": self.held_out_data.digest}
