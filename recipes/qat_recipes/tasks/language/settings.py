"""The settings that the language tasks share."""

from dataclasses import dataclass, field
from typing import ClassVar

from qat.utils import integer, number
from qat_recipes.tasks.settings import Settings


@dataclass(frozen=True)
class LanguageSettings(Settings):
    """The settings of every language task.

    Attributes:
        seq_len: Tokens in each window of text, and the most in a conversation.
        eval_prompts: Show what each model generates from these. By default three short ones; with
            no prompt after the flag, none.
        harness_tasks: Also score each model on these tasks of lm-evaluation-harness: names, YAML
            files, or folders of them. It needs the extra harness.
        harness_limit: Take only this many examples of each of those.
        harness_shots: Solved examples before each question. By default, as each task says.
        harness_chat: Ask the questions through the model's chat template.
        harness_batch_size: The harness's requests in each batch. By default 1.
    """

    seq_len: int = 256
    eval_prompts: list[str] | None = field(default=None, kw_only=True)
    harness_tasks: str | list[str] | None = field(default=None, kw_only=True)
    harness_limit: int | None = field(default=None, kw_only=True)
    harness_shots: int | None = field(default=None, kw_only=True)
    harness_chat: bool | None = field(default=None, kw_only=True)
    harness_batch_size: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.harness_tasks, str):
            object.__setattr__(self, "harness_tasks", [self.harness_tasks])
        for name in ("eval_prompts", "harness_tasks"):
            if not all(getattr(self, name) or ()):
                raise ValueError(f"each of {name} must have some text; got {getattr(self, name)}")
        for name, least in (("harness_limit", 1), ("harness_shots", 0), ("harness_batch_size", 1)):
            if getattr(self, name) is not None:
                integer(name, getattr(self, name), least)
        integer("seq_len", self.seq_len, 2)


@dataclass(frozen=True)
class PretrainedSettings(LanguageSettings):
    """The settings of the tasks that start from a model which can teach, and write text.

    Attributes:
        distill_weight: In fine-tuning, the weight of the divergence from the model as it was in
            float, which keeps it from forgetting.
        generated_share: The share of the training rows that the float model writes itself. By
            default all with no --train, half with --distill-weight, and otherwise none.
        chat_share: The share of those that are conversations. By default three quarters if the
            model has a chat template.
    """

    training_only = (*Settings.training_only, "distill_weight", "generated_share", "chat_share")
    # Whether it trains on the labels of --train, and so needs some.
    learns_task: ClassVar[bool] = True

    distill_weight: float = field(default=0.0, kw_only=True)
    generated_share: float | None = field(default=None, kw_only=True)
    chat_share: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        number("distill_weight", self.distill_weight, 0)
        for name in ("generated_share", "chat_share"):
            if getattr(self, name) is not None:
                number(name, getattr(self, name), 0, 1)
        if self.distill_weight and not self.learns_task:
            raise ValueError(
                f"distill_weight has no effect in the recipe {self.recipe}, only in finetune, lora"
            )
        if self.generated_share == 1 and self.learns_task:
            raise ValueError("generated_share must be less than 1, or no row would be the task's")
        if self.generated_share == 1 and self.train:
            raise ValueError("--train has no effect with a generated_share of 1")
        if not self.share_to_generate() and self.chat_share is not None:
            raise ValueError("chat_share has no effect without generated_share")
        if self.pretrain_steps and (self.distill_weight or self.generated_share):
            raise ValueError(
                "distill_weight and generated_share need a pretrained model, not pretrain_steps"
            )

    def share_to_generate(self) -> float:
        if self.generated_share is not None:
            return self.generated_share
        if not (self.learns_task or self.train):
            return 1.0
        return 0.5 if self.distill_weight else 0.0


@dataclass(frozen=True)
class FinetuneSettings(PretrainedSettings):
    """The settings of the tasks that train all of a pretrained model's weights.

    Attributes:
        smoothing: Before training, move this share of each channel's range from the activations
            to the weights, by folding scales into the norms. 0 turns it off.
    """

    training_only = (*PretrainedSettings.training_only, "smoothing")
    qat_only = (*Settings.qat_only, "smoothing")

    smoothing: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        number("smoothing", self.smoothing, 0, 1)
