"""Rebuilding a quantized module from its checkpoint."""

import os
import warnings
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule

from qat.lightning.callback import STATE_KEY, QATCallback

Module = TypeVar("Module", bound=LightningModule)


def load_from_checkpoint(cls: type[Module], path: str | os.PathLike[str], **kwargs: Any) -> Module:
    """`cls.load_from_checkpoint(path, **kwargs)`, quantized as it was when it was saved.

    The spec, the rules and each stored amax come from the checkpoint, which is read without pickle.

    Args:
        cls: The class of the LightningModule.
        path: A checkpoint that was saved with a `QATCallback`.
        **kwargs: As in Lightning's `load_from_checkpoint`.

    Returns:
        The module, prepared and with its weights.

    Raises:
        ValueError: The checkpoint holds no spec, or is from a later release.
    """
    checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    states = [
        state for key, state in checkpoint.get("callbacks", {}).items() if key.startswith(STATE_KEY)
    ]
    if not states:
        raise ValueError(f"{path} was not saved with a QATCallback, so it holds no spec")
    callbacks = [QATCallback.from_state(state) for state in states]
    strict = kwargs.pop("strict", None)
    with warnings.catch_warnings():
        # The plain module has no place for a stored amax yet. The second load checks the keys.
        warnings.filterwarnings("ignore", "Found keys that are")
        module = cls.load_from_checkpoint(
            os.fspath(path), strict=False, weights_only=True, **kwargs
        )
    for callback in callbacks:
        callback.convert(module)
    module.on_load_checkpoint(checkpoint)
    module.load_state_dict(
        checkpoint["state_dict"], module.strict_loading if strict is None else strict
    )
    return module
