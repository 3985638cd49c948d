"""What `qat.export` asks of a format, and what it gives one."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from qat.exporting.state import ModelState
from qat.model import families

# Moves a finished tensor out of memory, and returns it.
Keep = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Request:
    """The arguments of one export.

    Attributes:
        model: The prepared model, without any wrapper.
        runtime: The one runtime that must serve it, or None for any that loads the format.
        given_tokenizer: What the caller passed as the tokenizer.
        example_inputs: The arguments of one call of the model, for formats that store a graph.
    """

    model: nn.Module
    runtime: str | None = None
    given_tokenizer: Any = None
    example_inputs: Any = None

    @cached_property
    def tokenizer(self) -> Any:
        """The caller's tokenizer, or else any that came with the weights."""
        if self.given_tokenizer is not None:
            return self.given_tokenizer
        pretrained = next(iter(families.pretrained_models(self.model)), None)
        if (
            not (pretrained and pretrained.name_or_path)
            or pretrained.main_input_name != "input_ids"
        ):
            return None
        from transformers import AutoTokenizer

        name = pretrained.name_or_path
        with suppress(OSError, ValueError):
            found: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            # With no files, transformers makes one of special tokens, and perhaps a space.
            if len(found.get_vocab().keys() - found.get_added_vocab().keys()) > 1:
                return found
        warnings.warn(f"{name} has no tokenizer to export; pass tokenizer=", stacklevel=2)
        return None

    def save_tokenizer(self, folder: Path) -> None:
        """Write the tokenizer's files, if there is one."""
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)


class Draft(NamedTuple):
    """An export that is gathered, and not yet written.

    Attributes:
        write: Fills an empty folder, once.
        serving: Markdown for the README: how to serve the folder, and what runtimes do with it.
    """

    write: Callable[[Path], None]
    serving: str


class Exporter(NamedTuple):
    """One format.

    Attributes:
        runtimes: The names of those that load it.
        check: Raises ValueError for what the format cannot hold, or a runtime would compute
            differently. It runs before training too, on a model that is on the meta device.
        draft: Takes what `check` returned, and reads the model's weights a layer at a time. All
            that it holds on to goes through `Keep`.
        size: The bytes of the tensors that it would write. It needs no weights, and no tokenizer.
    """

    runtimes: tuple[str, ...]
    check: Callable[[Request], Any]
    draft: Callable[[Request, Any, ModelState, Keep], Draft]
    size: Callable[[Request], int]
