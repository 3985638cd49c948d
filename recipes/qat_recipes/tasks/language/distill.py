"""The Lightning modules that fine-tune and distill a causal language model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from qat_recipes.run.data import Batch
from qat_recipes.tasks.base import Prediction, Recipe
from qat_recipes.tasks.language.divergence import chunked_divergence
from qat_recipes.tasks.language.smoothing import smooth
from qat_recipes.tasks.language.windows import IGNORED
from qat_recipes.tasks.settings import RunConfig


class Finetune(Recipe):
    """Trains on the next-token loss."""

    def predict(self, batch: Batch) -> Prediction:
        logits = self.model(input_ids=batch["input_ids"], use_cache=False).logits
        # Shifting the labels, and not the logits, saves a copy of the largest tensor.
        targets = _next_tokens(batch).flatten()
        loss = functional.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="sum")
        return Prediction(loss, (targets != IGNORED).sum())

    def derived_metrics(self, loss: float) -> dict[str, float]:
        return {"perplexity": float(torch.tensor(loss, dtype=torch.float64).exp())}

    def before_training(self, batches: list[Batch]) -> None:
        if self.config.smoothing:
            smooth(self.model, [batch["input_ids"] for batch in batches], self.config.smoothing)


class Distill(Finetune):
    """Trains on the divergence from a float teacher's predictions, and on its hidden states."""

    def __init__(
        self, model: nn.Module, config: RunConfig, load_teacher: Callable[[], nn.Module]
    ) -> None:
        super().__init__(model, config)
        self._load_teacher = load_teacher
        # In a list, the teacher stays out of checkpoints, the optimizer and DDP.
        self._teacher: list[nn.Module] = []

    def on_fit_start(self) -> None:
        self._teacher = [self._load_teacher().eval().requires_grad_(False).to(self.device)]

    def on_fit_end(self) -> None:
        self._teacher = []

    def training_loss(self, batch: Batch) -> Tensor:
        counted = _next_tokens(batch) != IGNORED
        with torch.no_grad():
            target = _Features(self._teacher[0], batch, bool(self.config.hidden_weight))
        own = _Features(self.model, batch, bool(self.config.hidden_weight))
        loss = chunked_divergence(
            own.final[counted], own.logits, target.final[counted], target.logits
        )
        loss = loss / counted.sum().clamp(min=1)
        if self.config.hidden_weight:
            loss = loss + self.config.hidden_weight * _mismatch(own.states, target.states)
        return loss


class _Features:
    """What a model's output head takes in, without the logits of every position."""

    def __init__(self, model: Any, batch: Batch, with_states: bool) -> None:
        self.head = model.get_output_embeddings()
        self.config = model.config.get_text_config()
        seen = []

        def keep_one_position(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            seen.append(inputs[0])
            return inputs[0][:, -1:]

        with self.head.register_forward_pre_hook(keep_one_position):
            output = model(
                input_ids=batch["input_ids"], use_cache=False, output_hidden_states=with_states
            )
        self.final, self.states = seen[0], output.hidden_states

    def logits(self, final: Tensor) -> Tensor:
        """The head, then what models do to its output: a scale, and a soft cap."""
        logits = self.head(final)
        scale = (getattr(self.config, "logit_scale", None) or 1) / (
            getattr(self.config, "logits_scaling", None) or 1
        )
        logits = logits if scale == 1 else logits * scale
        cap = getattr(self.config, "final_logit_softcapping", None)
        return logits if cap is None else cap * torch.tanh(logits / cap)


def _next_tokens(batch: Batch) -> Tensor:
    return functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)


def _mismatch(states: tuple[Tensor, ...], targets: tuple[Tensor, ...]) -> Tensor:
    """The squared error of each block's output over its size, token by token, on average."""
    errors = [
        (
            (x.float() - target).square().sum(-1) / target.float().square().sum(-1).clamp(min=1e-12)
        ).mean()
        for x, target in zip(states[1:], targets[1:], strict=True)
    ]
    return torch.stack(errors).mean()
