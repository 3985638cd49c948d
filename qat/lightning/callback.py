"""`QATCallback`: prepares the module, starts quantization on time, and records both."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from qat._utils import compat
from qat._utils.seeding import seeded
from qat.distributed import sync_amax
from qat.layers.base import CHECKPOINT_MARKER, QuantLayer, quantized_layers
from qat.layers.huggingface.kv_cache import kv_cache_format
from qat.lightning.teachers import find_teachers, is_frozen, prepare_beside, refuse_unclear_parts
from qat.model.defaults import rules_of_first_release
from qat.rules import as_rules, rules_to_dict
from qat.spec import SpecLike, as_spec
from qat_kernels.checks import integer

STATE_KEY = "QATCallback"
STATE_VERSION = 2


class QATCallback(Callback):
    """Trains, validates, tests and predicts with the module's layers quantized.

    Without a `target`, a wholly frozen submodule that is named like a teacher (`teacher`,
    `ref_model`) stays in float unless a rule names it. Any other frozen model that the module
    holds beside the trained one is an error until `target` or a rule says what it is.

    Args:
        spec: A `Spec`, a preset's name, or the name of a YAML or JSON file that holds a spec.
        rules: As in `qat.prepare`, over the names within `target`.
        start_step: The optimizer steps to take in float first.
        target: The name of the submodule to convert, with all that is frozen in it. "" is the
            whole module.
        attention: As in `qat.prepare`.
        kv_cache: As in `qat.prepare`.

    Raises:
        ValueError: An argument is wrong; a frozen part may be a teacher or a backbone; or, on
            resuming, the checkpoint has another spec.
        RuntimeError: In training, a layer with a stored amax is in eval mode.

    Example:
        >>> callback = qat.lightning.QATCallback("mxfp4", start_step=100, target="net")
        >>> callback.started  # pass it to Trainer(callbacks=[...]), which turns it on
        False
    """

    _teachers: Sequence[str] = ()
    _teachers_are_stored = False  # in the state that this callback was made from

    def __init__(
        self,
        spec: SpecLike = None,
        # Not RulesLike: jsonargparse reads and writes null as "None" wherever a path may be.
        rules: Mapping[str, Any] | Path | None = None,
        start_step: int = 0,
        target: str | None = None,
        *,
        attention: SpecLike = None,
        kv_cache: str | None = None,
    ) -> None:
        if target is not None and not isinstance(target, str):
            raise TypeError(f"target must be the name of a submodule; got {type(target).__name__}")
        self.spec = None if spec is None else as_spec(_file_or(spec))
        self.attention = None if attention is None else as_spec(_file_or(attention), "attention")
        self.kv_cache = kv_cache_format(kv_cache)
        if isinstance(rules, Mapping):
            rules = {pattern: _file_or(value) for pattern, value in rules.items()}
        self.rules, self.target = as_rules(rules), target
        self.start_step = integer("start_step", start_step, 0)
        self.started = self.start_step == 0
        self._layers: dict[str, QuantLayer] = {}
        self._seed, self._random = 0, False
        self._defaults = 2  # which edition of the default rules it follows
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
        callback = cls(**{name: state[name] for name in names}, kv_cache=state.get("kv_cache"))
        callback.load_state_dict(state)
        callback._teachers, callback._teachers_are_stored = _stored_teachers(state), True
        callback._defaults = state.get("defaults", 1)
        return callback

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "spec": None if self.spec is None else self.spec.to_dict(),
            "rules": rules_to_dict(self.rules),
            "attention": None if self.attention is None else self.attention.to_dict(),
            "kv_cache": self.kv_cache,
            "target": self.target,
            "teachers": list(self._teachers),
            "start_step": self.start_step,
            "started": self.started,
            "seed": self._seed,
            "defaults": self._defaults,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_same(state_dict)
        self._seed = state_dict["seed"]
        self._switch(state_dict["started"] or self.start_step == 0)

    def _check_same(self, state_dict: dict[str, Any]) -> None:
        _check_version(state_dict)
        own = self.state_dict()
        for name in ("spec", "rules", "attention", "kv_cache"):
            stored = state_dict.get(name)  # earlier releases had no kv_cache
            # As text, since the order of rules matters.
            if repr(stored) != repr(own[name]):
                raise ValueError(
                    f"the checkpoint was trained with {name}={stored}, but QATCallback "
                    f"has {own[name]}; to change it on purpose, load the weights without "
                    "ckpt_path, with qat.lightning.load_from_checkpoint"
                )

    def convert(self, pl_module: nn.Module) -> None:
        """Prepare the target within `pl_module`."""
        self._convert(pl_module, fitting=False)

    def _convert(self, pl_module: nn.Module, fitting: bool) -> None:
        if self.target is None and not self._teachers_are_stored:
            earlier = _SaveHook.on(pl_module).callbacks.get(self.state_key)
            if earlier is not None and (not fitting or is_frozen(pl_module)):
                # What has been frozen since training says nothing of what was trained.
                self._teachers = earlier._teachers
            else:
                teachers = find_teachers(pl_module)
                by_default = self.spec or self.attention or self.kv_cache
                refuse_unclear_parts(pl_module, teachers, by_default, self.rules)
                self._teachers = teachers
        self._prepare(pl_module)
        for hook in (_SaveHook, _LoadHook):
            hook.on(pl_module).callbacks[self.state_key] = self

    def _prepare(self, pl_module: nn.Module) -> None:
        try:
            model = pl_module.get_submodule(self.target or "")
        except AttributeError:
            children = ", ".join(name for name, _ in pl_module.named_children())
            raise ValueError(
                f"target must name a submodule, such as {children}; got {self.target!r}"
            ) from None
        rules = self.rules
        if self._defaults == 1:
            rules = rules_of_first_release(model, self.spec, rules)
        prepare_beside(model, self._teachers, self.spec, rules, self.attention, self.kv_cache)
        self._layers = quantized_layers(model)
        casts = [cast for layer in self._layers.values() for cast in layer.spec.casts.values()]
        self._random = any(cast.is_random for cast in casts)
        self._switch(self.started)

    def _follow(self, state: dict[str, Any], pl_module: nn.Module) -> None:
        """Convert the layers that a checkpoint's run did, before its weights are loaded."""
        self._check_same(state)
        stored = _stored_teachers(state), state.get("defaults", 1)
        if stored != (list(self._teachers), self._defaults):
            self._teachers, self._defaults = stored
            self._prepare(pl_module)

    def _mark(self, weights: dict[str, Any]) -> None:
        """Add an entry that only a converted layer accepts, so that no float model loads these."""
        if not (self.started or any(layer.amax_buffers for layer in self._layers.values())):
            return
        # Some layers, such as attention products, are not there at all in a float model.
        names = [name for name, layer in self._layers.items() if list(layer.parameters())]
        paths = [f"{self.target or ''}.{name}".split(".") for name in names or self._layers]
        # Wrappers hold a module under a private name, which most of them leave out of the keys.
        paths += [[part for part in path if not part.startswith("_")] for path in paths]
        prefixes = ["".join(f"{part}." for part in path if part) for path in paths]
        stored = (start for start in prefixes if any(key.startswith(start) for key in weights))
        weights[next(stored, prefixes[0]) + CHECKPOINT_MARKER] = torch.ones(())

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._seed = torch.initial_seed() % 2**63
        if stage == "fit" and trainer.global_step == 0:
            self.started = self.start_step == 0
        if not compat.overrides_hook(pl_module, "configure_model"):
            self._convert(pl_module, stage == "fit")
            return
        # That hook may build the layers, and no callback hook runs between it and loading weights.
        configure = pl_module.configure_model

        @wraps(configure)
        def configure_and_convert() -> None:
            vars(pl_module).pop("configure_model", None)
            configure()
            self._convert(pl_module, stage == "fit")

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
            # The ranks of a tensor-parallel group have one batch, and must draw alike.
            rank = (trainer.distributed_sampler_kwargs or {}).get("rank", trainer.global_rank)
            position = self._seed, rank, trainer.global_step, batch_idx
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


class _ModuleHook:
    """Takes the place of one of a module's checkpoint hooks, and calls that too.

    A callback's own hooks will not do. They are skipped for a checkpoint of weights only, and run
    after the weights are loaded.
    """

    name: str

    def __init__(self, module: nn.Module, hook: Callable[[dict[str, Any]], None]) -> None:
        self.module, self.hook = module, hook
        self.callbacks: dict[str, QATCallback] = {}

    @classmethod
    def on(cls, module: nn.Module) -> Self:
        """The hook of `module`, which gets one if it has none."""
        earlier = vars(module).get(cls.name)
        if isinstance(earlier, cls):
            return earlier
        hook = cls(module, earlier or partial(getattr(type(module), cls.name), module))
        vars(module)[cls.name] = hook
        return hook

    def in_force(self) -> dict[str, QATCallback]:
        """The callbacks whose layers have not been restored since."""
        return {
            key: callback
            for key, callback in self.callbacks.items()
            if all(isinstance(layer, QuantLayer) for layer in callback._layers.values())
        }


class _SaveHook(_ModuleHook):
    """Stores how the weights are quantized, and marks them as such."""

    name = "on_save_checkpoint"

    def __call__(self, checkpoint: dict[str, Any]) -> None:
        for key, callback in self.in_force().items():
            checkpoint.setdefault("callbacks", {})[key] = callback.state_dict()
        self.hook(checkpoint)
        if checkpoint.get("state_dict"):  # on some ranks it is empty
            for callback in self.in_force().values():
                callback._mark(checkpoint["state_dict"])


class _LoadHook(_ModuleHook):
    """Has each callback follow the checkpoint that is about to be loaded."""

    name = "on_load_checkpoint"

    def __call__(self, checkpoint: dict[str, Any]) -> None:
        for key, callback in self.in_force().items():
            if key in checkpoint.get("callbacks", {}):
                callback._follow(checkpoint["callbacks"][key], self.module)
        self.hook(checkpoint)


def _file_or(spec: SpecLike) -> SpecLike:
    """In a LightningCLI file, a path is text, as a preset's name is."""
    is_file = isinstance(spec, str) and spec.lower().endswith((".yaml", ".yml", ".json"))
    return Path(str(spec)) if is_file else spec


def _stored_teachers(state: dict[str, Any]) -> list[str]:
    return [] if state["version"] == 1 else list(state["teachers"])


def _check_version(state: dict[str, Any]) -> None:
    if state.get("version") not in range(1, STATE_VERSION + 1):
        raise ValueError(
            f"the checkpoint's QAT state has format version {state.get('version')!r}, and this "
            f"release reads up to version {STATE_VERSION}; upgrade qat-layers"
        )
