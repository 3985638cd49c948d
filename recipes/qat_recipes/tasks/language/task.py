"""The tasks that train a causal language model on its next-token loss."""

import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional

from qat.distillation import Distiller, generate_text, next_token_losses
from qat.model import towers
from qat.transforms import smooth
from qat_recipes import ranks
from qat_recipes.tasks.base import ClassPrediction, Prediction, Task, has_built_in, shipped_defaults
from qat_recipes.tasks.fingerprints import file_stamps
from qat_recipes.tasks.folders import default_splits
from qat_recipes.tasks.language import loading, sharded
from qat_recipes.tasks.language.files import files_of
from qat_recipes.tasks.language.generated import GeneratedRow
from qat_recipes.tasks.language.greedy import greedy_generations
from qat_recipes.tasks.language.inputs import model_inputs, run_step
from qat_recipes.tasks.language.settings import (
    FinetuneSettings,
    LanguageSettings,
    PretrainedSettings,
)
from qat_recipes.tasks.language.sources import Source
from qat_recipes.tasks.language.windows import IGNORED, Windows, batch_of

# A byte-level Llama with random weights, small enough to train on a CPU in a minute.
TINY = "tiny"
_TINY_SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
}


class LanguageTask(Task):
    """A Hugging Face causal language model on windows of text, scored by its perplexity."""

    settings_class = LanguageSettings
    # Whether `--pretrain-steps` can have an effect.
    pretrains = False
    # Whether a quantized checkpoint is to be scored with its own weights and scales.
    as_served = False

    def __init__(self, settings: LanguageSettings) -> None:
        super().__init__(settings)
        transformers.logging.disable_progress_bar()
        if settings.pretrain_steps and not self.pretrains:
            raise ValueError(f"pretrain_steps has no effect in the recipe {settings.recipe}")
        self.name = name = settings.required("model")
        self.is_tiny = name.strip().lower() == TINY and not Path(name).is_dir()
        self.weights = None if self.is_tiny else name  # the checkpoint to load, if any
        if self.is_tiny:
            self.tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
            shape = {"vocab_size": len(self.tokenizer), **_TINY_SHAPE}
            self.architecture = transformers.LlamaConfig.from_dict(shape)
        else:
            self.architecture = loading.load_architecture(name)
            self.tokenizer = loading.load_tokenizer(name)

    def load_data(self, source: str, for_training: bool) -> Windows:
        # A missing file is reported now, and not after the other has been tokenized.
        held_out = [(given, False) for given in self.settings.eval_sets.values()]
        for given, trains in (*held_out, (self.settings.train, True)):
            if given and given != source:
                files_of(given, default_splits(trains))
        self.check_context()
        tokens = Source(source, self.tokenizer, default_splits(for_training))
        windows = Windows(tokens, self.settings.seq_len, for_training, self.settings.home)
        size = getattr(self.architecture.get_text_config(), "vocab_size", None)
        if size and windows.largest >= size:
            raise ValueError(
                f"{source} has the token {windows.largest}, but {self.name} has only {size} "
                "embeddings; its tokenizer is not the model's own"
            )
        return windows

    def check_context(self) -> None:
        """Raise ValueError if a model of the task cannot take `seq_len` tokens at once."""
        if not self.is_tiny:
            loading.check_context(self.architecture, self.name, self.settings.seq_len)

    def describe_data(self, examples: Any) -> str:
        is_own = isinstance(examples, Windows)  # a subclass may load others
        return examples.describe() if is_own else super().describe_data(examples)

    def collate(self, examples: list[dict[str, Tensor]]) -> dict[str, Any]:
        batch = batch_of(examples)
        if not self._has_built_in_steps():
            return batch
        # A step would have to wait for the device to learn these.
        is_padded = "attention_mask" in batch and not batch["attention_mask"].all()
        return batch | {"counted": counted_positions(batch), "is_padded": is_padded}

    def build_model(self) -> nn.Module:
        return self._with_generation_config(self.load_model())

    def load_model(self) -> nn.Module:
        """The checkpoint's model, or with none, a random one."""
        name = self.weights
        return loading.load_weights(name, self.as_served) if name else self.random_model()

    def build_sharded(self, device: torch.device) -> nn.Module:
        assert self.shard is not None
        # A subclass's own code may need the whole model.
        is_built_in = has_built_in(self, "build_model", "load_model", "before_qat", "solve")
        if not (is_built_in and self.weights):
            return self.build_model()

        def adapt(model: nn.Module) -> nn.Module:
            return self.adapted(self._with_generation_config(model))

        if (model := sharded.load(self.weights, self.shard, adapt, self.as_served)) is None:
            return self.build_model()
        if self._has_built_in_steps():  # which never change the logits in place
            name = type(model).__name__
            warnings.filterwarnings("ignore", rf"FSDP2-wrapped module \({name}\) returned a view")
        return model

    def open_model(self) -> tuple[nn.Module, Mapping[str, Tensor]] | None:
        """The model before `adapted`, on the meta device, and any tensors that it would load.

        None if those can only be loaded whole.
        """
        if not self.weights:
            return self._with_generation_config(LanguageTask.skeleton(self)), {}
        opened = loading.open_model(self.weights, self.as_served)
        return opened and (self._with_generation_config(opened[0]), opened[1])

    def adapted(self, model: nn.Module) -> nn.Module:
        """The model with any adapters that the task trains."""
        return model

    def _with_generation_config(self, model: Any) -> nn.Module:
        is_own = self.is_tiny or self.weights == self.name
        if not is_own and (config := loading.load_generation_config(self.name)) is not None:
            model.generation_config = config
        return model

    def skeleton(self) -> nn.Module:
        with torch.device("meta"):
            return self.random_model()

    def random_model(self) -> nn.Module:
        """The architecture with new weights."""
        options = {"dtype": torch.float32, "trust_remote_code": False}
        return loading.auto_class(self.architecture).from_config(self.architecture, **options)

    def predict(self, model: Any, batch: dict[str, Tensor]) -> Prediction:
        return _prediction(model(**model_inputs(batch)).logits, batch)

    def predict_in_chunks(self, model: Any, batch: dict[str, Tensor]) -> Prediction:
        if not has_built_in(self, "predict"):
            return self.predict(model, batch)
        found = next_token_losses(model, _labelled(batch), lambda *_: model(**model_inputs(batch)))
        # Added in the order of `cross_entropy`, so that the score has the bits of `predict`.
        counted = found.labels.flatten().clamp(max=0)
        loss = functional.nll_loss(-found.losses.view(-1, 1), counted, reduction="sum")
        prediction = ClassPrediction(loss, (counted != IGNORED).sum())
        prediction.losses, prediction.labels, prediction.features, prediction.head = found
        return prediction

    def training_loss(self, model: Any, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor | int]:
        if (counted := batch.get("counted")) is None:
            return super().training_loss(model, batch)
        losses = next_token_losses(model, _labelled(batch), run_step, positions=counted).losses
        return losses.sum() / max(len(counted), 1), len(counted)

    def idle_parts(self, model: Any) -> list[nn.Module]:
        return towers(model) if self._has_built_in_steps() else []

    def _has_built_in_steps(self) -> bool:
        """A subclass's own code may change the batch, or hand all of it to the model."""
        return has_built_in(self, "collate", "predict", "training_loss")

    def generations(self, model: Any, device: torch.device) -> dict[str, str]:
        return greedy_generations(model, self.tokenizer, self.settings.eval_prompts, device)

    def derived_metrics(self, loss: float) -> dict[str, float]:
        return {"perplexity": float(torch.tensor(loss, dtype=torch.float64).exp())}

    def input_digests(self) -> dict[str, Any]:
        models = file_stamps(*self.settings.model_paths())
        digests = {"eval data": self.held_out_data.digest, "model files": models}
        return digests | ({"train data": self.training_data.digest} if self.settings.train else {})


class PretrainedTask(LanguageTask):
    """A task whose float model can be its teacher, and can write its training text."""

    settings_class = PretrainedSettings
    distiller: Distiller | None = None

    def __init__(self, settings: PretrainedSettings) -> None:
        super().__init__(settings)
        if (
            self.is_tiny
            and self.teacher_name == self.name
            and (settings.distill_weight or settings.share_to_generate())
        ):
            raise ValueError(
                f"the model {TINY} has random weights, so it has nothing to teach or to write"
            )
        if settings.distill_weight and not self._has_built_in_steps():
            raise ValueError(
                "distill_weight needs the recipe's own collate, predict and training_loss, and "
                f"{type(self).__name__} replaces one; add a qat.distillation.Distiller to its loss"
            )
        if settings.chat_share and self.tokenizer is not None and not self.tokenizer.chat_template:
            raise ValueError(f"chat_share needs a chat template, and {self.name} has none")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"distiller": None}  # a loader's worker needs no copy of the teacher

    @property
    def teacher_name(self) -> str:
        """The checkpoint that teaches, and writes."""
        return self.name

    def generate(self, start: int, count: int, device: torch.device, dtype: torch.dtype) -> list:
        """The records of `count` samples that the teacher writes, from the number `start` on."""
        settings, writer = self.settings, self.load_teacher(device)
        writer = writer.to(dtype) if self.shard is None else writer
        options = {"chat_share": settings.chat_share, "seed": settings.seed, "start": start}
        options["progress"] = ranks.is_main_process()
        return generate_text(writer, self.tokenizer, count, settings.seq_len, **options)

    def collate(self, examples: list[dict[str, Tensor]]) -> dict[str, Any]:
        batch = super().collate([dict(row) for row in examples])
        if not self.settings.distill_weight:
            return batch
        is_tasks = [not isinstance(row, GeneratedRow) for row in examples]
        return batch | {"task_rows": torch.tensor(is_tasks)}

    def frozen_teacher(self) -> nn.Module:
        """The checkpoint that teaches, whole, in as little memory as holds it exactly."""
        return loading.load_frozen(self.teacher_name)

    def load_teacher(self, device: torch.device) -> nn.Module:
        """The checkpoint that teaches, frozen, and sharded if the run is."""
        name = self.teacher_name
        if self.shard is None:
            return self.frozen_teacher().to(device)
        if (model := sharded.load(name, self.shard, lambda x: x.requires_grad_(False))) is not None:
            return model
        return self.shard(loading.load_weights(name).requires_grad_(False))

    def distiller_of(self, teacher: nn.Module | None) -> Distiller:
        """What gives the training loss, with this teacher."""
        weights = {"weight": self.settings.distill_weight, "task_weight": 1.0}
        return Distiller(teacher, forward=run_step, copy=False, **weights)

    def on_fit_start(self, device: torch.device) -> None:
        if self.settings.distill_weight:
            teacher = None if self.has_adapters else self.load_teacher(device)
            self.distiller = self.distiller_of(teacher)

    def on_fit_end(self) -> None:
        self.distiller = None

    def training_loss(self, model: Any, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor | int]:
        if self.distiller is None:
            return super().training_loss(model, batch)
        known = {"task_rows": batch.get("task_rows"), "positions": batch.get("counted")}
        losses = self.distiller.losses(model, batch, **known)
        return losses.total, losses.terms


class Finetune(PretrainedTask):
    """Trains all the weights of a pretrained model, after smoothing it."""

    settings_class = FinetuneSettings
    defaults = shipped_defaults("finetune")
    pretrains = True

    def before_qat(self, model: Any, device: torch.device, batches: Callable[[], list]) -> None:
        spec, rules = self.settings.quantization()
        casts_inputs = any(s is not None and s.input is not None for s in (spec, *rules.values()))
        if casts_inputs and self.settings.smoothing:
            inputs = map(model_inputs, batches())
            model = model if isinstance(model, FSDPModule) else model.to(device)
            folds = smooth(model, inputs, strength=self.settings.smoothing)
            rank_zero_only(print)(f"smoothing: kept {len(folds)} folds", file=sys.stderr)


class Pretrain(LanguageTask):
    """Trains from random weights. `--model` gives only the architecture and the tokenizer."""

    defaults = shipped_defaults("pretrain")

    def build_model(self) -> nn.Module:
        return self.random_model()

    def build_sharded(self, device: torch.device) -> nn.Module:
        assert self.shard is not None
        if not has_built_in(self, "build_model", "random_model", "before_qat", "solve"):
            return self.build_model()
        return sharded.with_random_weights(self.random_model, self.shard, device)

    def open_model(self) -> tuple[nn.Module, Mapping[str, Tensor]]:
        return self.skeleton(), {}


def next_tokens(batch: dict[str, Tensor]) -> Tensor:
    """The label that each position predicts."""
    return functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)


def _labelled(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return batch | {"shift_labels": next_tokens(batch)}


def counted_positions(batch: dict[str, Tensor]) -> Tensor:
    """Which positions have a loss, numbered through all the rows."""
    return (next_tokens(batch) != IGNORED).flatten().nonzero()[:, 0]


def _prediction(logits: Tensor, batch: dict[str, Tensor]) -> Prediction:
    # Shifting the labels, and not the logits, saves a copy of the largest tensor.
    targets = next_tokens(batch)
    loss = functional.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), reduction="sum"
    )
    return Prediction(loss, (targets != IGNORED).sum()).with_logits(logits, targets)
