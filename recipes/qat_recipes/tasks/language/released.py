"""The settings that a quantized checkpoint gives a run, where the user gives none."""

import dataclasses
import glob
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import qat
from qat.exporting import dequantize, spec_for_runtime
from qat.rules import rules_to_dict
from qat_recipes.tasks.language import loading
from qat_recipes.tasks.language.task import TINY, LanguageTask, Pretrain
from qat_recipes.tasks.registry import task_class
from qat_recipes.tasks.settings import Settings

# The last part of the name of each layer that `prepare` adds.
_KV_CACHE, _ATTENTION = "qat_kv_cache", "qat_attention"


def starts_quantized(settings: Settings) -> bool:
    """Whether the run's language model comes from a quantized checkpoint."""
    task, name = task_class(settings.recipe), settings.model
    if not name or not issubclass(task, LanguageTask) or issubclass(task, Pretrain):
        return False
    return (name.strip().lower() != TINY or Path(name).is_dir()) and loading.is_quantized(name)


def as_checkpoint_says(settings: Settings, given: Collection[str]) -> Settings:
    """The settings with the checkpoint's casts, but for those that the user has `given`."""
    # These would move the weights off the values that they were rounded to.
    off = {"smoothing": 0.0, "gptq_tokens": 0}
    found: dict[str, Any] = {name: x for name, x in off.items() if hasattr(settings, name)}
    if "spec" not in given:
        found |= _casts(settings)
    changes = {name: value for name, value in found.items() if name == "rules" or name not in given}
    return dataclasses.replace(settings, **changes)


def _casts(settings: Settings) -> dict[str, Any]:
    name, runtime = settings.required("model"), settings.runtime
    model = dequantize(name, loading.auto_class(loading.load_architecture(name)), weights=False)
    if not hasattr(model.config, "qat"):
        raise ValueError(f"no spec quantizes as {name} does, so give --spec")
    specs = {
        layer: spec_for_runtime(x.spec, runtime) if runtime else x.spec
        for layer, x in qat.quantized_layers(qat.prepare(model)).items()
    }
    added = {
        layer.rpartition(".")[2]: specs.pop(layer)
        for layer in list(specs)
        if layer.endswith((_KV_CACHE, _ATTENTION))
    }
    usual = next((spec for spec, _ in Counter(specs.values()).most_common(1)), None)
    by_default = qat.quantized_layers(qat.prepare(model, usual)) if usual else {}
    exceptions = {
        glob.escape(layer): specs.get(layer)
        for layer in by_default | specs
        if specs.get(layer) != (usual if layer in by_default else None)
    }
    own = Settings.quantization(settings)[1]  # the user's rules come first
    rules = own | {pattern: spec for pattern, spec in exceptions.items() if pattern not in own}
    return {
        "spec": usual and usual.to_dict(),
        "rules": rules_to_dict(rules),
        "kv_cache": "fp8" if _KV_CACHE in added else None,
        "attention": added[_ATTENTION].to_dict() if _ATTENTION in added else None,
    }
