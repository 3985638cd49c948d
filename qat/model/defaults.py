"""The layers of Hugging Face's models that runtimes keep in float, and so `prepare` does too."""

import glob
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from qat.layers.conv import TransposedConvLayer
from qat.layers.huggingface.other_experts import DenseExpertsLayer, ParallelExpertsLayer
from qat.model import families
from qat.model.registry import replacement_for
from qat.model.swap import float_class
from qat.rules import Rules
from qat.spec import Spec

_TOWER = "tower or projector outside the language model"
_UNQUANTIZED = "layer that runtimes do not quantize"
_ROUTER_NAMES = ("gate", "router", "shared_expert_gate")  # beside `experts`
_ROUTER_CLASSES = re.compile(r"(Router|TopKGating|Mo[eE]Gate)$")
_HEAD_NAMES = ("classifier", "classification_head")
_DRAFT_HEAD_NAMES = ("mtp", "mtp_layers")
# For the models in which the language model is not a transformers model of its own.
_TOWER_NAMES = (
    *("vision_tower", "vision_model", "visual", "image_encoder", "audio_tower"),
    *("multi_modal_projector", "perceiver_resampler", "embed_tokens_extend", "visual_projection"),
)
# Patterns over class names, each with the children that vLLM always builds in float.
UNQUANTIZED_CHILDREN = {
    # Its own MXFP4 layout holds only the experts.
    r"GptOssAttention": ("q_proj", "k_proj", "v_proj", "o_proj"),
    r".*Indexer(Scorer)?": ("wk", "weights_proj"),
    r"DeepseekV4(\w*Compressor|Indexer)": ("kv_proj", "gate_proj"),
    r"Qwen4\w*GatedResidual": (
        *("input_mix_weight_down", "input_mix_weight_up", "block_inject_weight"),
    ),
    r"Inkling2\w*(Projection|PositionBias)": ("linear", "gate_proj"),
    # Latent attention's weights are decoded, and folded into the products around them.
    r".*(Attention|MLA)": ("kv_b_proj",),
    r"(Bert|Roberta|XLMRoberta)Pooler|ModernBertPredictionHead": ("dense",),
    r"WhisperEncoder": ("conv1", "conv2"),
    r"DogeCDMoE": ("router_gate",),
}


def float_by_default(model: nn.Module) -> dict[nn.Module, str]:
    """The layers that deployment expects in float, each with what it is."""
    return _by_module([*_served_in_float(model), *_always_in_float(model)])


def towers(model: nn.Module) -> list[nn.Module]:
    """Find the parts of a multimodal language model that text does not reach.

    Args:
        model: Any module.

    Returns:
        Its vision and audio towers and their projectors. One may lie within another.
    """
    models = [
        x for x in families.pretrained_models(model) if x.can_generate() or _is_language_model(x)
    ]
    heads = [pretrained.get_output_embeddings() for pretrained in models]
    return [part for pretrained in models for part in _towers(pretrained) if part not in heads]


def rules_of_first_release(model: nn.Module, spec: Spec | None, rules: Rules) -> Rules:
    """`rules`, with those that convert what they did before the defaults followed the runtimes."""
    names = {module: glob.escape(name) for name, module in model.named_modules()}
    converts_to = {module: replacement_for(module) for module in names}
    new_layers = DenseExpertsLayer, ParallelExpertsLayer, TransposedConvLayer
    missed = [module for module, cls in converts_to.items() if cls and issubclass(cls, new_layers)]
    always = _by_module(_always_in_float(model))
    added = [x for x in _by_module(_served_in_float(model)) if converts_to[x] and x not in always]
    last = {names[module]: spec for module in added if names[module] not in rules}
    return dict.fromkeys(names[module] for module in missed) | rules | last


def _by_module(parts: Iterable[tuple[str, nn.Module]]) -> dict[nn.Module, str]:
    return {module: what for what, part in parts for module in part.modules()}


def _always_in_float(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for module in families.transformers_modules(model):
        if hasattr(module, "experts"):
            yield from (("expert router", child) for child in _children(module, _ROUTER_NAMES))
        # State-space and linear-attention blocks hand these weights to kernels of their own.
        if isinstance(module, nn.Conv1d) and module.groups == module.in_channels > 1:
            yield "depthwise convolution", module
        yield from (("time-step projection", child) for child in _children(module, ("dt_proj",)))
    for pretrained in families.pretrained_models(model):
        yield from _embeddings_and_heads(pretrained)


def _served_in_float(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for module in families.transformers_modules(model):
        name = float_class(module).__name__
        for pattern, children in UNQUANTIZED_CHILDREN.items():
            if re.fullmatch(pattern, name):
                yield from ((_UNQUANTIZED, child) for child in _children(module, children))
        if _ROUTER_CLASSES.search(name) and module is not model:
            yield "expert router", module
        yield from (("draft head", child) for child in _children(module, _DRAFT_HEAD_NAMES))
    for pretrained in families.pretrained_models(model):
        if _is_language_model(pretrained):
            convolutions = (m for m in pretrained.modules() if isinstance(m, nn.Conv1d))
            yield from ((_UNQUANTIZED, convolution) for convolution in convolutions)
    yield from ((_TOWER, part) for part in towers(model))


def _is_language_model(pretrained: Any) -> bool:
    """Whether it is a decoder of text, with any towers. CLIP and Whisper are not."""
    writes = pretrained.can_generate() and not pretrained.config.is_encoder_decoder
    return writes or bool(_children(pretrained, ("language_model",)))


def _towers(pretrained: Any) -> Iterator[nn.Module]:
    for module in families.pretrained_models(pretrained):
        yield from _children(module, _TOWER_NAMES)
    if not _is_language_model(pretrained):
        return
    text = type(pretrained.config.get_text_config(decoder=True))
    inner = [x for x in families.pretrained_models(pretrained) if type(x.config) is text]
    # In a model that speaks, the text's part may be only an encoder.
    if inner and pretrained not in inner and not type(inner[0]).__name__.endswith("Encoder"):
        yield from _beside(pretrained, set(inner))


def _beside(parent: nn.Module, kept: set[nn.Module]) -> Iterator[nn.Module]:
    """The largest parts of `parent` that neither hold one of `kept` nor lie in one."""
    for child in parent.children():
        if kept.isdisjoint(child.modules()):
            yield child
        elif child not in kept:
            yield from _beside(child, kept)


def _children(parent: nn.Module, names: tuple[str, ...]) -> list[nn.Module]:
    return [child for name, child in parent.named_children() if name in names]


def _embeddings_and_heads(pretrained: Any) -> Iterator[tuple[str, nn.Module]]:
    yield from (("embedding", m) for m in pretrained.modules() if isinstance(m, nn.Embedding))
    for what, getter in (
        ("embedding", "get_input_embeddings"),
        ("output head", "get_output_embeddings"),
    ):
        with suppress(NotImplementedError, AttributeError):
            if isinstance(part := getattr(pretrained, getter)(), nn.Module):
                yield what, part
    if pretrained.base_model is not pretrained:
        for name, child in pretrained.named_children():
            layer = getattr(child, "original_module", child)  # PEFT trains a copy of a head
            if isinstance(layer, nn.Linear) or name in _HEAD_NAMES:
                yield "output head", child
