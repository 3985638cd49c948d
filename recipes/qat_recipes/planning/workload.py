"""A task's models with no weights, and what running them takes."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

import qat
from qat.model import Footprint, evaluating, footprint
from qat_recipes.planning.weights import FP32, CastWeight, Weights, cast_weights, weights_of
from qat_recipes.run.data import calibration_batches
from qat_recipes.run.fidelity import Reference, divergence_and_agreement
from qat_recipes.run.recomputation import checkpointed_blocks
from qat_recipes.tasks import Task
from qat_recipes.tasks.base import has_built_in
from qat_recipes.tasks.language import loading
from qat_recipes.tasks.language.distill import Distill
from qat_recipes.tasks.language.task import LanguageTask, PretrainedTask

_NOTHING = Footprint(0, 0, 0, 0, 0, 0)


class Workload:
    """All that an estimate needs of one task. Each thing is worked out once, when it is asked for.

    Attributes:
        model: The prepared skeleton.
        teacher: That of the model which teaches, if it is another.
        left_out: What could not be counted, and why.
    """

    def __init__(self, task: Task, is_mixed: bool) -> None:
        self.task, self.settings, self.is_mixed = task, task.settings, is_mixed
        self.model = self.settings.prepare(task.skeleton()).train()
        for part in task.idle_parts(self.model):
            part.requires_grad_(False)
        self.distills = isinstance(task, Distill) or bool(vars(self.settings).get("distill_weight"))
        self.teacher = self.writer if self.distills and not task.has_adapters else None
        self.left_out: dict[str, None] = {}
        for method in ("split", "weights", "teacher_weights", "training", "scoring"):
            setattr(self, method, cache(getattr(self, method)))

    @cached_property
    def writer(self) -> Any:
        """The skeleton of the checkpoint that teaches, and writes."""
        architecture = loading.load_architecture(self._teacher_name)
        with torch.device("meta"):
            model = loading.auto_class(architecture).from_config(architecture, dtype=torch.float32)
        return model.eval().requires_grad_(False)

    @cached_property
    def blocks(self) -> list[nn.Module]:
        """Those that activation checkpointing would run again."""
        with suppress(ValueError):
            return checkpointed_blocks(self.model)
        return []

    @cached_property
    def matrices(self) -> list[CastWeight]:
        """The weights that the model casts."""
        return cast_weights(self.model)

    @cached_property
    def optimizer_state(self) -> float:
        """The bytes that the task's optimizer keeps for each byte of a matrix."""
        weight = nn.Parameter(torch.ones(256, 256))
        weight.grad = torch.ones_like(weight)
        optimizer = self.task.build_optimizer([{"params": [weight], "weight_decay": 0.0}], False)
        try:
            with torch.compiler.set_stance("force_eager"):
                optimizer.step()
        except (RuntimeError, TypeError, AssertionError) as error:  # it may need a GPU or a closure
            self._leave_out("the optimizer's own state, for which AdamW's stands", error)
            return 2.0
        state = qat.utils.tree_leaves(list(optimizer.state.values()))
        return sum(_nbytes(x) for x in state if isinstance(x, Tensor)) / weight.nbytes

    def split(self, ranks: int) -> dict[str, int]:
        """The parameters that tensor parallelism splits. ValueError if it cannot."""
        if self.teacher is not None:
            qat.distributed.check_tensor_parallel(self.teacher, ranks)
        return qat.distributed.check_tensor_parallel(self.model, ranks)

    def weights(self, ranks: int, base: qat.Cast | None) -> Weights:
        """The model's, on one of these tensor-parallel ranks, with any packed base."""
        is_loaded = isinstance(self.task, LanguageTask) and self.task.has_adapters
        stored = _stored_bytes(self.task.weights) if is_loaded else None  # type: ignore[attr-defined]
        return weights_of(self.model, stored, self.split(ranks), ranks, base)

    def teacher_weights(self, ranks: int) -> Weights:
        """The same for `writer`."""
        split = qat.distributed.check_tensor_parallel(self.writer, ranks)
        return weights_of(self.writer, _stored_bytes(self._teacher_name), split, ranks)

    def training(self, batch_size: int) -> Footprint:
        """That of one batch's forward and backward pass."""
        task = self.task.with_settings(self.settings)
        if self.distills:
            task.distiller = task.distiller_of(self.teacher)  # type: ignore[attr-defined]
        loss: Any = task.training_loss
        if not has_built_in(self.task, "on_fit_start"):  # which `training_loss` may rest on
            self.left_out[f"all that {type(task).__name__}.on_fit_start loads, and its use"] = None
            loss = partial(Task.training_loss, task)
        with task.training_context(self.model):
            return self._traced(batch_size, lambda batch: loss(self.model, batch)[0])

    def scoring(self, batch_size: int) -> Footprint:
        """That of one held-out batch, beside the float model's prediction."""

        def step(batch: Any) -> None:
            own: Any = self.task.predict_in_chunks(self.model, batch)
            if hasattr(own, "labels"):
                wanted = Reference("float", self.model).predict(self.task, batch)
                if own.head is not None:  # each chunk takes what the first two do
                    for each in (own, wanted):
                        each.features, each.labels = each.features[:1, :512], each.labels[:1, :512]
                divergence_and_agreement(own, wanted)

        with evaluating(self.model):
            return self._traced(batch_size, step)

    @property
    def _teacher_name(self) -> str:
        assert isinstance(self.task, PretrainedTask)
        return self.task.teacher_name

    @cached_property
    def _divided(self) -> set[nn.Module]:
        """The attention and feed-forward layers, whose activations tensor parallelism splits."""
        names = []
        with suppress(ValueError):
            names = [name.replace(".base_layer.", ".") for name in self.split(2)]
        paths = {name.rsplit(".", 2)[0] for name in names if ".lora_" not in name}
        return set(map(self.model.get_submodule, paths))

    def _traced(self, batch_size: int, step: Callable[[Any], Any]) -> Footprint:
        if (batch := self._batch(batch_size)) is None:
            return _NOTHING

        def run() -> Any:
            with torch.autocast("cpu", torch.bfloat16, self.is_mixed, cache_enabled=False):
                return step(batch)

        models, blocks = nn.ModuleDict({"model": self.model}), self.blocks
        if self.teacher is not None:
            models["teacher"] = self.teacher
            blocks = blocks + qat.model.repeated_blocks(self.teacher)
        try:
            with _quietly():
                return footprint(models, run, blocks, self._divided)
        except Exception as error:  # a model's own code raises its own kinds
            self._leave_out("activations, as the model does not run without its weights", error)
            return _NOTHING

    def _batch(self, size: int) -> Any:
        if isinstance(self.task, LanguageTask) and has_built_in(self.task, "load_data"):
            tokens = torch.ones(self.settings.seq_len, dtype=torch.long)
            row = {"input_ids": tokens, "labels": tokens, "attention_mask": tokens}
            return self.task.collate([dict(row) for _ in range(size)])
        if self.settings.train or self.settings.eval:
            return calibration_batches(self.task, size, 1)[0]
        self.left_out["activations, which need a batch of --train"] = None
        return None

    def _leave_out(self, what: str, error: Exception) -> None:
        cause = next(iter(str(error).strip().splitlines()), "")
        self.left_out[f"{what} ({type(error).__name__}: {cause})"] = None


def stored_dtype(name: str | None) -> torch.dtype:
    """The dtype of a checkpoint's weights, as its config states it."""
    return (name and loading.load_architecture(name).dtype) or torch.float32


def _stored_bytes(name: str | None) -> int:
    """Decoded weights need not fit 16 bits."""
    return FP32 if name and loading.is_quantized(name) else min(stored_dtype(name).itemsize, FP32)


def _nbytes(x: Any) -> int:
    """A quantized tensor claims to be a float one, and holds others."""
    if not hasattr(x, "__tensor_flatten__"):
        return x.nbytes
    return sum(_nbytes(getattr(x, name)) for name in x.__tensor_flatten__()[0])


@contextmanager
def _quietly() -> Iterator[None]:
    """Torch logs a traceback before it raises, and transformers advises on this machine."""
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        yield
