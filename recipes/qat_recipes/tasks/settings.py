"""The settings of one run."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qat._utils.yaml_files import read_values
from qat.rules import Rules, as_rules, load_rules, rules_to_dict
from qat.spec import SPEC_PRESETS, Spec, as_spec
from qat_kernels.checks import integer, one_of
from qat_recipes.run.arguments import build
from qat_recipes.tasks.schedules import SCHEDULES

_CONFIGS = Path(__file__).parents[1] / "configs"
RECIPES = sorted(path.stem for path in _CONFIGS.glob("*.yaml"))
# These change neither the held-out batches nor the score of a model that is not trained.
TRAINING_SETTINGS = (
    "steps",
    "learning_rate",
    "warmup",
    "schedule",
    "weight_decay",
    "start_step",
    "smoothing",
    "hidden_weight",
    "lora_rank",
)

_PEFT = "base_model.model."
_LANGUAGE = ("finetune", "distill", "lora", "pretrain")
# The settings that have an effect in some recipes only.
_RECIPES_OF = {
    "seq_len": _LANGUAGE,
    "smoothing": ("finetune", "distill"),
    "lora_rank": ("lora",),
    "image_size": ("image",),
    "pretrain_steps": ("finetune", "image", "recommender"),
    **dict.fromkeys(("teacher", "hidden_weight"), ("distill",)),
    **dict.fromkeys(("label", "dense", "features", "table_rows"), ("recommender",)),
}
_WHOLE_NUMBERS = {
    **dict.fromkeys(("steps", "batch_size", "calibration_batches", "lora_rank"), (1, None)),
    **dict.fromkeys(("eval_batches", "checkpoint_every", "diagnostics"), (1, None)),
    "seq_len": (2, None),
    "seed": (0, 2**32 - 1),
    "image_size": (8, 4096),
    "table_rows": (1, 2**31),
    "pretrain_steps": (0, None),
}
_UPPER_LIMITS = {
    **dict.fromkeys(
        ("learning_rate", "pretrain_learning_rate", "weight_decay", "hidden_weight"), math.inf
    ),
    **dict.fromkeys(("warmup", "smoothing"), 1),
}


@dataclass(frozen=True)
class RunConfig:
    """A flag overrides --config, which overrides the recipe's own settings.

    Attributes:
        recipe: What to train, and how: finetune, distill, lora, pretrain, image or recommender.
        model: A Hugging Face model's name or folder; for images, a timm model or cnn.
        train: The training data: text, JSON Lines or a data set's name; a folder of images; a CSV.
        eval: The held-out data, in the same forms.
        spec: A preset's name, a YAML or JSON file, or a mapping.
        rules: Patterns over layer names, each with a spec or null: a file or a mapping.
        steps: Optimizer steps.
        batch_size: Examples in each step, on each device.
        seq_len: Tokens in each example.
        learning_rate: AdamW's peak rate.
        warmup: The share of the steps over which the rate rises.
        schedule: How the rate goes on from its peak: linear or cosine, to zero; trapezoid, which
            holds it for four fifths of the way and then falls; or constant.
        weight_decay: AdamW's decay, for matrices only.
        start_step: Steps to take in float before quantizing.
        smoothing: Before training, move this share of each channel's range from the activations
            to the weights, by folding scales into the norms. 0 turns it off.
        teacher: The model to distill from. By default, the model itself in float.
        hidden_weight: In distillation, the weight of matching the teacher's hidden states.
        lora_rank: The rank of LoRA's adapters.
        image_size: The side to which images are cropped and scaled.
        label: The CSV's column to predict. By default, the one called rating, click or label.
        dense: The CSV's numeric columns, as in [price,age].
        features: The CSV's categorical columns. By default, all the others but timestamp.
        table_rows: The rows of each embedding table, into which values are hashed.
        pretrain_steps: For a model with random weights, float steps to take before anything else.
        pretrain_learning_rate: The peak rate of those steps.
        diagnostics: Send each layer's SQNR, clipping, flushing and flips to the trainer's logger
            once in this many steps.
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
    schedule: str = "linear"
    weight_decay: float = 0.0
    start_step: int = 0
    smoothing: float = 0.0
    teacher: str | None = None
    hidden_weight: float = 0.0
    lora_rank: int = 16
    image_size: int = 28
    label: str | None = None
    dense: list[str] | None = None
    features: list[str] | None = None
    table_rows: int = 2**16
    pretrain_steps: int = 0
    pretrain_learning_rate: float = 4e-3
    diagnostics: int | None = None
    control: bool = False
    eval_batches: int | None = None
    calibration_batches: int = 8
    checkpoint_every: int | None = None
    seed: int = 0
    trainer: dict[str, Any] = field(default_factory=dict)
    out: str | None = None

    def __post_init__(self) -> None:
        for name, limits in _WHOLE_NUMBERS.items():
            if getattr(self, name) is not None or getattr(RunConfig, name) is not None:
                integer(name, getattr(self, name), *limits)
        integer("start_step", self.start_step, 0, self.steps - 1)
        object.__setattr__(self, "schedule", one_of("schedule", self.schedule, SCHEDULES))
        for name, high in _UPPER_LIMITS.items():
            value = getattr(self, name)
            if value is None or not (math.isfinite(value) and 0 <= value <= high):
                raise ValueError(f"{name} must be a finite number from 0 to {high}; got {value!r}")
        for name, recipes in _RECIPES_OF.items():
            if self.recipe not in recipes and getattr(self, name) != getattr(RunConfig, name):
                raise ValueError(
                    f"{name} has no effect in the recipe {self.recipe}, only in "
                    f"{', '.join(recipes)}"
                )
        if self.diagnostics and not self.trainer.get("logger"):
            raise ValueError("diagnostics go to a logger; add --trainer.logger true")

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
        if self.recipe == "lora":  # rules name the model's own layers, which PEFT has wrapped
            rules = {
                p if p.startswith(("*", _PEFT)) else _PEFT + p: spec for p, spec in rules.items()
            }
        if self.spec is None:
            return None, rules
        if isinstance(self.spec, str) and self.spec.strip().lower() in SPEC_PRESETS:
            return Spec.preset(self.spec), rules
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
