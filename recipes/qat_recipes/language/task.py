"""Loading a causal language model, its tokenizer and its text."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from qat_recipes.config import RunConfig
from qat_recipes.language.modules import Distill, Finetune
from qat_recipes.language.text import Windows, tokens_of
from qat_recipes.recipe import Recipe, Task, file_stamps


class LanguageTask(Task):
    metric = "perplexity"

    def __init__(self, config: RunConfig, with_data: bool = True) -> None:
        super().__init__(config)
        transformers.logging.disable_progress_bar()
        name, held_out = config.required("model"), config.required("eval") if with_data else ""
        for source in filter(None, (config.train, held_out) if with_data else ()):
            Path(source).expanduser().open("rb").close()
        self.architecture = _architecture(name, config.seq_len)
        self.tokenizer = _load(AutoTokenizer, name)
        if (
            config.teacher
            and _load(AutoTokenizer, config.teacher).get_vocab() != self.tokenizer.get_vocab()
        ):
            raise ValueError(f"the teacher {config.teacher} must have the tokenizer of {name}")
        if not with_data:
            return

        self.held_out = Windows(
            tokens_of(held_out, self.tokenizer), held_out, config.seq_len, False
        )
        self.training = None
        self.identity = {
            "eval data": self.held_out.digest,
            "model files": file_stamps(name, config.teacher),
        }
        if config.train:
            self.training = Windows(
                tokens_of(config.train, self.tokenizer), config.train, config.seq_len, True
            )
            self.identity["train data"] = self.training.digest

    def skeleton(self, config: RunConfig) -> nn.Module:
        return AutoModelForCausalLM.from_config(self.architecture, trust_remote_code=False)

    def build(self, config: RunConfig) -> Recipe:
        model = _weights(config.required("model"))
        if config.recipe == "distill":
            return Distill(
                model, config, lambda: _weights(config.teacher or config.required("model"))
            )
        return Finetune(model, config)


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
