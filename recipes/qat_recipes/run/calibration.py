"""What a run does to a model with calibration batches: smoothing, solving, and storing amax."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import move_data_to_device
from torch import nn

import qat
from qat.utils import seeded
from qat_recipes.run.accumulation import StepSplit
from qat_recipes.run.data import calibration_batches
from qat_recipes.run.layout import Layout
from qat_recipes.run.module import TaskModule
from qat_recipes.run.sharding import Sharding, is_sharded
from qat_recipes.tasks import Task


@dataclass(frozen=True)
class Calibration:
    """Uses the examples of a run's first steps, which are the same on one device as on several.

    The attributes are those of its `Runner`.
    """

    task: Task
    device: torch.device
    layout: Layout
    batches_in_step: int

    def batches(self, joined: int = 1) -> list[Any]:
        """The examples of all ranks, on the device, `joined` batches at a time."""
        settings = self.task.settings
        count = settings.calibration_batches * self.batches_in_step // joined
        batches = calibration_batches(self.task, settings.batch_size * joined, count)
        return move_data_to_device(batches, self.device)

    def batches_to_solve_on(self) -> list[Any]:
        """As many as the settings ask for before training, but no more than the run will see."""
        settings, size = self.task.settings, self.task.settings.batch_size
        at_hand = max(settings.steps, settings.calibration_batches) * self.batches_in_step
        count = min(math.ceil(settings.examples_to_solve_on() / size), at_hand)
        return move_data_to_device(calibration_batches(self.task, size, count), self.device)

    def before_qat(self, model: nn.Module) -> None:
        """Let the task change the float model's weights."""
        layers = [(name, type(layer)) for name, layer in model.named_modules()]
        with seeded(self.device, self.task.settings.seed):
            self.task.before_qat(model, self.device, self.batches)
        # An export loads the checkpoint into a new model, which must be the same but for weights.
        if layers != [(name, type(layer)) for name, layer in model.named_modules()]:
            raise ValueError("before_qat may change weights only; change layers in build_model")

    def solve(
        self, module: TaskModule, precision: Precision, batches: Callable[[], list[Any]]
    ) -> None:
        """Let the task choose the prepared model's weights, as GPTQ does."""
        with seeded(self.device, self.task.settings.seed), precision.forward_context():
            self.task.solve(module.to(self.device).model, batches())

    def fill_amax(self, module: TaskModule, precision: Precision) -> None:
        """Measure each amax that the prepared model stores."""
        if not any(layer.amax_buffers for layer in qat.quantized_layers(module.model).values()):
            return
        module.to(self.device)
        if is_sharded(module.model):
            self._measure(module, precision, self._own_batches())
            return
        try:
            # A tensor's scale depends on all of its batch, so each step's examples go together.
            self._measure(module, precision, self.batches(self.batches_in_step))
            return
        except torch.OutOfMemoryError:
            if self.batches_in_step == 1:
                raise
        print("calibrating batch by batch, as a whole step does not fit", file=sys.stderr)
        self._measure(module, precision, self.batches())

    def _measure(self, module: TaskModule, precision: Precision, batches: list[Any]) -> None:
        batches = precision.convert_input(batches)
        with seeded(self.device, self.task.settings.seed):
            qat.calibrate(module.model, batches, partial(module.predict, in_chunks=True))

    def _own_batches(self) -> list[Any]:
        """This rank's, as many on each. The library takes each amax's maximum over the ranks."""
        mesh = Sharding(self.task.settings, self.layout).join()["data_parallel"]
        batches = self.batches()
        split = StepSplit(len(batches), self.task.settings.batch_size, mesh.size())
        return [batches[split.number(mesh.get_local_rank(), n)] for n in range(split.accumulation)]
