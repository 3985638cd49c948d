"""The task that trains a quantized language model to match a float teacher."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qat.utils import number
from qat_recipes.tasks.base import shipped_defaults
from qat_recipes.tasks.language import loading
from qat_recipes.tasks.language.divergence import chunked_divergence
from qat_recipes.tasks.language.logits import outputs_of
from qat_recipes.tasks.language.task import (
    TINY,
    Finetune,
    FinetuneSettings,
    counted_positions,
    next_tokens,
)
from qat_recipes.tasks.language.windows import IGNORED, Windows


@dataclass(frozen=True)
class DistillSettings(FinetuneSettings):
    """The settings of `Distill`.

    Attributes:
        teacher: The model to distill from. By default, the model itself in float.
        hidden_weight: In distillation, the weight of matching the teacher's hidden states.
    """

    training_only = (*FinetuneSettings.training_only, "hidden_weight")
    paths = ("model", "teacher", "train", "eval")

    teacher: str | None = None
    hidden_weight: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        number("hidden_weight", self.hidden_weight, 0)


class Distill(Finetune):
    """Trains on the divergence from a teacher's predictions, and on its hidden states."""

    settings_class = DistillSettings
    defaults = shipped_defaults("distill")
    pretrains = False
    teacher: nn.Module | None = None

    def __init__(self, settings: DistillSettings) -> None:
        super().__init__(settings)
        if not settings.teacher:
            if self.is_tiny:
                raise ValueError(
                    f"the model {TINY} has random weights, so distilling needs --teacher"
                )
            return
        self.teacher_architecture = loading.load_architecture(settings.teacher)
        if loading.load_tokenizer(settings.teacher).get_vocab() != self.tokenizer.get_vocab():
            raise ValueError(
                f"the teacher {settings.teacher} must have the tokenizer of {self.name}"
            )
        if settings.hidden_weight and _size(self.teacher_architecture) != _size(self.architecture):
            raise ValueError("a teacher of another width or depth needs --hidden-weight 0")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"teacher": None}  # a loader's worker needs no copy of it

    @property
    def is_own_control(self) -> bool:
        return not self.settings.teacher

    def load_data(self, source: str, for_training: bool) -> Windows:
        if teacher := self.settings.teacher:
            loading.check_context(self.teacher_architecture, teacher, self.settings.seq_len)
        return super().load_data(source, for_training)

    def on_fit_start(self, device: torch.device) -> None:
        teacher = loading.load_weights(self.settings.teacher or self.name)
        self.teacher = teacher.eval().requires_grad_(False).to(device)

    def on_fit_end(self) -> None:
        self.teacher = None

    def training_loss(self, model: Any, batch: dict[str, Tensor]) -> tuple[Tensor, int]:
        counted = batch["counted"] if "counted" in batch else counted_positions(batch)
        hidden_weight = self.settings.hidden_weight
        with torch.no_grad():
            target = outputs_of(self.teacher, batch, bool(hidden_weight))
        own = outputs_of(model, batch, bool(hidden_weight))
        rows, wanted = (x.features.flatten(0, 1).index_select(0, counted) for x in (own, target))
        loss = chunked_divergence(rows, own.to_logits, wanted, target.to_logits)
        loss = loss / max(len(counted), 1)
        if hidden_weight:
            weights = _position_weights(next_tokens(batch) != IGNORED, batch.get("attention_mask"))
            loss = loss + hidden_weight * _hidden_state_loss(own.states, target.states, weights)
        return loss, len(counted)


def _position_weights(counted: Tensor, mask: Tensor | None) -> Tensor:
    """Weights that average 1: a row's share of the labels, spread over its unmasked positions.

    Both losses are then means over the labels, so batches add up to one large batch.
    """
    real = torch.ones_like(counted) if mask is None else mask.bool()
    labels, positions = counted.sum(1, keepdim=True), real.sum(1, keepdim=True)
    return real * (labels * counted.numel()) / (positions * labels.sum()).clamp(min=1)


def _hidden_state_loss(
    states: tuple[Tensor, ...], targets: tuple[Tensor, ...], weights: Tensor
) -> Tensor:
    """The squared error of each block's output over its size, token by token, on average."""
    errors = [
        (x.float() - target).square().sum(-1) / target.float().square().sum(-1).clamp(min=1e-12)
        for x, target in zip(states[1:], targets[1:], strict=True)
    ]
    return torch.stack([(error * weights).mean() for error in errors]).mean()


def _size(architecture: Any) -> tuple[int, int]:
    text = architecture.get_text_config()
    return text.hidden_size, text.num_hidden_layers
