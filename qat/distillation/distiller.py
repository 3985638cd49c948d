"""`Distiller`: a float teacher, and the loss that holds a model to it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat.distillation import hidden as states
from qat.distillation import reading
from qat.distillation import teacher as teachers
from qat.distillation.divergence import IGNORED, LOSSES, chunked_losses, mean_loss, next_tokens
from qat.distillation.logits import is_causal, is_pretrained, outputs_of, own_model
from qat.model.batches import call, mesh_device, on_device
from qat.model.swap import unwrapped
from qat_kernels.checks import number, one_of


class Losses(NamedTuple):
    """What a `Distiller` makes of one batch. Each loss is a mean.

    Attributes:
        total: What to minimise: the weighted sum of the next three.
        divergence: How far the outputs are from the teacher's.
        hidden: How far the hidden states are, or zero with no `hidden_weight`.
        task: The model's own loss on the labels, or zero with no `task_weight`.
        terms: How many tokens or examples the divergence is the mean of.
        output: What the model returned; None for a causal language model.
    """

    total: Tensor
    divergence: Tensor
    hidden: Tensor
    task: Tensor
    terms: Tensor | int
    output: Any


class Distiller:
    """A frozen float teacher. `distiller(model, batch)` runs both, and gives the loss to minimise.

    It is not a module, so no optimizer, checkpoint or `QATCallback` sees the teacher, which follows
    the model to its device. The loss is `weight * (divergence + hidden_weight * hidden) +
    task_weight * task`.

    Args:
        teacher: The model before it is trained, or another one. With None, the model is a
            `PeftModel` and teaches itself, with its adapters and casts off.
        loss: "kl" for the logits of classes, "binary_kl" for logits that each go to a sigmoid,
            "mse" for values, or a function from the model's and the teacher's outputs to a mean.
            A Hugging Face model with logits needs none.
        weight: The weight of matching the teacher.
        task_weight: The weight of a Hugging Face model's own loss on the batch's `labels`.
        hidden_weight: The weight of matching hidden states, by their relative squared error.
        hidden: Patterns over the names of the modules whose outputs those are, without the prefix
            that PEFT adds. By default, a Hugging Face model's `hidden_states`.
        hidden_log1p: Whether to take log1p of each token's or example's error, to damp outliers.
        forward: Runs a model on a batch, as `forward(model, batch)`. By default a mapping is passed
            as keywords, a tuple or list as positional arguments, and anything else as the one.
        copy: Whether to keep a float copy of `teacher`. If not, it is frozen and used as it is.

    Raises:
        ValueError: An argument is wrong, or does not suit the model.

    Example:
        >>> model, x = torch.nn.Linear(64, 10), torch.randn(8, 64)
        >>> distiller = qat.distillation.Distiller(model, "kl")
        >>> float(distiller(model, x).detach())
        0.0
        >>> bool(distiller(qat.prepare(model, "mxfp4"), x) > 0)
        True
    """

    def __init__(
        self,
        teacher: nn.Module | None,
        loss: str | Callable[[Any, Any], Tensor] | None = None,
        *,
        weight: float = 1.0,
        task_weight: float = 0.0,
        hidden_weight: float = 0.0,
        hidden: str | Sequence[str] = (),
        hidden_log1p: bool = False,
        forward: Callable[[Any, Any], Any] | None = None,
        copy: bool = True,
    ) -> None:
        if not isinstance(teacher, nn.Module | None):
            raise TypeError(f"teacher must be a module or None; got {type(teacher).__name__}")
        self.loss = loss if loss is None or callable(loss) else one_of("loss", loss, LOSSES)
        self.weight = number("weight", weight, 0)
        self.task_weight = number("task_weight", task_weight, 0)
        self.hidden_weight = number("hidden_weight", hidden_weight, 0)
        self.hidden = [hidden] if isinstance(hidden, str) else list(hidden)
        self.hidden_log1p, self.forward = hidden_log1p, forward
        if (self.hidden or hidden_log1p) and not hidden_weight:
            raise ValueError("hidden and hidden_log1p have no effect without hidden_weight")
        self._names = None if teacher is None else self._hidden_names(teacher)
        self.teacher = None if teacher is None else teachers.frozen(teacher, copy)
        self._is_copy, self._has_run = copy, False

    def __call__(self, model: nn.Module, batch: Any) -> Tensor:
        """The `total` of `losses`."""
        return self.losses(model, batch).total

    def losses(
        self,
        model: nn.Module,
        batch: Any,
        *,
        task_rows: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Losses:
        """Run the teacher and the model on a batch, and give each part of the loss.

        Args:
            model: The model that is trained, with any wrapper of DDP's, PEFT's or the compiler's.
            batch: Its inputs, which are moved to its device. Tokens do not count where an
                `attention_mask` is 0, or where `labels` are -100.
            task_rows: For a causal language model, whether each row has the task's loss.
            positions: For a causal language model, the positions that predict a label, numbered
                through all the rows. Finding them on a GPU makes the host wait for it.

        Returns:
            The losses.
        """
        if self._names is None:
            self._names = self._hidden_names(model)
        batch = on_device(batch, mesh_device(model) or next(model.parameters()).device)
        by_next_token = self.loss in (None, "kl") and is_causal(self.teacher or model)
        if by_next_token and not is_causal(model):
            raise TypeError(
                "the teacher is a causal language model, so the model must be one, in no wrapper "
                f"but DDP's, FSDP2's, PEFT's or the compiler's; got {type(model).__name__}"
            )
        if by_next_token:
            return self._of_next_tokens(model, batch, task_rows, positions)
        if task_rows is not None or positions is not None:
            raise ValueError("task_rows and positions are for a causal language model's KL")
        return self._of_outputs(model, batch)

    def _of_next_tokens(
        self, model: nn.Module, batch: Any, task_rows: Tensor | None, positions: Tensor | None
    ) -> Losses:
        batch = {"input_ids": batch} if isinstance(batch, Tensor) else batch
        if not (isinstance(batch, Mapping) and "input_ids" in batch):
            raise TypeError(
                "a language model's batch must be token ids, or a mapping with input_ids"
            )
        labels, inputs = next_tokens(batch), batch
        counted = labels != IGNORED
        if positions is None:
            positions = counted.flatten().nonzero()[:, 0]
        if self.forward is None:  # with labels, it would need all of its logits
            inputs = {k: x for k, x in batch.items() if k not in ("labels", "shift_labels")}
            inputs["use_cache"] = False

        def run(either: nn.Module, named: list[Tensor]) -> Any:
            forward = partial(self._forward, either, inputs, named)
            return outputs_of(either, batch["input_ids"], forward)

        own, target, named = self._both(model, run)
        rows, wanted = (x.features.flatten(0, 1).index_select(0, positions) for x in (own, target))
        if task_rows is not None:
            labels = labels.where(task_rows.to(labels.device)[:, None], IGNORED)
        answers = labels.flatten().index_select(0, positions) if self.task_weight else None
        sums = chunked_losses(rows, own.to_logits, wanted, self._head(model, target), answers)
        divergence, *task = (total / max(len(positions), 1) for total in sums)
        hidden = self._hidden_loss(own.output, target.output, named, counted, batch)
        return self._weighed(divergence, hidden, task[0] if task else None, len(positions), None)

    def _of_outputs(self, model: nn.Module, batch: Any) -> Losses:
        own, target, named = self._both(model, lambda m, into: self._forward(m, batch, into))
        given = batch if isinstance(batch, Mapping) else {}
        real = reading.real_tokens(given)
        terms: Tensor | int = 1
        if callable(self.loss):
            divergence = self.loss(own, target)
        else:
            name = self.loss or reading.loss_of(model, own)
            divergence, terms = mean_loss(
                name, reading.tensor_in(own), reading.tensor_in(target), real
            )
        task = getattr(own, "loss", None) if self.task_weight else None
        if self.task_weight and task is None:
            raise ValueError(
                "task_weight needs a model that returns its loss, and a batch with labels; "
                "otherwise add your own loss, from the output that Distiller.losses gives"
            )
        hidden = self._hidden_loss(own, target, named, reading.unmasked(given), given)
        return self._weighed(divergence, hidden, task, terms, own)

    def _hidden_names(self, model: nn.Module) -> list[str]:
        if self.hidden_weight and not (self.hidden or is_pretrained(model)):
            raise ValueError("hidden_weight needs hidden, the names of the modules to match")
        if self.loss is None and not is_pretrained(model):
            raise ValueError(
                f"loss must say what the outputs of {type(model).__name__} are: one of "
                f"{', '.join(LOSSES)}, or a function"
            )
        return states.matching_names(own_model(model), self.hidden)

    def _forward(self, model: nn.Module, batch: Any, named: list[Tensor]) -> Any:
        """The model's output. The outputs of the modules in `hidden` are added to `named`."""
        with states.recording(own_model(model), self._names or (), named):
            if self.forward is not None:
                return self.forward(model, batch)
            wants_states = self.hidden_weight and not self.hidden
            return call(model, batch, **({"output_hidden_states": True} if wants_states else {}))

    def _both(self, model: nn.Module, run: Callable[[nn.Module, list], Any]) -> tuple[Any, ...]:
        """What `run` gives for the model and for the teacher, and their named modules' outputs."""
        found, wanted = list[Tensor](), list[Tensor]()
        with self._teaching(model) as teacher:
            target = run(teacher, wanted)
        self._has_run = True
        return run(model, found), target, (found, wanted)

    @contextmanager
    def _teaching(self, model: nn.Module) -> Iterator[nn.Module]:
        if self.teacher is None:
            with teachers.without_adapters(model):
                yield unwrapped(model)
            return
        if self.teacher is unwrapped(model):
            raise ValueError("the model is its own teacher; build the Distiller with copy=True")
        teachers.follow(self.teacher, model, self._is_copy)
        with torch.no_grad(), nullcontext() if self._has_run else teachers.apart_from(model):
            yield self.teacher

    def _head(self, model: nn.Module, target: Any) -> Callable[[Tensor], Tensor]:
        """The teacher's head, which is run later. The model's own may be adapted or cast."""
        head = own_model(model).get_output_embeddings()
        if self.teacher is not None or type(head) is nn.Linear:
            return target.to_logits

        def in_float(rows: Tensor) -> Tensor:
            with teachers.without_adapters(model):
                return target.to_logits(rows)

        return in_float

    def _hidden_loss(
        self, own: Any, target: Any, named: Any, counted: Tensor | None, batch: Mapping[str, Any]
    ) -> Tensor | None:
        if not self.hidden_weight:
            return None
        found, wanted = named if self.hidden else map(reading.blocks_outputs, (own, target))
        weights, mask = None, batch.get("attention_mask")
        if counted is not None:
            is_plain = mask is not None and mask.shape == counted.shape
            weights = states.position_weights(counted, mask if is_plain else None)
        return states.hidden_state_loss(found, wanted, weights, self.hidden_log1p)

    def _weighed(
        self, divergence: Tensor, hidden: Tensor | None, task: Tensor | None, *rest: Any
    ) -> Losses:
        total = divergence if hidden is None else divergence + self.hidden_weight * hidden
        total = (
            self.weight * total if task is None else self.weight * total + self.task_weight * task
        )
        parts = (torch.zeros_like(total) if part is None else part for part in (hidden, task))
        return Losses(total, divergence, *parts, *rest)
