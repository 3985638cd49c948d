"""Running a model on the user's batches, and telling their real tokens from padding."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.layers.base import check_model
from qat.model.batches import check_batches, run_batch
from qat.model.modes import evaluating
from qat.model.padding import PaddingHider


class _Masks(PaddingHider, threading.local):
    """Each thread follows the masks of its own pass."""


class Batches:
    """A model's calibration data. The arguments are those of `qat.calibrate`.

    Attributes:
        each: The batches.
        device: The model's device.
    """

    def __init__(
        self, model: nn.Module, batches: Iterable[Any], forward: Callable[[Any], object] | None
    ) -> None:
        check_model(model)
        check_batches(batches)
        self.each = list(batches)
        if not self.each:
            raise ValueError("batches is empty")
        parameters = list(model.parameters())
        is_sharded = any(map(compat.is_fsdp_managed, model.modules()))
        if not parameters or is_sharded or any(x.is_meta for x in parameters):
            raise ValueError("the model must hold its weights, and not shard or offload them yet")
        self.device = parameters[0].device
        self._model, self._forward, self._masks = model, forward, _Masks()

    @contextmanager
    def running(self) -> Iterator[None]:
        """The block within which `run` is called: eval mode, no gradients and no KV cache."""
        with ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(evaluating(self._model))
            stack.enter_context(self._masks.attached(self._model, hiding=False))
            for module in self._model.modules():
                if getattr(config := vars(module).get("config"), "use_cache", None) is True:
                    stack.callback(setattr, config, "use_cache", True)
                    config.use_cache = False  # type: ignore[union-attr]
            yield

    def run(self, batch: Any) -> object:
        """The model's output."""
        torch.clear_autocast_cache()  # its copies of the weights do not follow their changes
        self._masks.start(batch)
        return run_batch(self._model, batch, self._forward, self.device)

    def real_rows(self, x: Tensor) -> Tensor | slice:
        """During a pass, an index of the rows of `as_rows(x)` that are not padding."""
        real = self._masks.real_tokens_of(x)
        if real is None or real.numel() * x.shape[-1] != x.numel():  # some models add positions
            return slice(None)
        return real.flatten().to(x.device)


def as_rows(x: Tensor) -> Tensor:
    """`x` with a row for each token."""
    return x.reshape(-1, x.shape[-1])


def tensors_in(values: object) -> list[Tensor]:
    """The tensors in any nest of tuples, lists and mappings."""
    found: list[Tensor] = []
    compat.tree_map_only(Tensor, found.append, values)
    return found
