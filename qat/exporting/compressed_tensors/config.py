"""The `quantization_config`: which layers have which scheme, in the names of every runtime."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from qat.exporting import rotation
from qat.exporting.compressed_tensors.plan import Plan
from qat.exporting.compressed_tensors.schemes import Scheme
from qat.exporting.runtimes import VLLM_OWN_NAMES, VLLM_SPELLINGS

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
# transformers decodes experts by some group even if they are in float, which only FP8's leaves as
# they are. So such a model has an FP8 group whose pattern names experts, and matches no layer.
_NO_EXPERTS = "re:^float_experts$"


def quantization_config(
    plan: Plan, schemes: dict[str, Scheme], tensors: dict[str, Tensor]
) -> dict[str, Any]:
    """The config for layers that are stored in `schemes`, in files that hold `tensors`."""
    members: dict[str, list[str]] = defaultdict(list)
    # transformers decodes experts by the first group that has a pattern for some.
    for name in sorted(schemes, key=lambda name: plan.targets[name].kind != "experts"):
        members[json.dumps(schemes[name].group)].append(name)
    groups = [
        {"targets": _targets(plan, names), **json.loads(group)} for group, names in members.items()
    ]
    ignored = _ignored(plan, tensors)
    # A class as the target fits any runtime's names, but it takes for quantized each float layer
    # that a runtime calls otherwise than `ignore` does.
    if len(groups) == 1 and _is_plain(plan, tensors):
        head = plan.model.get_output_embeddings()
        named = [name for name, target in plan.targets.items() if target.layer is head]
        groups[0]["targets"] = ["Linear", *_targets(plan, named)]
    elif plan.model.config.model_type in VLLM_OWN_NAMES and plan.runtime != "transformers":
        raise ValueError(
            f"vLLM does not find the layers of {type(plan.model).__name__} by name, so it would "
            "misread a mix; give all its blocks one spec, or pass runtime='transformers'"
        )
    formats = {group["format"] for group in groups} or {"dense"}
    if _has_only_float_experts(plan, tensors):
        groups.insert(0, {"targets": [_NO_EXPERTS], **Scheme("fp8_row", "float").group})
    cache = Scheme("fp8_tensor", "fp8_static").group["input_activations"]
    config = {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": ignored,
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "kv_cache_scheme": cache if plan.cached else None,
    }
    if rotated := [name for name, target in plan.targets.items() if target.is_rotated]:
        config["transform_config"] = rotation.transform_config(_targets(plan, rotated))
    return config


def _targets(plan: Plan, names: list[str]) -> list[str]:
    """Each layer under the model's name for it and the files', which vLLM translates."""
    exact, varying, stacks = [], [], []
    for name in names:
        target = plan.targets[name]
        stored = next(iter(target.names.values()))[0]
        varying += [stored.replace(*pair) for pair in VLLM_SPELLINGS.items() if pair[0] in stored]
        if target.kind == "experts":
            stacks += [stored.rsplit(".", 2)[0], name]
        elif "." not in name and plan.checkpoint.config.sub_configs:
            exact.append(f"re:(.*\\.)?{name}$")  # vLLM translates only names that have a dot
        elif stored == name:
            exact.append(name)
        else:
            varying += [stored, name]
    # transformers warns of each target that matches nothing, so those are few.
    return [*_patterns(stacks, r"\..*"), *exact, *_patterns(varying, "$")]


def _patterns(names: Iterable[str], end: str) -> list[str]:
    """Regular expressions for just these names: one for all that differ only in a layer number."""
    numbers: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in dict.fromkeys(names):
        numbers[tuple(_NUMBER.split(name, maxsplit=1))] += _NUMBER.findall(name)[:1]
    return [
        "re:" + f"({'|'.join(each)})".join(map(re.escape, parts)) + end
        for parts, each in numbers.items()
    ]


def _float_matrices(plan: Plan, tensors: dict[str, Tensor]) -> list[str]:
    """The files' name for each layer whose matrices are stored in float."""
    quantized = {name for x in plan.targets.values() for each in x.names.values() for name in each}
    layers = (key.rpartition(".")[0] for key, x in tensors.items() if x.dim() > 1)
    return [name for name in dict.fromkeys(layers) if name and name not in quantized]


def _ignored(plan: Plan, tensors: dict[str, Tensor]) -> list[str]:
    linears = [
        name
        for name, module in plan.model.named_modules()
        if isinstance(module, nn.Linear) and name not in plan.targets
    ]
    stored = _float_matrices(plan, tensors)
    # vLLM looks a stack up under the names of its first expert's layers.
    stacks = [found[0] for name in stored if (found := re.match(r".*\.experts(?=\.\d|$)", name))]
    others = [name for name in stored if not name.startswith(tuple(stacks))]
    return [*dict.fromkeys([*linears, *others]), *_patterns(stacks, r"(\..*)?$")]


def _has_only_float_experts(plan: Plan, tensors: dict[str, Tensor]) -> bool:
    has_experts = any(".experts.0." in key for key in tensors)
    return has_experts and not any(x.kind == "experts" for x in plan.targets.values())


def _is_plain(plan: Plan, tensors: dict[str, Tensor]) -> bool:
    """Whether no block has a matrix in float, as only embeddings, heads and the like do."""
    return not any(map(_NUMBER.search, _float_matrices(plan, tensors)))
