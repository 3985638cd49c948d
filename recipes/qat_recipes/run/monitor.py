"""A look at the held-out loss during training, which leaves the training as it would have been."""

import copy
import math
import sys
from typing import Any, cast

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch.distributed.fsdp import FSDPModule
from tqdm import tqdm

from qat.model import evaluating
from qat_recipes.run.data import first_held_out_batches
from qat_recipes.run.folder import printable
from qat_recipes.run.loading import all_seeded
from qat_recipes.run.module import Score, TaskModule, weighted_mean
from qat_recipes.tasks import Task

# The batches of one look, which the sets share. Each has at least one.
_BATCHES = 4


class Monitor(Callback):
    """Scores the first batches of each set, and adds that to the module's `history`.

    Every rank takes the same batches, since sharded layers need them all to run together.

    Args:
        task: The run's task.
        earlier: The scores of the float model and of the direct cast, on each set.
    """

    def __init__(self, task: Task, earlier: dict[str, list[Score]]) -> None:
        self.settings, self.earlier, self.step = task.settings, earlier, 0
        every = self.settings.eval_every
        self.every = max(self.settings.steps // 10, 20) if every is None else every
        # Read now, before a worker comes to share the position of any open file.
        sets = task.for_each_set() if 0 < self.every <= self.settings.steps else []
        self.sets = [(x, first_held_out_batches(x, max(_BATCHES // len(sets), 1))) for x in sets]

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        step, module = trainer.global_step, cast(TaskModule, trainer.lightning_module)
        if not self.sets or step == self.step or step % self.every:
            return
        try:
            losses = [self._loss(module, *one) for one in self.sets]
        except torch.OutOfMemoryError:  # a step of distillation holds fewer logits than a score
            if trainer.world_size > 1:  # the others would wait
                raise
            tqdm.write("no more evaluation during training, as it does not fit", file=sys.stderr)
            self.sets = []
            return
        if isinstance(module.model, FSDPModule):
            module.model.reshard()  # as a backward pass would have left it
        module.history.append({"step": step, "losses": losses})
        if trainer.is_global_zero:
            self._report(trainer, losses)

    def _loss(self, module: TaskModule, task: Task, batches: list[Any]) -> float:
        means, terms = [], []
        for number, batch in enumerate(batches):
            with (
                evaluating(module.model),
                all_seeded(module.device, self.settings.seed, number),
                module.trainer.precision_plugin.val_step_context(),
            ):
                inputs = module.trainer.precision_plugin.convert_input(copy.deepcopy(batch))
                inputs = move_data_to_device(inputs, module.device)
                prediction = task.predict_in_chunks(module.model, inputs)
            means.append(float(prediction.mean_loss))
            terms.append(float(prediction.terms))
        return weighted_mean(means, terms)

    def _report(self, trainer: Trainer, losses: list[float]) -> None:
        step, named = trainer.global_step, dict(zip(self.settings.eval_sets, losses, strict=True))
        for logger in trainer.loggers:
            logger.log_metrics({f"held_out_loss/{name}": x for name, x in named.items()}, step)
        for number, (name, loss) in enumerate(named.items()):
            count = len(self.sets[number][1])
            exact, direct = (
                weighted_mean(score.batch_losses[:count], score.batch_weights[:count])
                for score in (self.earlier[stage][number] for stage in ("float", "direct_cast"))
            )
            line = f"step {step}, {printable(name)}: held-out loss {loss:.4f}"
            line += f" (float {exact:.4f}, direct cast {direct:.4f})"
            if step <= self.settings.start_step:
                line += ", still in float"
            elif loss > direct or math.isnan(loss):
                line += ", WORSE than the direct cast"
            tqdm.write(line, file=sys.stderr)
