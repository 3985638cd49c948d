"""The float model that a student is held to."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from qat._utils import compat
from qat.model.modes import evaluating, switched
from qat.model.prepare import restore
from qat.model.swap import unwrapped


def frozen(model: nn.Module, copied: bool) -> nn.Module:
    """The model, or a float copy of it, in eval mode and with no gradients."""
    model = unwrapped(model)
    if copied:
        model = restore(copy.deepcopy(model))
    return model.eval().requires_grad_(False)


def follow(teacher: nn.Module, student: nn.Module, is_copy: bool) -> None:
    """Trainers move and convert only the student. Another model stays on a GPU that it is on."""
    if compat.is_fsdp_managed(teacher):
        return
    own, other = (next(model.parameters()) for model in (teacher, student))
    device = other.device if is_copy or own.device.type == "cpu" else own.device
    dtype = other.dtype if is_copy and other.is_floating_point() else own.dtype
    if (own.device, own.dtype) != (device, dtype):
        with torch.inference_mode(False):
            teacher.to(device, None if dtype == own.dtype else dtype)


@contextmanager
def apart_from(student: nn.Module) -> Iterator[None]:
    """Raise ValueError if the student runs within the block, where only its teacher should."""

    def refuse(*_: Any) -> None:
        raise ValueError(
            "the teacher calls the model that is trained, so it would teach nothing. Build the "
            "Distiller with copy=True, before a trainer or anything else replaces a forward method"
        )

    with ExitStack() as hooks:
        for module in student.modules():
            if any(weight.requires_grad for weight in module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_pre_hook(refuse))
        yield


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    """Within the block, a PEFT model is the float model that it was made from."""
    adapted: Any = unwrapped(model)
    if not hasattr(adapted, "disable_adapter"):
        raise TypeError(
            "with no teacher, the model must be a PeftModel, which then teaches with its adapters "
            f"off; got {type(adapted).__name__}"
        )
    trained = {weight: weight.requires_grad for weight in model.parameters()}
    try:
        with evaluating(model), switched(model, enabled=False), adapted.disable_adapter():
            yield
    finally:
        for weight, is_trained in trained.items():  # PEFT thaws every adapter that it turns on
            weight.requires_grad_(is_trained)
