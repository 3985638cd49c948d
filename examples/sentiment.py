"""A task of your own: a text classifier, trained on JSON Lines with `text` and `label`.

From this folder:

    qat train --recipe sentiment:Sentiment --train train.jsonl --eval test.jsonl --spec mxfp4
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from qat_recipes.tasks import Prediction, Settings, Task


@dataclass(frozen=True)
class SentimentSettings(Settings):
    """Each field becomes a flag, such as --max-length.

    Attributes:
        classes: How many labels there are.
        max_length: The tokens to keep of each text.
    """

    classes: int = 2
    max_length: int = 64


class Sentiment(Task):
    settings_class = SentimentSettings
    defaults = {  # noqa: RUF012
        "model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "batch_size": 16,
        "learning_rate": 2e-5,
    }

    def __init__(self, settings: SentimentSettings) -> None:
        super().__init__(settings)
        self.tokenizer = AutoTokenizer.from_pretrained(settings.model)

    def load_data(self, source: str, for_training: bool) -> list[dict[str, Any]]:
        lines = Path(source).read_text(encoding="utf-8-sig").split("\n")
        return [json.loads(line) for line in lines if line.strip()]

    def collate(self, examples: list[dict[str, Any]]) -> Any:
        texts = [example["text"] for example in examples]
        limit = {"truncation": True, "max_length": self.settings.max_length}
        inputs = self.tokenizer(texts, padding=True, return_tensors="pt", **limit)
        return inputs, torch.tensor([example["label"] for example in examples])

    def build_model(self) -> nn.Module:
        return AutoModelForSequenceClassification.from_pretrained(
            self.settings.model, num_labels=self.settings.classes
        )

    def predict(self, model: nn.Module, batch: Any) -> Prediction:
        inputs, labels = batch
        logits = model(**inputs).logits.float()
        loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
        return Prediction(loss, len(labels), (logits, labels)).with_logits(logits, labels)

    def metrics(self) -> dict[str, Metric]:
        return {"accuracy": MulticlassAccuracy(self.settings.classes, average="micro")}
