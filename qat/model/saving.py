"""Has transformers and PEFT save a prepared model's record, and load it with an adapter.

Neither library has a hook for this, and a `Trainer` calls these methods itself, so they are
wrapped in their classes. For a model that has nothing quantized, each does what it always did.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from qat.layers.base import quantized_layers
from qat.model import families
from qat.model.saved import KEY, Record

_HUB_OPTIONS = ("subfolder", "revision", "token", "cache_dir", "local_files_only")


def wrap_checkpoint_methods() -> None:
    """Wrap the methods of whichever of the libraries is in use. A second call does nothing."""
    for module, name in (
        ("transformers.modeling_utils", "PreTrainedModel"),
        ("peft.peft_model", "PeftModel"),
    ):
        if (cls := getattr(sys.modules.get(module), name, None)) is not None:
            _wrap(cls, "save_pretrained", _save_pretrained)
            _wrap(cls, "load_adapter", _load_adapter)


def _wrap(cls: type, name: str, around: Callable[..., Any]) -> None:
    original = getattr(cls, name)
    if getattr(original, "qat_around", None) is around:
        return

    @wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(original, self, *args, **kwargs)

    method.qat_around = around  # type: ignore[attr-defined]
    setattr(cls, name, method)


def _save_pretrained(save: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    pretrained = next(iter(families.outermost_pretrained(model)), None)
    if pretrained is None or not quantized_layers(pretrained):
        return save(model, *args, **kwargs)
    record = Record.of(pretrained).to_dict()
    with ExitStack() as stack:
        stack.enter_context(_setting(pretrained.config, KEY, record))
        for config in families.active_adapter_configs(model):
            writer = partial(_save_adapter_config, config, record)
            stack.enter_context(_setting(config, "save_pretrained", writer))
        return save(model, *args, **kwargs)


def _save_adapter_config(
    config: Any, record: dict[str, Any], folder: Any, auto_mapping_dict: Any = None, **kwargs: Any
) -> None:
    """`auto_mapping` is the one field of an adapter's config that PEFT keeps whatever it holds."""
    notes = (auto_mapping_dict or config.auto_mapping or {}) | {KEY: record}
    type(config).save_pretrained(config, folder, auto_mapping_dict=notes, **kwargs)


def _load_adapter(load: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    result = load(model, *args, **kwargs)
    pretrained = next(iter(families.outermost_pretrained(model)), None)
    if pretrained is None:
        return result
    given = inspect.signature(load).bind(model, *args, **kwargs).arguments
    config = model.peft_config.get(given.get("adapter_name") or "default")
    if not any(config is active for active in families.active_adapter_configs(model)):
        return result
    record = (config.auto_mapping or {}).pop(KEY, None)
    if not quantized_layers(pretrained):
        if record is not None:  # the model's own config outlasts `merge_and_unload`
            vars(pretrained.config)[KEY] = record
        return result
    source = given.get("model_id") or given.get("peft_model_id")
    if record is None and source is not None:
        # Into an adapter that exists, as on resuming, PEFT loads the weights and not the config.
        options = {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
        record = (type(config).from_pretrained(source, **options).auto_mapping or {}).get(KEY)
    if record is not None:
        Record.from_dict(record).fill(pretrained)
    return result


@contextmanager
def _setting(holder: object, name: str, value: object) -> Iterator[None]:
    vars(holder)[name] = value
    try:
        yield
    finally:
        vars(holder).pop(name, None)
