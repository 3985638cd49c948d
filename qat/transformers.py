"""Training with Hugging Face's `Trainer`, and with TRL's trainers."""

import weakref
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from qat.distillation import Distiller
from qat.distillation.divergence import IGNORED
from qat.distillation.logits import is_causal
from qat.layers.base import quantized_layers
from qat.layers.huggingface.kv_cache import kv_cache_format
from qat.model import bypass_guard
from qat.model.prepare import prepare
from qat.rules import RulesLike, as_rules, rules_to_dict
from qat.spec import SpecLike, as_spec
from qat_kernels.checks import integer

__all__ = ["DistillationMixin", "QATCallback"]

# A trainer tells no callback of an error, so whichever one starts next closes this.
_uncompiled_step = ExitStack()


class QATCallback(TrainerCallback, ExportableState):
    """Trains, evaluates and predicts with the model's layers quantized.

    Pass it in `callbacks=`. The model is prepared when the trainer is built, and each checkpoint
    then says how, so that `qat.prepare(model)` restores what was trained.

    Args:
        spec: A `Spec` or a preset's name, as in `qat.prepare`.
        rules: As in `qat.prepare`, over the model's own names, without the prefix that PEFT adds.
        start_step: The optimizer steps to take in float first.
        attention: As in `qat.prepare`.
        kv_cache: As in `qat.prepare`.

    Raises:
        ValueError: An argument is wrong; training would end before `start_step`; or, on resuming,
            the checkpoint has another spec.
        RuntimeError: It was added to a trainer too late to prepare the model.

    Example:
        >>> callback = qat.transformers.QATCallback("nvfp4", {"*.down_proj": "fp8"}, start_step=100)
        >>> callback.start_step  # pass it to Trainer(callbacks=[...])
        100
    """

    def __init__(
        self,
        spec: SpecLike,
        rules: RulesLike = None,
        start_step: int = 0,
        *,
        attention: SpecLike = None,
        kv_cache: str | None = None,
    ) -> None:
        self.spec = None if spec is None else as_spec(spec)
        self.attention = None if attention is None else as_spec(attention, "attention")
        self.kv_cache = kv_cache_format(kv_cache)
        # A trainer's state is saved with sorted keys, so there the rules are a list of pairs.
        self.rules = as_rules(dict(rules) if isinstance(rules, list) else rules)
        self.start_step = integer("start_step", start_step, 0)
        self._prepared: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._started = False

    def state(self) -> dict[str, Any]:
        arguments = {
            "spec": None if self.spec is None else self.spec.to_dict(),
            "rules": [list(rule) for rule in rules_to_dict(self.rules).items()],
            "attention": None if self.attention is None else self.attention.to_dict(),
            "kv_cache": self.kv_cache,
            "start_step": self.start_step,
        }
        return {"args": arguments, "attributes": {}}

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _uncompiled_step.close()
        self._prepare(kwargs["model"])
        self._switch(kwargs["model"], self.start_step == 0)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model = kwargs["model"]
        if self.start_step >= state.max_steps:
            raise ValueError(
                f"start_step is {self.start_step}, and training ends after {state.max_steps} "
                "steps, so nothing would be trained quantized"
            )
        if state.global_step > 0:
            self._check_resumable(model, state)
        if model not in self._prepared:
            self._prepare(model)
        self._switch(model, state.global_step >= self.start_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._started and state.global_step >= self.start_step:
            self._switch(kwargs["model"], True)
        _uncompiled_step.close()
        if args.torch_compile and state.global_step == self.start_step:
            # The check for skipped casts cannot see into compiled code.
            _uncompiled_step.enter_context(torch.compiler.set_stance("force_eager"))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _uncompiled_step.close()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if kwargs["model"] not in self._prepared:
            raise _added_too_late("evaluation has begun in float")

    def _prepare(self, model: Any) -> None:
        own = model.get_base_model() if hasattr(model, "get_base_model") else model
        prepare(own, self.spec, self.rules, attention=self.attention, kv_cache=self.kv_cache)
        bypass_guard.arm(model)
        self._prepared.add(model)

    def _check_resumable(self, model: nn.Module, state: Any) -> None:
        if (saved := state.stateful_callbacks.get(type(self).__name__)) is None:
            return
        if not quantized_layers(model):
            raise _added_too_late("the checkpoint has been loaded into the float model")
        before, now = type(self)(**saved["args"]).state()["args"], self.state()["args"]
        for name in ("spec", "rules", "attention", "kv_cache"):
            if before[name] != now[name]:
                raise ValueError(
                    f"the checkpoint was trained with {name}={before[name]}, but QATCallback has "
                    f"{now[name]}; to change it on purpose, load the checkpoint as the model"
                )

    def _switch(self, model: nn.Module, started: bool) -> None:
        self._started = started
        for layer in quantized_layers(model).values():
            layer.enabled = started


class DistillationMixin:
    """Has a `Trainer`, or TRL's `SFTTrainer`, train on a `Distiller`'s loss.

    Put it first among the bases: `class Distilling(DistillationMixin, Trainer)`. Evaluation keeps
    the trainer's own loss.

    Args:
        *args: The trainer's arguments.
        distiller: Build it before the trainer, which changes the model.
        **kwargs: The trainer's arguments.

    Raises:
        ValueError: The trainer has another loss that would be ignored, or uses `DataParallel`.
    """

    def __init__(self: Any, *args: Any, distiller: Distiller, **kwargs: Any) -> None:
        if not isinstance(distiller, Distiller):
            raise TypeError(f"distiller must be a Distiller; got {type(distiller).__name__}")
        super().__init__(*args, **kwargs)
        self.distiller = distiller
        if self.compute_loss_func is not None or self.args.label_smoothing_factor:
            raise ValueError("compute_loss_func and label_smoothing_factor have no effect here")
        if self.args.n_gpu > 1:
            raise ValueError("distillation needs a process for each GPU; start it with torchrun")

    def compute_loss(
        self: Any,
        model: nn.Module,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """The distiller's loss in training, weighed as the trainer weighs its own.

        Args:
            model: The model, as the trainer has wrapped it.
            inputs: One batch.
            return_outputs: Whether to return the model's output too.
            num_items_in_batch: The labels in all the batches of this step.
        """
        if not model.training:
            own: Any = super()
            return own.compute_loss(model, inputs, return_outputs, num_items_in_batch)
        # The trainer puts only the model's own forward pass under autocast.
        with self.accelerator.autocast():
            losses = self.distiller.losses(model, inputs)
        loss = losses.total
        if self.model_accepts_loss_kwargs and num_items_in_batch is not None:
            # The trainer then adds up the batches of a step, and does not average them.
            labels = losses.terms if is_causal(model) else (inputs["labels"] != IGNORED).sum()
            ranks = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
            loss = loss * (labels * ranks / torch.as_tensor(num_items_in_batch).clamp(min=1))
        return (loss, losses.output) if return_outputs else loss


def _added_too_late(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what}; pass QATCallback in the trainer's callbacks=, and a model in place of model_init"
    )
