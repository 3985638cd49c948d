"""The methods of transformers and PEFT that must know of quantization: saving, resizing, adapters.

Neither library has a hook for these, and a `Trainer` calls them itself, so they are wrapped in
their classes. For a model that is not prepared and has no record, each does what it always did.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any

from qat._utils import compat
from qat._utils.imports import after_import
from qat.layers.base import QuantLayer, quantized_layers
from qat.model import adapters, bypass_guard, families
from qat.model.registry import FLOAT_REASON
from qat.model.saved import KEY, Record, records_by_config

_HUB_OPTIONS = ("subfolder", "revision", "token", "cache_dir", "local_files_only")


def install() -> None:
    """Wrap each library's methods once it is imported."""
    after_import("transformers.modeling_utils", lambda module: _wrap_model(module.PreTrainedModel))
    after_import("peft.peft_model", lambda module: _wrap_model(module.PeftModel))
    after_import(
        "peft.tuners.tuners_utils",
        lambda module: _wrap(module.BaseTuner, "inject_adapter", _inject_adapter),
    )


def _wrap_model(cls: type) -> None:
    _wrap(cls, "save_pretrained", _save_pretrained)
    _wrap(cls, "load_adapter", _load_adapter)
    _wrap(cls, "set_adapter", _set_adapter)
    _wrap(cls, "resize_token_embeddings", _resize_token_embeddings)
    _wrap(cls, compat.RESIZED_HEAD, _resized_head)


def _wrap(cls: type, name: str, around: Callable[..., Any]) -> None:
    if (original := getattr(cls, name, None)) is None:  # a release that is too old, or PEFT's
        return

    @wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(original, self, *args, **kwargs)

    setattr(cls, name, method)


def _inject_adapter(inject: Any, tuner: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    result = inject(tuner, model, *args, **kwargs)
    adapters.link_new(model)
    # PEFT calls the model's `forward` itself, so the model's own hooks do not run.
    if quantized_layers(model):
        bypass_guard.arm_one(tuner)
    return result


def _resize_token_embeddings(resize: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A weight that is cast already is not cast again, so new rows of it would stay in float."""
    precast = [x for x in quantized_layers(model).values() if x.quantizers.weights_are_precast]
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if precast else ():
        if layer in precast:
            given = inspect.signature(resize).bind(model, *args, **kwargs).arguments
            rows = given.get("new_num_tokens") or len(layer.weight)
            if rows + -rows % (given.get("pad_to_multiple_of") or 1) > len(layer.weight):
                raise ValueError(
                    "cannot add tokens to an embedding or a head that was loaded cast; call "
                    "qat.restore first, and qat.prepare afterwards"
                )
    return resize(model, *args, **kwargs)


def _resized_head(resize: Any, model: Any, old_lm_head: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers makes a plain Linear. A converted head stays, and takes its parameters."""
    old, new = old_lm_head, resize(model, old_lm_head, *args, **kwargs)
    if not isinstance(old, QuantLayer):
        if FLOAT_REASON in vars(old):
            vars(new)[FLOAT_REASON] = vars(old)[FLOAT_REASON]
        return new
    for name, parameter in new.named_parameters(recurse=False):
        setattr(old, name, parameter.requires_grad_(getattr(old, name).requires_grad))
    old.in_features, old.out_features = new.in_features, new.out_features
    return old


def _save_pretrained(save: Any, model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        current = None
        if (pretrained := _prepared(model)) is not None:
            records = records_by_config(pretrained)
            current = records[0][1]
            for config, record in records:
                stack.enter_context(_setting(config, KEY, record))
            if model is pretrained and re.fullmatch(r"checkpoint-\d+", Path(save_directory).name):
                # `Trainer` resumes without undoing the renaming of keys, and drops those weights.
                kwargs.setdefault("save_original_format", False)
        for config in getattr(model, "peft_config", {}).values():
            if (own := _notes(config).get(KEY, current)) is not None:
                writer = partial(_save_adapter_config, config, own)
                stack.enter_context(_setting(config, "save_pretrained", writer))
        return save(model, save_directory, *args, **kwargs)


def _save_adapter_config(
    config: Any, record: dict[str, Any], folder: Any, auto_mapping_dict: Any = None, **kwargs: Any
) -> None:
    notes = (auto_mapping_dict or _notes(config)) | {KEY: record}
    type(config).save_pretrained(config, folder, auto_mapping_dict=notes, **kwargs)


def _load_adapter(load: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    result = load(model, *args, **kwargs)
    given = inspect.signature(load).bind(model, *args, **kwargs).arguments
    config = model.peft_config.get(given.get("adapter_name") or "default")
    if not any(config is active for active in families.active_adapter_configs(model)):
        return result
    source = given.get("model_id") or given.get("peft_model_id")
    if KEY not in _notes(config) and source is not None and _prepared(model) is not None:
        # Into an adapter that exists, as on resuming, PEFT loads the weights and not the config.
        options = {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
        config.auto_mapping = type(config).from_pretrained(source, **options).auto_mapping
    _take_record(model, config)
    return result


def _set_adapter(switch: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """An adapter that came with a record brings its amax, and the one before keeps its own."""
    if not any(KEY in _notes(x) for x in getattr(model, "peft_config", {}).values()):
        return switch(model, *args, **kwargs)
    before = families.active_adapter_configs(model)
    result = switch(model, *args, **kwargs)
    config = next(iter(families.active_adapter_configs(model)), None)
    if config is not None and KEY in _notes(config):
        if (pretrained := _prepared(model)) is not None:
            for replaced in (x for x in before if x is not config):
                replaced.auto_mapping = _notes(replaced) | {KEY: Record.of(pretrained).to_dict()}
        _take_record(model, config)
    return result


def _take_record(model: Any, config: Any) -> None:
    """Give the model any record of the adapter that is now on."""
    if KEY not in _notes(config):
        return
    if (pretrained := _prepared(model)) is not None:
        Record.from_dict(config.auto_mapping.pop(KEY)).fill(pretrained)
        return
    for pretrained in families.outermost_pretrained(model):
        vars(pretrained.config)[KEY] = config.auto_mapping[KEY]  # this outlasts a merge


def _notes(adapter_config: Any) -> dict[str, Any]:
    """`auto_mapping` is the one field of an adapter's config that PEFT keeps whatever it holds."""
    return adapter_config.auto_mapping or {}


def _prepared(model: Any) -> Any:
    """The transformers model that `model` is or holds, if any of its layers is converted."""
    return next(filter(quantized_layers, families.outermost_pretrained(model)), None)


@contextmanager
def _setting(holder: object, name: str, value: object) -> Iterator[None]:
    vars(holder)[name] = value
    try:
        yield
    finally:
        vars(holder).pop(name, None)
