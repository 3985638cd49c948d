"""The settings that every task has."""

import dataclasses
import enum
import glob
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

import qat
from qat.exporting import RUNTIMES
from qat.rules import Rules, rules_to_dict
from qat.spec import SPEC_PRESETS
from qat.utils import integer, number, one_of, read_values
from qat_recipes.tasks import optimizers
from qat_recipes.tasks.runtimes import served_rules, served_spec
from qat_recipes.tasks.schedules import SCHEDULES


@dataclass(frozen=True)
class Settings:
    """The settings of one run. A task adds its own in a subclass, which is a frozen dataclass too.

    Each field is a flag of the command, with its help taken from the docstring. A subclass can
    extend three tuples of field names: `training_only`, which change no score of a model that is
    not trained, and can be axes of a study; `qat_only`, which do nothing in float training; and
    `paths`, which may name a local file or folder. With `trains = False`, the task's `solve` takes
    the place of training.

    Attributes:
        recipe: The task: finetune, distill, gptq, lora, pretrain, image, recommender, or a class
            of your own as package.module:Class.
        model: A Hugging Face model's name or folder; for images, a timm model or cnn.
        train: The training data. Text or records, as a file, a folder, a glob or a data set's
            name; a folder of images; or a CSV of ratings. distill and gptq need none.
        eval: The held-out data, in the same forms. Give several sets to score each one apart.
        spec: A preset's name, a YAML or JSON file, or a mapping.
        rules: Patterns over layer names, each with a spec or null: a file or a mapping.
        attention: A spec, in the same forms as --spec, for the two products inside a Hugging Face
            model's attention. By default they stay in float.
        kv_cache: fp8 casts a language model's keys and values as a server's cache stores them.
        runtime: What will serve the model: vllm, transformers, llama.cpp or onnxruntime. The specs
            take its scale rules, and a model that it cannot serve is refused at once.
        steps: Optimizer steps.
        batch_size: Examples in each batch. A step takes one on each device, or as many as
            --trainer.accumulate_grad_batches says.
        optimizer: adamw; adamw8bit, which keeps its state in 8 bits and needs torchao; or a class,
            as torch.optim.SGD or as a mapping of its class_path and init_args.
        learning_rate: The optimizer's peak rate.
        warmup: The share of the steps over which the rate rises.
        schedule: How the rate goes on from its peak: linear or cosine, to zero; trapezoid, which
            holds it for four fifths of the way and then falls; or constant.
        weight_decay: The optimizer's decay, for matrices only.
        start_step: Steps to take in float before quantizing.
        pretrain_steps: For a model with random weights, float steps to take before anything else.
        pretrain_learning_rate: The peak rate of those steps.
        diagnostics: Send each layer's SQNR, clipping, flushing and flips to the trainer's logger
            once in this many steps.
        control: Also train in float on the same batches, to tell recovery from adaptation.
        eval_batches: Evaluate on only this many batches of each set.
        eval_every: Steps between looks at a few held-out batches during QAT; 0 for none. By
            default a tenth of the run, and at least 20.
        eval_dtype: Score and export the model in this dtype, whatever it trains in: fp32, bf16 or
            fp16. By default, in the trainer's precision.
        calibration_batches: Stored amax and smoothing are measured on the examples of this many
            steps.
        checkpoint_every: Steps between checkpoints. By default a fifth of the run, from 10 to 500.
        loader_workers: Processes that load batches ahead. They change no result. By default
            none on a CPU; on a GPU, 4, or 1 for a task of your own.
        tensor_parallel: Split each layer among this many devices, which take the same batch. The
            model is sharded over the rest.
        activation_checkpointing: Keep only each block's input, and run the block again in the
            backward pass. It changes no result.
        cpu_offload: Keep the weights, the gradients and the optimizer in the host's memory, and
            bring one block at a time to the device. The model is sharded.
        seed: Seeds the order of the data, dropout and stochastic rounding.
        trainer: Arguments for Lightning's Trainer, as in --trainer.precision 32-true. The
            default precision is bf16-mixed on a GPU that has bf16.
        out: The run's folder. By default, one under runs/ that is named after the settings.
    """

    training_only: ClassVar[tuple[str, ...]] = (
        *("steps", "learning_rate", "warmup", "schedule", "weight_decay", "start_step"),
        "optimizer",
    )
    qat_only: ClassVar[tuple[str, ...]] = ("start_step",)
    paths: ClassVar[tuple[str, ...]] = ("model", "train", "eval")
    trains: ClassVar[bool] = True

    recipe: str = "finetune"
    model: str | None = None
    train: str | None = None
    eval: str | list[str] | None = None
    spec: str | dict[str, Any] | None = "mxfp4"
    rules: str | dict[str, Any] | None = None
    attention: str | dict[str, Any] | None = None
    steps: int = 100
    batch_size: int = 2
    learning_rate: float = 1e-4
    warmup: float = 0.1
    schedule: str = "linear"
    weight_decay: float = 0.0
    start_step: int = 0
    pretrain_steps: int = 0
    pretrain_learning_rate: float = 4e-3
    diagnostics: int | None = None
    control: bool = False
    eval_batches: int | None = None
    eval_dtype: str | None = None
    calibration_batches: int = 8
    checkpoint_every: int | None = None
    loader_workers: int | None = None
    seed: int = 0
    trainer: dict[str, Any] = field(default_factory=dict)
    out: str | None = None
    kv_cache: str | None = field(default=None, kw_only=True)
    runtime: str | None = field(default=None, kw_only=True)
    eval_every: int | None = field(default=None, kw_only=True)
    optimizer: str | dict[str, Any] = field(default="adamw", kw_only=True)
    tensor_parallel: int = field(default=1, kw_only=True)
    activation_checkpointing: bool = field(default=False, kw_only=True)
    cpu_offload: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if isinstance(self.eval, list | tuple):
            sets = list(self.eval)
            if len(sets) > 1 and (not all(sets) or len(set(sets)) < len(sets)):
                raise ValueError(f"eval must name each set once; got {sets}")
            object.__setattr__(self, "eval", sets if len(sets) > 1 else next(iter(sets), None))
        integer("steps", self.steps, int(self.trains))
        for name in ("batch_size", "calibration_batches", "tensor_parallel"):
            integer(name, getattr(self, name), 1)
        for name in ("eval_batches", "checkpoint_every", "diagnostics"):
            if getattr(self, name) is not None:
                integer(name, getattr(self, name), 1)
        if self.loader_workers is not None:
            integer("loader_workers", self.loader_workers, 0, 256)
        if self.eval_every is not None:
            integer("eval_every", self.eval_every, 0)
        integer("seed", self.seed, 0, 2**32 - 1)
        integer("pretrain_steps", self.pretrain_steps, 0)
        integer("start_step", self.start_step, 0, max(self.steps - 1, 0))
        for name in ("learning_rate", "pretrain_learning_rate", "weight_decay"):
            number(name, getattr(self, name), 0)
        number("warmup", self.warmup, 0, 1)
        object.__setattr__(self, "optimizer", optimizers.checked(self.optimizer))
        object.__setattr__(self, "schedule", one_of("schedule", self.schedule, SCHEDULES))
        for name, choices in (
            ("eval_dtype", ["fp32", "bf16", "fp16"]),
            ("kv_cache", ["fp8"]),
            ("runtime", list(RUNTIMES)),
        ):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, one_of(name, getattr(self, name), choices))
        if self.diagnostics and not self.trainer.get("logger"):
            raise ValueError("diagnostics go to a logger; add --trainer.logger true")

    @classmethod
    def declared_defaults(cls) -> dict[str, Any]:
        """Each field's default in the class, as plain values. A task's `defaults` override them."""
        return _plain(
            {
                f.name: f.default
                if f.default_factory is dataclasses.MISSING
                else f.default_factory()
                for f in dataclasses.fields(cls)
            }
        )

    def required(self, name: str) -> str:
        """The setting `name` as text; ValueError, naming its flag, if it was not given."""
        if not getattr(self, name):
            raise ValueError(f"--{name.replace('_', '-')} is required")
        return str(getattr(self, name))

    @property
    def home(self) -> Path:
        """`out`, or else the folder in which the run's own will lie."""
        return Path(self.out or "runs").expanduser()

    @property
    def eval_sets(self) -> dict[str, str]:
        """Each source in `eval`, under its last part if those all differ, or else under itself."""
        sources = self.eval if isinstance(self.eval, list) else [self.eval] if self.eval else []
        names = [Path(source).name or source for source in sources]
        return dict(zip(names if len(set(names)) == len(names) else sources, sources, strict=True))

    def share_to_generate(self) -> float:
        """The share of the training examples that the model writes. At 1, it needs no `--train`."""
        return 0.0

    def examples_to_solve_on(self) -> int:
        """How many the task's `solve` is given before QAT. With none, it is not called then."""
        return 0

    def quantization(self) -> tuple[qat.Spec | None, Rules]:
        """The spec and the rules, with any files read, and with the runtime's scale rules."""
        rules: Any = self.rules
        if isinstance(rules, str):
            rules = qat.load_rules(rules)  # its errors name the file
            if self.runtime is not None:
                rules = read_values(str(self.rules))
        return _read_spec(self.spec, "spec", self.runtime), served_rules(rules, self.runtime)

    def attention_spec(self) -> qat.Spec | None:
        """The spec of attention's products, with any file read."""
        return _read_spec(self.attention, "attention")

    def prepare(self, model: nn.Module) -> nn.Module:
        """Convert `model` as these settings say, and return it."""
        return qat.prepare(
            model, *self.quantization(), attention=self.attention_spec(), kv_cache=self.kv_cache
        )

    def locations(self) -> dict[str, Any]:
        """The settings that name a local file or folder, as paths that hold from anywhere."""
        given = {name: getattr(self, name) for name in self.paths}
        found = {
            name: [_located(x) or x for x in path] if isinstance(path, list) else _located(path)
            for name, path in given.items()
            if path
        }
        return {name: path for name, path in found.items() if path}

    def as_in_version_1(self) -> "Settings":
        """These settings, with what they meant in a run of format version 1 spelled out."""
        return self

    def model_paths(self) -> list[Any]:
        """The values of the `paths` settings other than the data."""
        return [getattr(self, name) for name in self.paths if name not in ("train", "eval")]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, with the spec and the rules spelled out."""
        spec, rules = self.quantization()
        spelled = {"spec": None if spec is None else spec.to_dict(), "rules": rules_to_dict(rules)}
        spelled["attention"] = (
            None if (attention := self.attention_spec()) is None else attention.to_dict()
        )
        return _plain(dataclasses.asdict(self) | spelled)


def _located(source: str) -> str | None:
    """The full path of a file, a folder, `folder@split`, or a glob that matches something."""
    path = Path(source).expanduser()
    matches = glob.iglob(str(path), recursive=True)
    is_local = path.exists() or Path(str(path).rsplit("@", 1)[0]).is_dir() or any(matches)
    return str(path.resolve()) if is_local else None


def _read_spec(
    value: str | dict[str, Any] | None, name: str, runtime: str | None = None
) -> qat.Spec | None:
    if isinstance(value, str) and value.strip().lower() not in SPEC_PRESETS:
        path = Path(value)
        if path.suffix or path.is_file():
            spec = qat.Spec.load(path)  # its errors name the file
            return spec if runtime is None else served_spec(read_values(path), runtime, value)
    return None if value is None else served_spec(value, runtime, name)


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """The values as JSON holds them, in the form in which a flag would give them."""
    text = json.dumps(values, default=lambda x: x.name if isinstance(x, enum.Enum) else str(x))
    return json.loads(text)
