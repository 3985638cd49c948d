"""Trying specs on a model that the user's own code refers to, so that a copy will not do."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from qat.layers.base import check_model
from qat.model.prepare import restore

# What a module keeps its parameters, buffers, children and hooks in.
_TABLES = (dict, OrderedDict, set)


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """The model is in float within the block, and may be prepared and calibrated there.

    Afterwards it has the very classes, quantizers, buffers and hooks that it had. No tensor is
    copied, so its weights must not be changed.
    """
    check_model(model)
    classes = {module: type(module) for module in model.modules()}
    tables: list[Any] = [vars(x) for module in classes for x in (module, *_configs(module))]
    tables += [x for table in tables for x in table.values() if type(x) in _TABLES]
    contents = [table.copy() for table in tables]
    try:
        restore(model)  # or else a new spec would take over a stored amax, and write to it
        yield
    finally:
        for table, earlier in zip(tables, contents, strict=True):
            table.clear()
            table.update(earlier)
        for module, cls in classes.items():
            module.__class__ = cls


def _configs(module: nn.Module) -> list[Any]:
    """That of a Hugging Face model, and those within it, which `prepare` writes to."""
    config: Any = vars(module).get("config")
    if not hasattr(config, "sub_configs"):
        return []
    inner = (getattr(config, name, None) for name in config.sub_configs)
    return [config, *filter(None, inner)]
