"""Keeping masked padding out of what layers measure.

On its way into a layer, each padded position is replaced by a copy of a real one. A copy changes no
maximum, before or after the layer, and goes to the same experts. The model still runs once on each
batch, as DDP and FSDP2 need.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qat.layers.base import QuantLayer
from qat.layers.conv import TRANSPOSED_CONVOLUTIONS
from qat.layers.huggingface.attention import QuantAttentionProducts, visible_keys
from qat.layers.huggingface.kv_cache import QuantKVCache
from qat.layers.huggingface.other_experts import DenseExpertsLayer, ParallelExpertsLayer
from qat.ops.local import local, through_whole
from qat_kernels.functional import is_dtensor

_IGNORED_LABEL = -100
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *TRANSPOSED_CONVOLUTIONS)
_Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class _Scope:
    """Which tokens are real within one model's call. None stands for all of them.

    Attributes:
        real: [batch, length], for its own tokens. Those of an encoder-decoder are the decoder's.
        source: The same for the encoder's tokens.
        encoded: The encoder's output, the one tensor in a decoder to which `source` applies.
        has_encoder: Whether the model is an encoder-decoder.
    """

    real: Tensor | None = None
    source: Tensor | None = None
    encoded: Tensor | None = None
    has_encoder: bool = False


class PaddingHider:
    """Hooks that follow each `attention_mask` through a model, and hide the padding from layers."""

    def __init__(self) -> None:
        self._scopes = [_Scope()]

    def start(self, batch: Any) -> None:
        """Take the batch's own mask, which holds wherever the model is given none."""
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        self._scopes = [_Scope(_real_tokens(mask))]

    def real_tokens_of(self, x: object) -> Tensor | None:
        """During a pass, the mask that applies to a layer's input, if there is one."""
        scope = self._scopes[-1]
        is_encoded = x is scope.encoded
        if isinstance(x, Tensor) and is_dtensor(x) and scope.encoded is not None:
            is_encoded = local(x).is_set_to(scope.encoded)  # a tensor-parallel style has wrapped it
        return scope.source if is_encoded else scope.real

    @contextmanager
    def attached(self, model: nn.Module, hiding: bool = True) -> Iterator[None]:
        """Hook the model within the block. Without `hiding`, the masks are only followed."""
        with ExitStack() as stack:
            # Compiled code does not notice new hooks.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for module in model.modules():
                before: list[Any] = []
                if module is model or hasattr(type(module), "main_input_name"):
                    enter = module.register_forward_pre_hook(self._enter, with_kwargs=True)
                    stack.enter_context(enter)
                    stack.enter_context(module.register_forward_hook(self._leave))
                if isinstance(module, QuantAttentionProducts):
                    before.append(self._hide_from_attention)
                elif isinstance(module, QuantKVCache):
                    before.append(self._hide_from_cache)
                elif _acts_on_each_token(module):
                    before.append(self._hide)
                for hook in before if hiding else ():
                    stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = inspect.signature(module.forward).parameters
        given, outer = dict(zip(names, args, strict=False)) | kwargs, self._scopes[-1]
        mask, encoded = (
            _real_tokens(given.get("attention_mask")),
            given.get("encoder_hidden_states"),
        )
        if "decoder_input_ids" in names:
            real = _first(
                _real_tokens(given.get("decoder_attention_mask")),
                _up_to_last_label(given.get("labels")),
                outer.real if outer.has_encoder else None,
            )
            source = _first(mask, outer.source if outer.has_encoder else outer.real)
            scope = _Scope(real, source, has_encoder=True)
        elif encoded is not None:
            source = _first(_real_tokens(given.get("encoder_attention_mask")), outer.source)
            scope = _Scope(_first(mask, outer.real), source, encoded)
        elif getattr(module, "main_input_name", "input_ids") == "input_ids":
            scope = _Scope(_first(mask, outer.source if outer.has_encoder else outer.real))
        else:  # such as a vision tower, of whose patches the text's mask says nothing
            scope = _Scope(mask)
        self._scopes.append(scope)

    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        self._scopes.pop()
        outer = self._scopes[-1]
        if outer.has_encoder and outer.encoded is None:
            outer.encoded = getattr(output, "last_hidden_state", None)

    def _hide(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        def hidden(x: Any) -> Any:
            real = self.real_tokens_of(x)
            return _without_padding(x, real) if isinstance(x, Tensor) and real is not None else x

        return tuple(map(hidden, args)), {name: hidden(x) for name, x in kwargs.items()}

    def _hide_from_cache(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Call | None:
        if (real := self._scopes[-1].real) is None:
            return None
        # Keys and values are [batch, heads, length, features].
        return tuple(_without_padding(x.movedim(2, 1), real).movedim(1, 2) for x in args), kwargs

    def _hide_from_attention(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Call | None:
        scope = self._scopes[-1]
        if (scope.real is None and scope.source is None) or len(args) < 5 or args[2].dim() != 4:
            return None
        eager, owner, queries, keys, values, *rest = args
        batch, heads, length, _ = queries.shape
        real = queries.new_ones(batch, length, dtype=torch.bool)
        if scope.real is not None and scope.real.shape == real.shape:
            real = scope.real.to(real.device)
        # A row with no real token becomes another row, or zeros if the batch has none.
        rows = _stand_ins(real.any(1))
        real, present = real[rows], real.any()

        def copied(x: Any, kept: Tensor = real) -> Any:
            if not (isinstance(x, Tensor) and x.dim() == 4 and len(x) in (1, batch)):
                return x
            x = x.expand(batch, -1, -1, -1)[rows]
            if x.shape[2] != kept.shape[1]:
                return x
            return x.gather(2, _stand_ins(kept)[:, None, :, None].expand_as(x))

        # The mask and any position bias have a row for each query too.
        rest, kwargs = list(map(copied, rest)), {name: copied(x) for name, x in kwargs.items()}
        mask = rest[0] if rest else kwargs.get("attention_mask")
        visible = visible_keys(mask, (batch, heads, length, keys.shape[2]))
        seen = real.new_ones(batch, keys.shape[2]) if visible is None else visible.any(2).any(1)
        operands = copied(queries), copied(keys, seen), copied(values, seen)
        return (eager, owner, *(x * present for x in operands), *rest), kwargs


def _acts_on_each_token(module: nn.Module) -> bool:
    if isinstance(module, nn.MultiheadAttention):
        return False  # its masks, and the order of its dimensions, are its own
    if isinstance(module, DenseExpertsLayer | ParallelExpertsLayer):
        return False
    if isinstance(module, QuantLayer):
        return not isinstance(module, (*_CONVOLUTIONS, nn.EmbeddingBag))
    # These experts get a selection of the tokens, or copies of them, so their block is hooked.
    experts = getattr(module, "experts", None)
    return isinstance(experts, nn.ModuleList | nn.ModuleDict | DenseExpertsLayer) or any(
        isinstance(child, ParallelExpertsLayer) for child in module.children()
    )


def _without_padding(x: Tensor, real: Tensor) -> Tensor:
    """`x` with copies at its padded positions, if it is [batch, length, ...] or that flattened."""
    if is_dtensor(x):
        return through_whole(x, lambda whole: _without_padding(whole, real))
    if x.shape[:2] == real.shape and (x.dim() > 2 or not x.is_floating_point()):
        tokens = x.flatten(0, 1)
    elif x.dim() == 2 and len(x) == real.numel():
        tokens = x
    else:
        return x
    real = real.flatten().to(x.device)
    if not real.any():
        return torch.zeros_like(x)
    if x.dim() > 2:
        # A model that has zeroed its padding, as Mamba does, goes on to mix it with real tokens.
        is_zero = ~tokens.flatten(1).any(1)
        places = torch.where(is_zero, torch.arange(len(real), device=x.device), _stand_ins(real))
        return tokens[places].view(x.shape)
    return tokens[_stand_ins(real)].view(x.shape)


def _stand_ins(real: Tensor) -> Tensor:
    """Along the last dimension, each place if it is real, and otherwise the first that is."""
    places = torch.arange(real.shape[-1], device=real.device)
    return torch.where(real, places, real.to(torch.uint8).argmax(-1, keepdim=True))


def _real_tokens(mask: object) -> Tensor | None:
    """Where a tokenizer's mask is set. None for any other kind of mask, such as an additive one."""
    if not isinstance(mask, Tensor) or mask.dim() != 2 or (mask < 0).any():
        return None
    return mask != 0


def _up_to_last_label(labels: object) -> Tensor | None:
    """Collators give a decoder no mask, and pad its labels instead."""
    if not isinstance(labels, Tensor) or labels.dim() != 2:
        return None
    return (labels != _IGNORED_LABEL).flip(1).cumsum(1).flip(1) > 0


def _first(*masks: Tensor | None) -> Tensor | None:
    return next((mask for mask in masks if mask is not None), None)
