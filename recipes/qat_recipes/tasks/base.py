"""`Task`: what `qat train` needs to know of some data, a model and a loss."""

import copy
import dataclasses
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate
from torchmetrics import Metric

from qat.utils import read_values, seeded
from qat_recipes.tasks import optimizers
from qat_recipes.tasks.fingerprints import data_digest, file_stamps
from qat_recipes.tasks.settings import Settings

_CHUNK = 256


class Prediction(NamedTuple):
    """What a model makes of one batch.

    Attributes:
        loss: The sum, and not the mean, of the losses of its examples or tokens.
        terms: How many losses that sums.
        metric_inputs: The arguments with which each of the task's `metrics` is updated.
    """

    loss: Tensor
    terms: Tensor | int
    metric_inputs: tuple[Tensor, ...] = ()

    @property
    def mean_loss(self) -> Tensor:
        """The loss of one term, or zero for a batch with none."""
        if self.loss.dim() != 0:
            raise ValueError(f"a prediction's loss must be one sum; got {tuple(self.loss.shape)}")
        return self.loss / torch.as_tensor(self.terms).clamp(min=1)

    def with_logits(self, logits: Tensor, labels: Tensor) -> "Prediction":
        """The same, from which a run also reports the KL from the float model and top-1 agreement.

        Args:
            logits: [examples, classes], or [examples, positions, classes] for sequences.
            labels: The right class at each of those places, or -100 where there is no loss.

        Raises:
            ValueError: The shapes do not agree.
        """
        if logits.dim() < 2 or logits.shape[:-1] != labels.shape or labels.is_floating_point():
            raise ValueError(
                "labels must be integers, in the shape of the logits less their last dimension; "
                f"got {labels.dtype} {tuple(labels.shape)} for {tuple(logits.shape)}"
            )
        prediction = ClassPrediction(*self)
        prediction.features, prediction.labels = logits, labels
        return prediction


class ClassPrediction(Prediction):
    """What `Prediction.with_logits` gives. It still unpacks into three values.

    Attributes:
        features: The logits; or with a `head`, what that makes them from.
        labels: The right class at each place.
        head: Gives the logits of any rows of the features.
        losses: The cross-entropy at each place, if it is known.
    """

    features: Tensor
    labels: Tensor
    head: Callable[[Tensor], Tensor] | None = None
    losses: Tensor | None = None

    @property
    def logits(self) -> Tensor:
        """All of them at once."""
        return self.features if self.head is None else self.head(self.features)

    def chunks(self) -> Iterator[Tensor]:
        """The logits of a few places at a time, in rows."""
        rows = self.features.flatten(0, -2).split(_CHUNK)
        return iter(rows) if self.head is None else map(self.head, rows)


class Task(ABC):
    """Data, a model and a loss. Run a subclass with `qat train --recipe package.module:Class`.

    A subclass defines `load_data`, `build_model` and `predict`. The other methods have defaults.

    Args:
        settings: An instance of `settings_class`.

    Attributes:
        settings_class: `Settings`, or a subclass that adds the task's own.
        defaults: Values for any of the settings. A config file and flags override them.
        defaults_without_data: Those that take their place if there is no `--train`.
        settings: The settings of this run.
        tokenizer: Saved with an export, if it is not None.
        has_adapters: Whether the model trains through adapters, which `qat search` refuses.
        shard: In a sharded run, splits a model among the ranks, and returns it. Otherwise None.
    """

    settings_class: ClassVar[type[Settings]] = Settings
    defaults: ClassVar[Mapping[str, Any]] = {}
    defaults_without_data: ClassVar[Mapping[str, Any]] = {}
    has_adapters: ClassVar[bool] = False
    tokenizer: Any = None
    shard: Callable[..., nn.Module] | None = None
    # The examples that a language model has written for this run.
    generated_data: Any = None

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def load_data(self, source: str, for_training: bool) -> Any:
        """Read one set of examples.

        Torch's generator has the same seed at every call, whatever `--seed` is, so that a random
        split gives the same two parts each time.

        Args:
            source: The value of `--train`, or one set of `--eval`.
            for_training: Whether it is that of `--train`.

        Returns:
            A map-style data set, as `DataLoader` takes. A list will do.
        """

    @abstractmethod
    def build_model(self) -> nn.Module:
        """A new float model. Torch's generator is seeded, so that random weights repeat."""

    @abstractmethod
    def predict(self, model: Any, batch: Any) -> Prediction:
        """Run a model on one batch.

        Args:
            model: What `build_model` returned, perhaps prepared.
            batch: What `collate` returned, on the model's device.

        Returns:
            The summed loss, its number of terms, and the inputs of the metrics.
        """

    def build_sharded(self, device: torch.device) -> nn.Module:
        """What a sharded run calls in the place of `build_model`, on every rank.

        By default each rank builds the whole model on the CPU, which is sharded when it is first
        run. For a larger one, return `qat.distributed.load_weights(self.shard(model))`, of a model
        on the meta device. `before_qat` and `solve` are then given the sharded model.

        Args:
            device: Where this rank computes.

        Returns:
            The model of `build_model`, sharded or not.
        """
        return self.build_model()

    def predict_in_chunks(self, model: Any, batch: Any) -> Prediction:
        """What scores and calibration call: `predict`, or the same in less memory.

        Args:
            model: As in `predict`.
            batch: As in `predict`.

        Returns:
            The prediction.
        """
        return self.predict(model, batch)

    def collate(self, examples: Any) -> Any:
        """A batch from a list of examples. By default, as `DataLoader` makes it."""
        return default_collate(examples)

    def describe_data(self, examples: Any) -> str:
        """One line on the `examples` that `load_data` read, which every command prints."""
        return f"{len(examples):,} examples"

    def metrics(self) -> dict[str, Metric]:
        """New torchmetrics to report beside the loss, by name. Tables show the first."""
        return {}

    def derived_metrics(self, loss: float) -> dict[str, float]:
        """Figures that follow from the held-out loss, such as perplexity."""
        return {}

    def generations(self, model: Any, device: torch.device) -> dict[str, str]:
        """A few of the model's outputs, which a run shows beside the float model's.

        Args:
            model: What `build_model` returned, perhaps prepared, in eval mode.
            device: Where it is.

        Returns:
            Text for each of some prompts. By default, none.
        """
        return {}

    def training_loss(self, model: Any, batch: Any) -> tuple[Tensor, Tensor | int]:
        """What training minimises. By default, the loss of `predict`.

        Args:
            model: What `build_model` returned, perhaps prepared.
            batch: What `collate` returned, on the model's device.

        Returns:
            The mean loss, and how many terms it is the mean of. That number weighs the batch
            against the others of its step, under accumulation and on several devices.
        """
        prediction = self.predict(model, batch)
        return prediction.mean_loss, prediction.terms

    def build_optimizer(self, groups: list[dict[str, Any]], fused: bool) -> torch.optim.Optimizer:
        """The optimizer, at the peak rate. By default, the one that the settings name.

        Args:
            groups: The parameters: the matrices with their `weight_decay`, then the others.
            fused: Whether the run's precision allows a fused optimizer.

        Returns:
            The optimizer. The run adds the schedule.
        """
        settings = self.settings
        return optimizers.build(settings.optimizer, groups, settings.learning_rate, fused)

    def before_qat(self, model: Any, device: torch.device, batches: Callable[[], list]) -> None:
        """Change the float model's weights, but not its layers, before QAT, as smoothing does.

        Args:
            model: The model, which may still be on the CPU.
            device: Where it will train.
            batches: Gives the calibration batches, on that device.
        """
        return None

    def solve(self, model: Any, batches: list) -> None:
        """Change the weights with no training, as GPTQ does.

        It takes the place of training if the settings' `trains` is False, and comes before QAT if
        they have `examples_to_solve_on`.

        Args:
            model: The prepared model, on its device. In place of training, it is calibrated too.
            batches: The calibration batches, on that device.
        """
        raise ValueError(f"{type(self).__name__} takes no steps, so it must define solve")

    def on_fit_start(self, device: torch.device) -> None:
        """Load onto `device` what only training needs, such as a teacher."""
        return None

    def training_context(self, model: Any) -> AbstractContextManager[object]:
        """A block that is open while `model` trains, which is prepared by then if it is to be."""
        return nullcontext()

    def on_fit_end(self) -> None:
        """Release what `on_fit_start` loaded."""
        return None

    def skeleton(self) -> nn.Module:
        """A model on which to check the spec and the rules. It need not hold weights."""
        return self.build_model()

    def rebuilt_keys(self, model: Any) -> set[str]:
        """The keys of `model` that `build_model` gives again exactly, so checkpoints leave out."""
        return set()

    def model_to_export(self, model: Any) -> nn.Module:
        """What `qat.export` is given, from the trained model."""
        return model

    def example_inputs(self, model: Any, batch: Any) -> Any:
        """The arguments of one call of the model, which an ONNX export traces.

        Args:
            model: What `model_to_export` returned, in eval mode.
            batch: What `collate` returned, on the model's device.

        Returns:
            A tuple of positional arguments, or a mapping of keywords. By default, those with
            which `predict` first calls the model.
        """
        calls = []
        with model.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
            self.predict(model, batch)
        if not calls:
            raise ValueError(
                f"{type(self).__name__}.predict does not call the model itself, so the task must "
                "define example_inputs"
            )
        args, kwargs = calls[0]
        names = inspect.signature(model.forward).parameters
        return dict(zip(names, args, strict=False)) | kwargs if kwargs else args

    def idle_parts(self, model: Any) -> list[nn.Module]:
        """The parts of `model` that no batch reaches, such as a vision tower on text."""
        return []

    @property
    def is_own_control(self) -> bool:
        """Whether training can teach a float model nothing, so recovery needs no `--control`."""
        return False

    def input_digests(self) -> dict[str, Any]:
        """Digests of the inputs that a result depends on, by the names that errors use.

        A run is resumed, and a study's cell reused, only while these, the settings and the file
        that defines the task stay the same. By default they cover the data and the other `paths`.
        With several sets in `--eval`, it is called on each task of `for_each_set`.
        """
        return {
            "train data": data_digest(self.settings.train),
            "eval data": data_digest(self.settings.eval),
            "model files": file_stamps(*self.settings.model_paths()),
        }

    @cached_property
    def training_data(self) -> Any:
        """The examples of `--train`, loaded when first used."""
        return self._loaded(self.settings.required("train"), for_training=True)

    @cached_property
    def held_out_data(self) -> Any:
        """The examples of the first set in `--eval`, loaded when first used."""
        self.settings.required("eval")
        return self._loaded(next(iter(self.settings.eval_sets.values())), for_training=False)

    @cached_property
    def held_out_sets(self) -> list[Any]:
        """The examples of each set in `--eval`, loaded when first used."""
        others = list(self.settings.eval_sets.values())[1:]
        return [self.held_out_data, *(self._loaded(x, for_training=False) for x in others)]

    def for_each_set(self) -> list[Self]:
        """For each set in `--eval`, this task with that set alone."""
        if len(sources := self.settings.eval_sets.values()) < 2:
            return [self]
        tasks = []
        for source, examples in zip(sources, self.held_out_sets, strict=True):
            tasks.append(self.with_settings(dataclasses.replace(self.settings, eval=source)))
            vars(tasks[-1]).update(held_out_data=examples, held_out_sets=[examples])
        return tasks

    def with_settings(self, settings: Settings) -> Self:
        """A copy with other `settings`, which shares the data loaded so far."""
        task = copy.copy(self)
        task.settings = settings
        return task

    def _loaded(self, source: str, for_training: bool) -> Any:
        with seeded(torch.device("cpu"), 0):
            examples = self.load_data(source, for_training=for_training)
        if not hasattr(examples, "__len__"):
            raise TypeError(
                f"{type(self).__name__}.load_data must return a data set with a length, such as "
                f"a list; got {type(examples).__name__}"
            )
        if len(examples) == 0:
            raise ValueError(f"{source} has no examples")
        return examples


def has_built_in(task: Task, *methods: str) -> bool:
    """Whether each of these methods of the task is one of ours, and not a subclass's own."""
    return all(getattr(type(task), x).__module__.startswith("qat_recipes.") for x in methods)


def shipped_defaults(recipe: str) -> dict[str, Any]:
    """The settings in a built-in recipe's file."""
    return read_values(Path(__file__).parents[1] / "configs" / f"{recipe}.yaml")
