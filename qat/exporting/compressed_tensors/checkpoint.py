"""A model as its checkpoints hold it: their class and config, and their names for its tensors.

transformers renames, stacks and splits tensors as it loads them. Other runtimes expect the names
in the files.
"""

import copy
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from qat._utils import compat
from qat.exporting.source import Source
from qat.model import saved
from qat.model.swap import float_class

# Stacked experts of a family whose checkpoints never list them one by one take the usual names.
_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj")}


class Checkpoint:
    """The folder that `model` is saved as.

    Attributes:
        source: The checkpoint that the model came from, or None.
        config: The config to write: the source's, if the model is only the text part of that.
        classes: Each class that must be able to load the folder, with its part of `config`.
        inherits: Whether the model is the source's, and so takes over its other tensors.
    """

    def __init__(self, model: Any, unties_head: bool) -> None:
        self._model, self.source = model, Source.of(model)
        own, cls = copy.deepcopy(model.config), float_class(model)
        own.architectures = [cls.__name__]
        # vLLM goes by the config, and would take the embedding for a head that was trained apart.
        if getattr(own, "tie_word_embeddings", False) and has_own_head(model):
            unties_head = unties_head or _can_untie(own)
        if unties_head:
            if not _can_untie(own):
                raise ValueError(
                    f"{cls.__name__} always ties its head to its embedding; leave the head in float"
                )
            own.tie_word_embeddings = own.get_text_config().tie_word_embeddings = False
        with torch.device("meta"):
            self._skeleton: Any = cls(copy.deepcopy(own))
        self.config, self.classes = own, {cls: own}
        self.inherits = self._is_the_source(cls)
        if self.source is not None and (whole := self._whole_class(self.source.config)):
            self.config, self.inherits = copy.deepcopy(self.source.config), True
            self.config.text_config, own.architectures = own, None
            if unties_head:
                self.config.tie_word_embeddings = False
            vars(self.config).pop(saved.KEY, None)
            self.classes = {whole: self.config, cls: own}

    @cached_property
    def tied(self) -> dict[str, str]:
        """Each key that the class fills from another, with that other."""
        return compat.tied_weight_keys(self._skeleton)

    @cached_property
    def expected_keys(self) -> set[str]:
        """The keys of the state dict that the class builds from the config."""
        return set(self._skeleton.state_dict())

    def convert(self, tensors: dict[str, Tensor], stacked: bool = False) -> dict[str, Tensor]:
        """Entries of the state dict as the files hold them; with `stacked`, only renamed."""
        return {self._prefixed(key): x for key, x in self._reverted(tensors, stacked).items()}

    def key_of(self, key: str) -> str:
        """The name in the files of a tensor that they hold as it is."""
        (renamed,) = self.convert({key: torch.empty(0)}, stacked=True)
        return renamed

    def holds_as_it_is(self, key: str) -> bool:
        """Whether the files hold this entry of the state dict whole and alone, under any name."""
        return key in self._plain_keys

    def linear_name(self, name: str) -> str:
        """What the files call a linear layer. ValueError if they hold its weight in other form."""
        key = self._plain_keys.get(f"{name}.weight", "")
        if not key.endswith(".weight"):
            raise ValueError(
                "this family's checkpoints hold its weight split, merged or reordered, which "
                "codes cannot be; leave it in float with a rule"
            )
        return key.removesuffix(".weight")

    def expert_names(self, name: str, parameter: str) -> list[list[str]]:
        """For each expert in a stack, what the files call the linear layers that it consists of."""
        count = len(self._model.get_submodule(name).down_proj)
        usual = _PROJECTIONS.get(parameter, (parameter,))
        # Each part is a number, so that where it lands shows its name.
        numbers = torch.arange(count * len(usual)).view(count, len(usual), 1)
        try:
            split = compat.as_in_checkpoint(self._skeleton, {f"{name}.{parameter}": numbers})
        except Exception:  # each conversion raises its own kind
            split = {}
        leaves = {int(x): key.split(".")[-2] for key, x in split.items() if x.dim() < 3}
        names = [leaves[part] for part in range(len(usual))] if leaves else usual
        stack = self.key_of(f"{name}.0.{names[0]}.weight").removesuffix(f".0.{names[0]}.weight")
        return [[f"{stack}.{expert}.{leaf}" for leaf in names] for expert in range(count)]

    def inherited(self, written: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """The source's tensors that the model lacks, such as a vision tower or draft heads."""
        if self.source is None or not self.inherits:
            return
        ours = {*written, *self.convert(self._meta_state)}
        owners = {_owner(key) for key in ours}
        others = [key for key in self.source.dtypes if _owner(key) not in owners]
        # A source that was saved while it was prepared holds each stored amax.
        yield from ((key, self.source.read(key)) for key in others if not key.endswith("_amax"))

    def dtype_of(self, key: str, own: torch.dtype) -> torch.dtype:
        """The dtype in which the source holds a tensor, or would."""
        if self.source is None or not own.is_floating_point:
            return own
        if (self.source.config.dtype or torch.float32).itemsize > self._model.dtype.itemsize:
            return own  # the whole model was narrowed on purpose
        if key in self.source.dtypes and (stored := self.source.dtypes[key]) is not None:
            return stored
        return (self.source.config.dtype or own) if own == self._model.dtype else own

    @cached_property
    def _meta_state(self) -> dict[str, Tensor]:
        return self._skeleton.state_dict()

    @cached_property
    def _plain_keys(self) -> dict[str, str]:
        """Each key whose tensor the files hold as it is, with its name there."""
        keys = {id(x): key for key, x in self._meta_state.items()}
        converted = self.convert(self._meta_state)
        return {keys[id(x)]: key for key, x in converted.items() if id(x) in keys}

    def _reverted(self, tensors: dict[str, Tensor], stacked: bool) -> dict[str, Tensor]:
        return compat.as_in_checkpoint(self._skeleton, tensors, self._model, only_rename=stacked)

    @cached_property
    def _prefixed(self) -> Callable[[str], str]:
        """transformers also adds or drops the base model's prefix, and keeps no record of that."""
        return self._closest_naming[0] if self.inherits else lambda key: key

    @cached_property
    def _closest_naming(self) -> tuple[Callable[[str], str], float]:
        """The naming under which the source has most of the model's tensors, and their share."""
        prefix = f"{self._model.base_model_prefix}."
        ways: list[Callable[[str], str]] = [
            lambda key: key,
            lambda key: prefix + key,
            lambda key: key.removeprefix(prefix),
        ]
        keys = self._reverted(self._meta_state, True)
        stored = self.source.dtypes if self.source is not None else {}
        shares = [(way, sum(way(key) in stored for key in keys) / len(keys)) for way in ways]
        return max(shares, key=lambda pair: pair[1])

    def _is_the_source(self, cls: type) -> bool:
        source = self.source.config if self.source is not None else None
        is_its_class = cls.__name__ in (getattr(source, "architectures", None) or ())
        return is_its_class and self._has_the_layers_of(source)

    def _whole_class(self, source: Any) -> type | None:
        """The source's class, if the model is the language model within it."""
        import transformers

        is_part = type(getattr(source, "text_config", None)) is type(self._model.config)
        if not (
            is_part and self._model.can_generate() and self._has_the_layers_of(source.text_config)
        ):
            return None
        # The weights may be pickled, or have come from a subfolder or a variant.
        if self._closest_naming[1] < 0.5:
            warnings.warn(
                f"{self._model.name_or_path} does not hold this model in model.safetensors or its "
                "shards, so the export has only the language model",
                stacklevel=2,
            )
            return None
        return getattr(transformers, (source.architectures or [""])[0], None)

    def _has_the_layers_of(self, config: Any) -> bool:
        """Layers that were dropped or replaced on purpose must not come back."""
        with torch.device("meta"):
            original = type(self._skeleton)(copy.deepcopy(config))
        return original.state_dict().keys() <= self.expected_keys


def has_own_head(model: Any) -> bool:
    """Whether the model has a head whose weight is not the embedding's, despite any config."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    return sum(x is head for _, x in model.named_parameters(remove_duplicate=False)) == 1


def _can_untie(config: Any) -> bool:
    config = copy.deepcopy(config)
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return not type(config).from_dict(config.to_dict()).tie_word_embeddings


def _owner(key: str) -> str:
    """The layer that holds a tensor. All of a layer's experts count as one, stacked or not."""
    return re.sub(r"\.experts\.\d+\..*", ".experts", key.rpartition(".")[0])
