"""Loading a causal language model, its tokenizer and its text."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, LlamaConfig

from qat_recipes.tasks.base import Recipe, Task, file_stamps
from qat_recipes.tasks.language.distill import Distill, Finetune
from qat_recipes.tasks.language.sources import is_data_set, tokens_of
from qat_recipes.tasks.language.windows import Windows
from qat_recipes.tasks.settings import RunConfig

# A byte-level Llama with random weights, small enough to train on a CPU in a minute.
TINY = "tiny"
_TINY_SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
}


class LanguageTask(Task):
    metric = "perplexity"

    def __init__(self, config: RunConfig, with_data: bool = True) -> None:
        super().__init__(config)
        transformers.logging.disable_progress_bar()
        self.name = name = config.required("model")
        for source in (config.required("eval"), config.train) if with_data else ():
            if source and not is_data_set(source):
                Path(source).expanduser().open("rb").close()
        self.built_in = name.strip().lower() == TINY and not Path(name).is_dir()
        if self.built_in and config.recipe == "distill" and not config.teacher:
            raise ValueError(f"the model {TINY} has random weights, so distilling needs --teacher")
        if self.built_in:
            self.tokenizer = ByT5Tokenizer(extra_ids=0)
            self.architecture = LlamaConfig.from_dict(
                {"vocab_size": len(self.tokenizer), **_TINY_SHAPE}
            )
        else:
            self.architecture = _architecture(name, config.seq_len if with_data else 0)
            self.tokenizer = _load(AutoTokenizer, name)
        if config.teacher:
            self._check_teacher(config.teacher)
        if not with_data:
            return

        self.held_out = held_out = self._windows(
            config.required("eval"), ("validation", "test"), False
        )
        self.training = training = (
            self._windows(config.train, ("train",), True) if config.train else None
        )
        self.identity = {
            "eval data": held_out.digest,
            "model files": file_stamps(name, config.teacher),
        }
        if training is not None:
            self.identity["train data"] = training.digest

    def skeleton(self, config: RunConfig) -> nn.Module:
        return _adapted(self._random_model(), config)

    def build(self, config: RunConfig) -> Recipe:
        from_scratch = self.built_in or config.recipe == "pretrain"
        model = self._random_model() if from_scratch else _weights(self.name)
        if config.recipe == "distill":
            return Distill(model, config, partial(_weights, config.teacher or self.name))
        return Finetune(_adapted(model, config), config)

    def _check_teacher(self, name: str) -> None:
        teacher = _architecture(name, self.config.seq_len)
        if _load(AutoTokenizer, name).get_vocab() != self.tokenizer.get_vocab():
            raise ValueError(f"the teacher {name} must have the tokenizer of {self.name}")
        if self.config.hidden_weight and _outline(teacher) != _outline(self.architecture):
            raise ValueError("a teacher of another width or depth needs --hidden-weight 0")

    def _random_model(self) -> nn.Module:
        options = {"dtype": torch.float32, "trust_remote_code": False}
        return AutoModelForCausalLM.from_config(self.architecture, **options)

    def _windows(self, source: str, splits: tuple[str, ...], whole_only: bool) -> Windows:
        return Windows(
            tokens_of(source, self.tokenizer, splits), source, self.config.seq_len, whole_only
        )


def _adapted(model: Any, config: RunConfig) -> nn.Module:
    if config.recipe != "lora":
        return model
    from peft import LoraConfig, get_peft_model

    rank = config.lora_rank
    return get_peft_model(model, LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"))


def _outline(architecture: Any) -> tuple[int, int]:
    text = architecture.get_text_config()
    return text.hidden_size, text.num_hidden_layers


def _architecture(name: str, seq_len: int) -> Any:
    architecture = _load(AutoConfig, name)
    if type(architecture) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"{name} is a {architecture.model_type} model, not a causal language model"
        )
    if getattr(architecture, "quantization_config", None):
        raise ValueError(f"{name} is already quantized; give the float model")
    limit = getattr(architecture.get_text_config(), "max_position_embeddings", None) or seq_len
    if 0 < limit < seq_len:
        raise ValueError(f"seq_len must be at most {limit} for {name}; got {seq_len}")
    return architecture


def _weights(name: str) -> nn.Module:
    model, loading = _load(
        AutoModelForCausalLM, name, dtype=torch.float32, output_loading_info=True
    )
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(
            f"{name} lacks {len(missing)} weights of a causal language model, such as {missing[0]}"
        )
    return model


def _load(auto: Any, name: str, **options: Any) -> Any:
    try:
        return auto.from_pretrained(
            str(Path(name).expanduser()), trust_remote_code=False, **options
        )
    except Exception as error:  # the hub and each file format raise their own kinds
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise ValueError(
            f"cannot load the model {name!r} from a folder or the Hugging Face Hub: {cause}"
        ) from None
