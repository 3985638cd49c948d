"""The task that trains a quantized language model to match a float teacher."""

import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import nn

from qat.distillation import Distiller
from qat.transforms import NothingToSolveError, gptq
from qat.utils import integer, number
from qat_recipes.tasks.base import shipped_defaults
from qat_recipes.tasks.language import loading
from qat_recipes.tasks.language.inputs import model_inputs, run_step
from qat_recipes.tasks.language.settings import FinetuneSettings
from qat_recipes.tasks.language.task import TINY, Finetune


@dataclass(frozen=True)
class DistillSettings(FinetuneSettings):
    """The settings of `Distill`.

    Attributes:
        teacher: The model to distill from. By default, the model itself in float.
        hidden_weight: In distillation, the weight of matching the teacher's hidden states.
        hidden_log1p: Take log1p of each token's error in those states, which damps its spikes.
        gptq_tokens: Before training, run GPTQ on at most this many of its first tokens.
    """

    training_only = (
        *FinetuneSettings.training_only,
        *("hidden_weight", "hidden_log1p", "gptq_tokens"),
    )
    qat_only = (*FinetuneSettings.qat_only, "gptq_tokens")
    paths = ("model", "teacher", "train", "eval")
    learns_task = False

    teacher: str | None = None
    hidden_weight: float = 0.0
    hidden_log1p: bool = field(default=False, kw_only=True)
    gptq_tokens: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        number("hidden_weight", self.hidden_weight, 0)
        integer("gptq_tokens", self.gptq_tokens, 0)
        if self.gptq_tokens and self.start_step:
            raise ValueError("float steps would undo GPTQ; with start_step, add --gptq-tokens 0")

    def examples_to_solve_on(self) -> int:
        return math.ceil(self.gptq_tokens / self.seq_len)


class Distill(Finetune):
    """Trains on the divergence from a teacher's predictions, and on its hidden states."""

    settings_class = DistillSettings
    defaults = shipped_defaults("distill")
    defaults_without_data = shipped_defaults("distill_without_data")
    pretrains = False

    def __init__(self, settings: DistillSettings) -> None:
        super().__init__(settings)
        if not settings.teacher:
            if self.is_tiny:
                raise ValueError(
                    f"the model {TINY} has random weights, so distilling needs --teacher"
                )
            return
        self.teacher_architecture = loading.load_architecture(settings.teacher)
        own, other = self.tokenizer, loading.load_tokenizer(settings.teacher)
        if own is not None and other is not None and own.get_vocab() != other.get_vocab():
            raise ValueError(
                f"the teacher {settings.teacher} must have the tokenizer of {self.name}"
            )
        if settings.hidden_weight and _size(self.teacher_architecture) != _size(self.architecture):
            raise ValueError("a teacher of another width or depth needs --hidden-weight 0")

    @property
    def teacher_name(self) -> str:
        return self.settings.teacher or self.name

    @property
    def is_own_control(self) -> bool:
        return not self.settings.teacher

    def check_context(self) -> None:
        if teacher := self.settings.teacher:
            loading.check_context(self.teacher_architecture, teacher, self.settings.seq_len)
        super().check_context()

    def solve(self, model: Any, batches: list) -> None:
        # A layer that GPTQ leaves is still trained, so that is no cause for a warning.
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "GPTQ left")
                report = gptq(model, map(model_inputs, batches), for_training=True)
            outcome = f"solved {len(report.solved)} layers, and left {len(report.left)} to training"
        except NothingToSolveError:
            outcome = "no layer has a cast that it can solve"
        rank_zero_only(print)(f"GPTQ: {outcome}", file=sys.stderr)

    @contextmanager
    def training_context(self, model: Any) -> Iterator[None]:
        with ExitStack() as stack:
            # The teacher has no dropout, so the model would only learn to make up for its own.
            for owner, name in _dropout_rates(model):
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, 0.0)
            yield

    def distiller_of(self, teacher: nn.Module | None) -> Distiller:
        weight = self.settings.hidden_weight
        return Distiller(
            teacher,
            hidden_weight=weight,
            hidden_log1p=self.settings.hidden_log1p and bool(weight),
            forward=partial(run_step, output_hidden_states=bool(weight)),
            copy=False,
        )

    def on_fit_start(self, device: torch.device) -> None:
        self.distiller = self.distiller_of(self.load_teacher(device))


def _dropout_rates(model: nn.Module) -> Iterator[tuple[Any, str]]:
    """What holds each one that is not zero, and its name. Falcon reads them from its config."""
    for module in model.modules():
        for owner in (module, vars(module).get("config")):
            for name, rate in list(getattr(owner, "__dict__", {}).items()):
                is_named = "dropout" in name or name == "layerdrop"
                is_rate = name == "p" if isinstance(owner, nn.Dropout) else is_named
                if is_rate and isinstance(rate, float) and rate:
                    yield owner, name


def _size(architecture: Any) -> tuple[int, int]:
    text = architecture.get_text_config()
    return text.hidden_size, text.num_hidden_layers
