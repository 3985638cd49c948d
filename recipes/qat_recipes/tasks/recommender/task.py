"""A DLRM-style recommender: embedding bags, a bilinear interaction, and two small MLPs."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import MeanSquaredError, MetricCollection
from torchmetrics.classification import BinaryAUROC

from qat_kernels.checks import one_of
from qat_recipes.run.data import Batch
from qat_recipes.tasks.base import Prediction, Recipe, Task
from qat_recipes.tasks.recommender.interactions import Interactions
from qat_recipes.tasks.settings import RunConfig

WIDTH = 32


class DLRM(nn.Module):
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

    def forward(self, batch: Batch) -> Tensor:
        parts = [
            table(batch[f"ids {i}"], batch[f"offsets {i}"]) for i, table in enumerate(self.tables)
        ]
        x = torch.cat(parts if self.bottom is None else [*parts, self.bottom(batch["dense"])], 1)
        return self.start + self.top(torch.cat([x, self.interaction(x, x)], 1))[:, 0]


class Recommender(Recipe):
    """Predicts a click by its log-odds, or a rating by its value."""

    def __init__(self, model: nn.Module, config: RunConfig, clicks: bool) -> None:
        metrics = {"auroc": BinaryAUROC()} if clicks else {"rmse": MeanSquaredError(squared=False)}
        super().__init__(model, config, MetricCollection(metrics))  # type: ignore[arg-type]
        self.clicks = clicks

    def predict(self, batch: Batch) -> Prediction:
        predicted, labels = self.model(batch).float(), batch["labels"].float()
        criterion = (
            functional.binary_cross_entropy_with_logits if self.clicks else functional.mse_loss
        )
        scored = (predicted.sigmoid(), labels.long()) if self.clicks else (predicted, labels)
        return Prediction(
            criterion(predicted, labels, reduction="sum"), labels.new_tensor(len(labels)), scored
        )


class RecommenderTask(Task):
    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        one_of("model", config.required("model"), ["dlrm"])
        self.training = training = Interactions(config.required("train"), config)
        self.held_out = held_out = Interactions(config.required("eval"), config, training.columns)
        self.columns, self.mean = training.columns, float(training.labels.mean())
        self.clicks = all(np.isin(part.labels, (0, 1)).all() for part in (training, held_out))
        self.metric = "auroc" if self.clicks else "rmse"
        self.identity = {"train data": training.digest, "eval data": held_out.digest}

    def build(self, config: RunConfig) -> Recipe:
        sizes = len(self.columns.features), len(self.columns.dense), config.table_rows
        return Recommender(DLRM(*sizes, start=0 if self.clicks else self.mean), config, self.clicks)
