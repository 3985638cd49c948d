"""`QATCallback`: prepares the module, starts quantization on time, and records both."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from qat._utils import compat
from qat._utils.seeding import seeded
from qat.distributed import sync_amax
from qat.layers.base import QuantLayer, quantized_layers
from qat.model.prepare import prepare
from qat.rules import RulesLike, as_rules, rules_to_dict
from qat.spec import SpecLike, as_spec
from qat_kernels.checks import integer

STATE_KEY = "QATCallback"
STATE_VERSION = 1


class QATCallback(Callback):
    """Trains, validates, tests and predicts with the module's layers quantized.

    Args:
        spec: A `Spec` or a preset's name, as in `qat.prepare`.
        rules: As in `qat.prepare`, over the names within `target`.
        start_step: The optimizer steps to take in float first.
        target: The name of the submodule to convert. By default, the whole module.
        attention: As in `qat.prepare`.

    Raises:
        ValueError: An argument is wrong; or, on resuming, the checkpoint has another spec.
        RuntimeError: In training, a layer with a stored amax is in eval mode.

    Example:
        >>> callback = qat.lightning.QATCallback("mxfp4", start_step=100, target="net")
        >>> callback.started  # pass it to Trainer(callbacks=[...]), which turns it on
        False
    """

    def __init__(
        self,
        spec: SpecLike,
        rules: RulesLike = None,
        start_step: int = 0,
        target: str | None = None,
        *,
        attention: SpecLike = None,
    ) -> None:
        if target is not None and not isinstance(target, str):
            raise TypeError(f"target must be the name of a submodule; got {type(target).__name__}")
        self.spec = None if spec is None else as_spec(spec)
        self.attention = None if attention is None else as_spec(attention, "attention")
        self.rules, self.target = as_rules(rules), target
        self.start_step = integer("start_step", start_step, 0)
        self.started = self.start_step == 0
        self._layers: dict[str, QuantLayer] = {}
        self._seed, self._random = 0, False
        self._step = 0  # the optimizer steps taken before this batch
        self._batch_scope = ExitStack()

    @property
    def state_key(self) -> str:
        return f"{STATE_KEY}[{self.target}]" if self.target else STATE_KEY

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "QATCallback":
        """The callback that saved `state`."""
        _check_version(state)
        names = "spec", "rules", "start_step", "target", "attention"
        callback = cls(**{name: state[name] for name in names})
        callback.load_state_dict(state)
        return callback

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "spec": None if self.spec is None else self.spec.to_dict(),
            "rules": rules_to_dict(self.rules),
            "attention": None if self.attention is None else self.attention.to_dict(),
            "target": self.target,
            "start_step": self.start_step,
            "started": self.started,
            "seed": self._seed,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        _check_version(state_dict)
        own = self.state_dict()
        for name in ("spec", "rules", "attention"):
            # As text, since the order of rules matters.
            if repr(state_dict[name]) != repr(own[name]):
                raise ValueError(
                    f"the checkpoint was trained with {name}={state_dict[name]}, but QATCallback "
                    f"has {own[name]}; to change it on purpose, load the weights without ckpt_path"
                )
        self._seed = state_dict["seed"]
        self._switch(state_dict["started"] or self.start_step == 0)

    def convert(self, pl_module: nn.Module) -> None:
        """Prepare the target within `pl_module`."""
        try:
            model = pl_module.get_submodule(self.target or "")
        except AttributeError:
            children = ", ".join(name for name, _ in pl_module.named_children())
            raise ValueError(
                f"target must name a submodule, such as {children}; got {self.target!r}"
            ) from None
        self._layers = quantized_layers(
            prepare(model, self.spec, self.rules, attention=self.attention)
        )
        casts = [cast for layer in self._layers.values() for cast in layer.spec.casts.values()]
        self._random = any(cast.is_random for cast in casts)
        self._switch(self.started)
        # A checkpoint of weights only leaves callbacks out, yet must say how to quantize them.
        earlier = vars(pl_module).get("on_save_checkpoint")
        pl_module.on_save_checkpoint = _SaveHook.around(earlier, pl_module, self)  # type: ignore[assignment]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._seed = torch.initial_seed() % 2**63
        if stage == "fit" and trainer.global_step == 0:
            self.started = self.start_step == 0
        if not compat.overrides_hook(pl_module, "configure_model"):
            self.convert(pl_module)
            return
        # That hook may build the layers, and no callback hook runs between it and loading weights.
        configure = pl_module.configure_model

        @wraps(configure)
        def configure_and_convert() -> None:
            vars(pl_module).pop("configure_model", None)
            configure()
            self.convert(pl_module)

        pl_module.configure_model = configure_and_convert  # type: ignore[method-assign]

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._step = trainer.global_step
        if not self.started and trainer.global_step >= self.start_step:
            self._switch(True)
        if not self.started:
            return
        for name, layer in self._layers.items():
            if not layer.training and layer.amax_buffers:
                raise RuntimeError(
                    f"{name or 'the model'} is in eval mode, so its stored amax would not follow "
                    "training. Call .train() on the model first (from_pretrained returns it in "
                    "eval mode), or keep a frozen part out with target= or rules="
                )
        if self._random:
            # Lightning does not checkpoint the generator, so each batch gets a seed of its own.
            position = self._seed, trainer.global_rank, trainer.global_step, batch_idx
            self._batch_scope.enter_context(seeded(pl_module.device, *position))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        self._batch_scope.close()
        # A training step need not call the target's own forward, which is what syncs elsewhere.
        if self.started and trainer.world_size > 1 and trainer.global_step != self._step:
            sync_amax(pl_module)

    def on_train_epoch_end(self, *_: Any, **__: Any) -> None:
        self._batch_scope.close()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._batch_scope.close()

    def _switch(self, started: bool) -> None:
        self.started = started
        for layer in self._layers.values():
            layer.enabled = started


class _SaveHook:
    """A module's `on_save_checkpoint`, which also stores the state of its callbacks."""

    def __init__(self, hook: Callable[[dict[str, Any]], None]) -> None:
        self.hook = hook
        self.callbacks: dict[str, QATCallback] = {}

    @classmethod
    def around(cls, earlier: Any, module: Any, callback: QATCallback) -> "_SaveHook":
        hook = earlier or partial(type(module).on_save_checkpoint, module)
        wrapper = earlier if isinstance(earlier, cls) else cls(hook)
        wrapper.callbacks[callback.state_key] = callback
        return wrapper

    def __call__(self, checkpoint: dict[str, Any]) -> None:
        for key, callback in self.callbacks.items():
            if all(isinstance(layer, QuantLayer) for layer in callback._layers.values()):
                checkpoint.setdefault("callbacks", {})[key] = callback.state_dict()
        self.hook(checkpoint)


def _check_version(state: dict[str, Any]) -> None:
    if state.get("version") != STATE_VERSION:
        raise ValueError(
            f"the checkpoint's QAT state has format version {state.get('version')!r}, and this "
            f"release reads version {STATE_VERSION}; upgrade qat-layers"
        )
