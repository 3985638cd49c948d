"""Running a model on the user's batches, and telling their real tokens from padding."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.distributed.gathering import Gatherer
from qat.distributed.peers import Peers
from qat.layers.base import check_model
from qat.model.batches import check_batches, run_batch, without_logits
from qat.model.calibrate import fill_amaxes
from qat.model.modes import evaluating
from qat.model.padding import PaddingHider
from qat_kernels.functional import is_dtensor


class _Masks(PaddingHider, threading.local):
    """Each thread follows the masks of its own pass."""


class Batches:
    """A model's calibration data. The arguments are those of `qat.calibrate`.

    A sharded model is taken only within `gathering`, which gives `weights`.

    Attributes:
        each: The batches.
        device: The model's device.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        forward: Callable[[Any], object] | None,
        weights: Gatherer | None = None,
    ) -> None:
        check_model(model)
        check_batches(batches)
        self.each = list(batches)
        if not self.each:
            raise ValueError("batches is empty")
        parameters = list(model.parameters())
        if not parameters or any(x.is_meta for x in parameters):
            raise ValueError("the model must hold its weights, and not offload them yet")
        self._peers = Peers() if weights is None else weights.peers
        if weights is None and (
            any(map(compat.is_fsdp_managed, model.modules())) or any(map(is_dtensor, parameters))
        ):
            raise ValueError("the model must hold its weights, and not shard them yet")
        self._peers.agree(self.each, "the ranks' batches differ")
        self.device = self._peers.device or parameters[0].device
        self._feed = forward or without_logits(model)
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
        return self._run(batch, self._forward)

    def feed(self, batch: Any) -> None:
        """Run the model, where only what its layers are given matters."""
        self._run(batch, self._feed)

    def calibrate(self) -> None:
        """`qat.calibrate` on these batches."""
        fill_amaxes(self._model, self.each, self._feed, self._peers)

    def real_rows(self, x: Tensor) -> Tensor | slice:
        """During a pass, an index of the rows of `as_rows(x)` that are not padding."""
        real = self._masks.real_tokens_of(x)
        if real is None or real.numel() * x.shape[-1] != x.numel():  # some models add positions
            return slice(None)
        return real.flatten().to(x.device)

    def _run(self, batch: Any, forward: Callable[[Any], object] | None) -> object:
        torch.clear_autocast_cache()  # its copies of the weights do not follow their changes
        self._masks.start(batch)
        return run_batch(self._model, batch, forward, self.device)


class Seen:
    """Recognizes some tensors later, without keeping them alive."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._marks = [(weakref.ref(x), _writes(x)) for x in tensors]

    def are(self, tensors: list[Tensor]) -> bool:
        """Whether these are the same ones, and unchanged."""
        return len(tensors) == len(self._marks) and all(
            seen() is x and writes == _writes(x)
            for (seen, writes), x in zip(self._marks, tensors, strict=True)
        )


def _writes(x: Tensor) -> int | None:
    return None if x.is_inference() else compat.write_count(x)


def as_rows(x: Tensor) -> Tensor:
    """`x` with a row for each token."""
    return x.reshape(-1, x.shape[-1])


def tensors_in(values: object) -> list[Tensor]:
    """The tensors in any nest of tuples, lists and mappings."""
    found: list[Tensor] = []
    compat.tree_map_only(Tensor, found.append, values)
    return found
