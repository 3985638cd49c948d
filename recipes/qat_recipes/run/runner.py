"""The steps that every command is made of: start a model, cast it, train it and score it."""

import dataclasses
import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import HalfPrecision
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

import qat
from qat.model import evaluating
from qat.rules import Rules
from qat.utils import seeded, trim_heap
from qat_recipes import ranks
from qat_recipes.ranks.files import require_shared
from qat_recipes.run import precision, restoring
from qat_recipes.run.accumulation import StepSplit
from qat_recipes.run.calibration import Calibration
from qat_recipes.run.checkpoints import newest_checkpoint, safeguards, save_weights
from qat_recipes.run.data import TaskData, calibration_batches, held_out_batches
from qat_recipes.run.fidelity import Reference
from qat_recipes.run.folder import printable
from qat_recipes.run.heap import TrimHeap, map_large_blocks
from qat_recipes.run.layout import Layout
from qat_recipes.run.module import Score, TaskModule
from qat_recipes.run.progress import StageBar
from qat_recipes.run.sharding import Sharding, is_sharded, state_on_cpu
from qat_recipes.run.trainer import make_trainer
from qat_recipes.tasks import Settings, Task, optimizers

# With fewer parameters, giving memory back would cost time and save little.
_LARGE_MODEL = 2**25


class Runner:
    """Runs a task's models under Lightning. Building one checks the trainer's settings.

    Attributes:
        device: Where this process computes.
        layout: How the ranks divide the work.
        processes: How many the settings ask for.
        batches_in_step: Those of one optimizer step, on all of them. A run that began on other
            devices sets it to what it had there.
    """

    def __init__(self, task: Task, pretrained: dict[str, dict[str, Tensor]] | None = None) -> None:
        self.task, self.settings = task, task.settings
        self._pretrained = {} if pretrained is None else pretrained
        trainer = make_trainer(self.settings)
        self.device = trainer.strategy.root_device
        self._scoring = precision.for_scoring(trainer.precision_plugin, self.settings.eval_dtype)
        self.layout = Layout.of(self.settings, trainer)
        self.processes = self.layout.processes
        task.shard = Sharding(self.settings, self.layout) if self.layout.is_sharded else None
        # With no steps to take, all ranks solve on the same batches.
        at_once = self.layout.data_parallel if self.settings.trains else 1
        self.batches_in_step = at_once * trainer.accumulate_grad_batches
        self._is_large = False
        optimizers.check(task)
        if self.processes > 1 and self.settings.pretrain_steps:
            raise ValueError(
                "pretrain_steps needs one device; on several, use start_step and --pretrain-steps 0"
            )

    @property
    def _calibration(self) -> Calibration:
        return Calibration(self.task, self.device, self.layout, self.batches_in_step)

    def with_settings(self, settings: Settings) -> "Runner":
        """A runner that shares this one's data and pretrained weights, for other training."""
        return Runner(self.task.with_settings(settings), self._pretrained)

    def start_ranks(self) -> None:
        """Start or meet any other ranks, and check that all see where the run will be."""
        if self.processes > 1:
            ranks.start(make_trainer(self.settings, logger=False))
            require_shared(self.settings.home)

    def build(self) -> TaskModule:
        """A new float module, the same at every call with the same settings."""
        if self.task.has_adapters:
            map_large_blocks()
        if self.device.type != "cpu" or self.task.has_adapters or self._is_large:
            gc.collect()  # an earlier module is still there, in a cycle with its trainer
            trim_heap()
        module = TaskModule(self.task, self._new_model(self.task))
        self._is_large = sum(p.numel() for p in module.parameters()) > _LARGE_MODEL
        if self._is_large and self.layout.is_sharded and self.device.type == "cpu":
            map_large_blocks()
        # Small updates would be lost on a model that comes in 16 bits.
        if any(p.requires_grad and p.element_size() < 4 for p in module.parameters()):
            module.float()
        return module

    def start(self, folder: Path | None = None) -> TaskModule:
        """The float module that a run starts from: a new one, after any `pretrain_steps`."""
        module, settings = self.build(), self.settings
        if settings.pretrain_steps:
            defaults = settings.declared_defaults()
            changes = {name: defaults[name] for name in settings.qat_only}
            changes |= {
                "spec": None,
                "rules": None,
                "attention": None,
                "kv_cache": None,
                "diagnostics": None,
                "pretrain_steps": 0,
            }
            changes |= {
                "steps": settings.pretrain_steps,
                "learning_rate": settings.pretrain_learning_rate,
            }
            stage = dataclasses.replace(settings, **changes)
            if repr(stage) not in self._pretrained:
                runner = self.with_settings(stage)
                first = runner.build()
                runner.fit(first, False, folder and folder / "pretraining", "pretraining")
                self._pretrained[repr(stage)] = state_on_cpu(first.model)
            if is_sharded(module.model):
                restoring.restore_weights(module.model, self._pretrained[repr(stage)], strict=True)
            else:
                module.model.load_state_dict(self._pretrained[repr(stage)])
        return module

    def in_precision(self, module: TaskModule) -> TaskModule:
        """The module with its weights in the dtype that the run scores and exports them in."""
        is_half = isinstance(self._scoring, HalfPrecision)
        if not is_sharded(module.model):
            self._scoring.convert_module(module)
        elif is_half and not module.is_narrowed:
            module.model = self._narrowed(module.model)
        module.is_narrowed = is_half
        return module

    def calibration_batches(self) -> list[Any]:
        """The batches to calibrate on, on the device and in the dtype that is scored."""
        return self._scoring.convert_input(self._calibration.batches())

    def example_inputs(self, model: nn.Module) -> Any:
        """The arguments of one call of `model`, which is moved to the device."""
        if not (self.settings.train or self.settings.eval):
            raise ValueError("the format traces the model on a batch of data; give --eval")
        # One example would be taken for a fixed size.
        (batch,) = calibration_batches(self.task, max(self.settings.batch_size, 2), 1)
        batch = self._scoring.convert_input(move_data_to_device(batch, self.device))
        with evaluating(model.to(self.device)):
            return self.task.example_inputs(model, batch)

    def cast_directly(
        self, module: TaskModule, quantization: tuple[Any, Rules] | None = None
    ) -> None:
        """Prepare the module's model, by default as the settings say, and calibrate it."""
        self.in_precision(module)
        if quantization is None:
            self.settings.prepare(module.model)
        else:
            qat.prepare(module.model, *quantization)
        self._calibration.fill_amax(module, self._scoring)

    def float_reference(self, trained: TaskModule, folder: Path | None = None) -> Reference:
        """The float model that `trained` started from. Only under LoRA is it not a second one."""
        keeps_weights = (
            self.settings.recipe == "lora" and type(self.task).before_qat is Task.before_qat
        )
        if keeps_weights and not is_sharded(trained.model):
            adapted: Any = trained.model
            return Reference("float", adapted, adapted.disable_adapter)
        model = self.in_precision(self.start(folder)).model
        if self.task.shard is None:
            qat.compact(model.requires_grad_(False))
        return Reference("float", model)

    def score_sets(
        self, module: TaskModule, label: str | None = None, reference: Reference | None = None
    ) -> list[Score]:
        """The module's result on each held-out set, and beside any `reference`."""
        names, own, scores = list(self.settings.eval_sets), module.task, []
        try:
            for name, task in zip(names, self.task.for_each_set(), strict=True):
                module.task, module.reference = task, reference
                shown = f"{label}, {printable(name)}" if label and names[1:] else label
                scores.append(self.score(module, shown))
        finally:
            module.task, module.reference = own, None
        return scores

    def score(self, module: TaskModule, label: str | None = None) -> Score:
        """The module's result on the first held-out set. With a `label`, it shows its progress."""
        try:
            with ExitStack() as module.cache:
                return self._score(module, label)
        except torch.OutOfMemoryError:
            if self.processes > 1:  # the others would not start again
                raise
        finally:
            module.cache = None
        print("casting the weights for each batch, as their casts do not fit", file=sys.stderr)
        return self._score(module, label)

    def _score(self, module: TaskModule, label: str | None) -> Score:
        bar = (
            StageBar(label, held_out_batches(module.task) // self.layout.data_parallel)
            if label
            else None
        )
        trainer = make_trainer(self.settings, bar=bar, logger=False)
        trainer.strategy.precision_plugin = precision.without_conversion(self._scoring)
        self.in_precision(module)
        trainer.validate(module, datamodule=TaskData(module.task), verbose=False)
        assert module.score is not None
        return module.score

    @contextmanager
    def inference(self, module: TaskModule) -> Iterator[nn.Module]:
        """The model of a module that is on the device, to be run as it is when it is scored."""
        with (
            evaluating(module.model),
            seeded(self.device, self.settings.seed),
            self._scoring.forward_context(),
            qat.cached_weights(module.model),
        ):
            yield module.model

    def fit(
        self,
        module: TaskModule,
        quantized: bool,
        folder: Path | None,
        label: str | None = None,
        monitor: Callback | None = None,
    ) -> None:
        """Train the module, from the newest checkpoint in `folder` if there is one."""
        settings = self.settings
        if not settings.trains:
            if quantized:  # a study's float baseline stays as it is
                self._solve_without_training(module, folder)
            return
        resumed = None if folder is None else newest_checkpoint(folder)
        split = StepSplit.of(self.batches_in_step, settings.batch_size, self.layout.data_parallel)
        bar = StageBar(label, settings.steps * split.accumulation) if label else None
        length = {"max_steps": settings.steps, "accumulate_grad_batches": split.accumulation}
        callbacks = self._callbacks(quantized, monitor, folder)
        trainer = make_trainer(settings, *callbacks, bar=bar, limit_val_batches=0, **length)
        training = precision.for_training(trainer.precision_plugin, self.device)
        trainer.strategy.precision_plugin = training
        # A sharded model that resumes would only have its weights overwritten.
        if quantized and (resumed is None or not is_sharded(module.model)):
            self._calibration.before_qat(module.model)
        if quantized and resumed is None and settings.examples_to_solve_on():
            batches = self._calibration.batches_to_solve_on()
            settings.prepare(module.model)
            self._calibration.solve(module, training, lambda: batches)
            qat.restore(module.model)
        if self.processes > 1:  # DDP would wait for their gradients
            for part in self.task.idle_parts(module.model):
                part.requires_grad_(False)
        # The callback seeds each batch's stochastic casts from the seed that torch has now.
        with seeded(torch.device("cpu"), settings.seed), module.while_training:
            trainer.fit(module, TaskData(self.task, split), ckpt_path=resumed, weights_only=True)

    def _callbacks(
        self, quantized: bool, monitor: Callback | None, folder: Path | None
    ) -> list[Callback]:
        settings, callbacks = self.settings, list[Callback]()
        if quantized:
            spec, rules = settings.quantization()
            more: Any = {"attention": settings.attention_spec(), "kv_cache": settings.kv_cache}
            callbacks.append(
                qat.lightning.QATCallback(spec, rules, settings.start_step, "model", **more)
            )
            if settings.diagnostics:
                callbacks.append(qat.lightning.CastDiagnostics(settings.diagnostics))
        if self._is_large and self.device.type == "cpu":
            callbacks.append(TrimHeap())
        # After the stored amax is synchronized, and before a checkpoint is written.
        callbacks += [monitor] if monitor else []
        return callbacks + safeguards(settings, folder)

    def _solve_without_training(self, module: TaskModule, folder: Path | None) -> None:
        if folder is not None and (solved := newest_checkpoint(folder)):
            self.settings.prepare(self.in_precision(module).model)
            restoring.restore_weights(module, restoring.read_weights(solved), strict=True)
            return
        self._calibration.before_qat(module.model)
        self.cast_directly(module)
        self._calibration.solve(module, self._scoring, self.calibration_batches)
        if folder is not None:
            save_weights(
                module, folder / f"step-{self.settings.steps}.ckpt", self.layout.is_sharded
            )

    def _new_model(self, task: Task) -> nn.Module:
        if isinstance(task.shard, Sharding):
            task.shard.join()  # which seeds torch
        with seeded(torch.device("cpu"), self.settings.seed):
            return task.build_model() if task.shard is None else task.build_sharded(self.device)

    def _narrowed(self, sharded: nn.Module) -> nn.Module:
        """A copy in 16 bits, since FSDP2 cannot change the dtype of a model that has run."""
        task = self.task.with_settings(self.settings)
        task.shard = Sharding(self.settings, self.layout, precision.half_dtype(self._scoring))
        model = task.shard(self._new_model(task))
        self._scoring.convert_module(model)
        if qat.quantized_layers(sharded):
            self.settings.prepare(model)
        model.load_state_dict(sharded.state_dict())
        return model
