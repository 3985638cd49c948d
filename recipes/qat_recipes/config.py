"""The settings of one run."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qat.files import read_values
from qat.rules import Rules, as_rules, load_rules, rules_to_dict
from qat.spec import SPEC_PRESETS, Spec, as_spec
from qat_kernels.checks import integer, one_of
from qat_recipes.arguments import build

_CONFIGS = Path(__file__).parent / "configs"
RECIPES = sorted(path.stem for path in _CONFIGS.glob("*.yaml"))


@dataclass(frozen=True)
class RunConfig:
    """A flag overrides --config, which overrides the recipe's own settings.

    Attributes:
        recipe: What to train, and how: finetune or distill.
        model: A Hugging Face model's name or folder.
        train: The training text.
        eval: The held-out text.
        spec: A preset's name, a YAML or JSON file, or a mapping.
        rules: Patterns over layer names, each with a spec or null: a file or a mapping.
        steps: Optimizer steps.
        batch_size: Examples in each step, on each device.
        seq_len: Tokens in each example.
        learning_rate: AdamW's peak rate, after which it falls linearly to zero.
        warmup: The share of the steps over which the rate rises.
        weight_decay: AdamW's decay, for matrices only.
        start_step: Steps to take in float before quantizing.
        gradient: Sets this gradient (identity or clipped) in the casts of a preset.
        smoothing: Before training, move this share of each channel's range from the activations
            to the weights, by folding scales into the norms. 0 turns it off.
        teacher: The model to distill from. By default, the model itself in float.
        hidden_weight: In distillation, the weight of matching the teacher's hidden states.
        control: Also train in float on the same batches, to tell recovery from adaptation.
        eval_batches: Evaluate on only this many batches.
        calibration_batches: Batches from which stored amax and smoothing are measured.
        checkpoint_every: Steps between checkpoints. By default a fifth of the run, from 10 to 500.
        seed: Seeds the order of the data, dropout and stochastic rounding.
        trainer: Arguments for Lightning's Trainer, as in --trainer.precision bf16-mixed.
        out: The run's folder. By default, one under runs/ that is named after the settings.
    """

    recipe: str = "finetune"
    model: str | None = None
    train: str | None = None
    eval: str | None = None
    spec: str | dict[str, Any] | None = "mxfp4"
    rules: str | dict[str, Any] | None = None
    steps: int = 100
    batch_size: int = 2
    seq_len: int = 256
    learning_rate: float = 1e-4
    warmup: float = 0.1
    weight_decay: float = 0.0
    start_step: int = 0
    gradient: str | None = None
    smoothing: float = 0.0
    teacher: str | None = None
    hidden_weight: float = 0.0
    control: bool = False
    eval_batches: int | None = None
    calibration_batches: int = 8
    checkpoint_every: int | None = None
    seed: int = 0
    trainer: dict[str, Any] = field(default_factory=dict)
    out: str | None = None

    def __post_init__(self) -> None:
        for name in (
            "steps",
            "batch_size",
            "eval_batches",
            "calibration_batches",
            "checkpoint_every",
        ):
            if getattr(self, name) is not None or name in ("steps", "batch_size"):
                integer(name, getattr(self, name), 1)
        integer("seq_len", self.seq_len, 2)
        integer("seed", self.seed, 0, 2**32 - 1)
        integer("start_step", self.start_step, 0, self.steps - 1)
        limits = dict.fromkeys(("learning_rate", "weight_decay", "hidden_weight"), math.inf)
        for name, high in (limits | {"warmup": 1, "smoothing": 1}).items():
            value = getattr(self, name)
            if value is None or not (math.isfinite(value) and 0 <= value <= high):
                raise ValueError(f"{name} must be a finite number from 0 to {high}; got {value!r}")
        if self.recipe != "distill" and (self.teacher or self.hidden_weight):
            raise ValueError(f"teacher and hidden_weight need recipe distill; got {self.recipe}")

    @classmethod
    def resolve(cls, *layers: Mapping[str, Any]) -> "RunConfig":
        """The settings in `layers`, the last winning, over those of the recipe that they name."""
        given = [layer.get("recipe") for layer in layers if isinstance(layer, Mapping)]
        recipe = one_of("recipe", next(filter(None, reversed(given)), cls.recipe), RECIPES)
        return build(cls, read_values(_CONFIGS / f"{recipe}.yaml"), *layers, {"recipe": recipe})

    def required(self, name: str) -> str:
        if not getattr(self, name):
            raise ValueError(f"--{name} is required")
        return str(getattr(self, name))

    def quantization(self) -> tuple[Spec | None, Rules]:
        """The spec and the rules, with any files read."""
        rules = load_rules(self.rules) if isinstance(self.rules, str) else as_rules(self.rules)
        if self.spec is None:
            return None, rules
        if isinstance(self.spec, str) and self.spec.strip().lower() in SPEC_PRESETS:
            return Spec.preset(
                self.spec, **({"gradient": self.gradient} if self.gradient else {})
            ), rules
        if isinstance(self.spec, str) and (Path(self.spec).suffix or Path(self.spec).is_file()):
            return Spec.load(self.spec), rules
        return as_spec(self.spec), rules

    def locations(self) -> dict[str, str]:
        """The settings that name a local file or folder, as paths that hold from anywhere."""
        paths = {
            name: Path(given).expanduser()
            for name in ("model", "teacher", "train", "eval")
            if (given := getattr(self, name))
        }
        return {name: str(path.resolve()) for name, path in paths.items() if path.exists()}

    def to_dict(self) -> dict[str, Any]:
        """Plain values, with the spec and the rules spelled out."""
        spec, rules = self.quantization()
        spelled = {"spec": None if spec is None else spec.to_dict(), "rules": rules_to_dict(rules)}
        return dataclasses.asdict(self) | spelled
