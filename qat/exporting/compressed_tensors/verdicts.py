"""The table of runtimes, applied to one model."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from qat.exporting import runtimes
from qat.exporting.compressed_tensors.checkpoint import has_own_head
from qat.exporting.compressed_tensors.targets import Target, refusal
from qat.exporting.runtimes import Behaviour, Outcome

_LACKING = Behaviour("*", "*", "*", "fails", "does not have this architecture")
_TIED = Behaviour("*", "*", "*", "changed", "takes the embedding for it in this family")


class Verdict(NamedTuple):
    """What one runtime does with one layer.

    Attributes:
        name: The layer's name.
        what: Its casts, in words.
        row: The runtime's behaviour.
    """

    name: str
    what: str
    row: Behaviour


def verdicts_on(
    model: Any, targets: dict[str, Target], cached: list[str], fused: list[list[str]]
) -> dict[str, list[Verdict]]:
    """For each runtime, a verdict on each layer and each cache. The arguments are as in `Plan`."""
    family = model.config.get_text_config().model_type
    vllm = {name: runtimes.behaviour("vllm", x.kind, *x.scheme) for name, x in targets.items()}
    for name, outcome, does in _vllm_exceptions(model, targets, fused):
        vllm[name] = _unless_worse(vllm[name], outcome, does)

    has_encoder = model.config.is_encoder_decoder and family != "whisper"
    if is_lacking := has_encoder or family in runtimes.VLLM_LACKS:
        vllm = dict.fromkeys(vllm, _LACKING)

    kinds = {
        name: "linear" if family in runtimes.UNSTACKED else x.kind for name, x in targets.items()
    }
    own = {
        name: runtimes.behaviour("transformers", kinds[name], *x.scheme)
        for name, x in targets.items()
    }
    experts = [name for name, kind in kinds.items() if kind == "experts"]
    if len({targets[name].scheme.weight for name in experts}) > 1:
        does = "decodes all experts by one scheme, and this model's differ"
        own |= {name: _unless_worse(own[name], "changed", does) for name in experts}

    for name, target in targets.items():
        if target.is_rotated:
            own[name] = runtimes.ROTATIONS["transformers"]
        if target.is_rotated and vllm[name].outcome == "served":
            vllm[name] = _rotated_in_vllm(model, target, vllm[name])

    verdicts = {}
    for runtime, rows in (("vllm", vllm), ("transformers", own)):
        cache = Behaviour("*", "*", "*", "served", runtimes.KV_CACHES[runtime])
        if runtime == "vllm" and (is_lacking or family in runtimes.VLLM_FLOAT_CACHES):
            cache = cache._replace(outcome="fails", does="has no place for this family's scales")
        verdicts[runtime] = [
            *(Verdict(name, targets[name].casts, row) for name, row in rows.items()),
            *(Verdict(name, "an FP8 KV cache", cache) for name in cached),
        ]
    if family in runtimes.VLLM_TIED_HEADS and has_own_head(model):
        verdicts["vllm"].append(Verdict("the head", "a weight apart from the embedding", _TIED))
    return verdicts


def check_verdicts(verdicts: dict[str, list[Verdict]], runtime: str | None) -> None:
    """Raise ValueError unless `runtime` serves the model; with None, unless none spoils it."""
    serving = [
        name for name, each in verdicts.items() if all(x.row.outcome == "served" for x in each)
    ]
    barred: dict[str, tuple[Outcome, ...]]
    if runtime is not None:
        barred = {runtime: ("float_inputs", "changed", "fails")}
    else:
        # vLLM may fail if transformers serves it. The model's own class may never.
        in_vllm: tuple[Outcome, ...] = ("changed",) if serving else ("changed", "fails")
        barred = {"vllm": in_vllm, "transformers": ("changed", "fails")}
    for which, outcomes in barred.items():
        for name, what, row in verdicts[which]:
            if row.outcome in outcomes:
                other = f"pass runtime={serving[0]!r}, or " if serving else ""
                raise refusal(
                    name,
                    f"it has {what}, and {runtimes.VERSIONS[which]} {row.does}; "
                    f"{other}give it another spec or None with a rule",
                )


def _vllm_exceptions(
    model: Any, targets: dict[str, Target], fused: list[list[str]]
) -> Iterator[tuple[str, Outcome, str]]:
    config, family = model.config, model.config.get_text_config().model_type
    followed = {name for group in fused for name in group[:-1]}
    head = model.get_output_embeddings()
    for name, target in targets.items():
        for pattern, row in runtimes.VLLM_LAYERS.items():
            is_named = re.fullmatch(pattern, f"{config.model_type}:{name}")
            if is_named and row.covers(target.kind, *target.scheme):
                yield name, row.outcome, row.does
        if target.layer is head and family not in runtimes.VLLM_CAST_HEADS:
            yield name, "changed", "is not known to load a cast head in this family"
        for rows in [target.rows] if name in followed else _parts(model, name, target):
            if target.cuts_a_block(rows):
                yield (
                    name,
                    "fails",
                    f"holds it in parts, and one of {rows} outputs would cut a block",
                )


def _rotated_in_vllm(model: Any, target: Target, unrotated: Behaviour) -> Behaviour:
    if target.kind == "experts" or target.layer is model.get_output_embeddings():
        return runtimes.ROTATIONS["vllm, experts or head"]
    if target.layer.bias is not None:
        return runtimes.ROTATIONS["vllm, bias"]
    if model.config.model_type not in runtimes.VLLM_ROTATES:
        return runtimes.ROTATIONS["vllm, other family"]
    row = runtimes.ROTATIONS["vllm"]
    return row._replace(does=f"{row.does}; it {unrotated.does}")


def _parts(model: Any, name: str, target: Target) -> list[int]:
    """The outputs of each part but the last, where vLLM divides what is one layer here."""
    parent, _, leaf = name.rpartition(".")
    config, owner = model.config.get_text_config(), model.get_submodule(parent)
    if leaf in ("qkv_proj", "query_key_value") and hasattr(config, "num_attention_heads"):
        heads = config.num_attention_heads
        queries = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        return [queries, (target.rows - queries) // 2]
    if leaf == "gate_up_proj":
        return [target.rows // 2]
    if leaf == "in_proj" and hasattr(owner, "n_groups"):  # Mamba 2
        return [owner.intermediate_size, owner.n_groups * owner.ssm_state_size]
    return []


def _unless_worse(row: Behaviour, outcome: Outcome, does: str) -> Behaviour:
    return row if row.outcome == "changed" else row._replace(outcome=outcome, does=does)
