"""What each layer casts, and why each other weight stays in float."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from torch import nn

from qat.layers.base import QuantLayer, check_model
from qat.model.registry import FLOAT_REASON, replacement_for, why_unsupported
from qat.spec import Spec


class Row(NamedTuple):
    """One module. A converted layer has a `spec`, and any other has a `reason`."""

    name: str
    type: str
    parameters: int
    has_matrix: bool
    spec: Spec | None
    reason: str | None


class Summary(str):
    """A table to print, with the same facts in `rows`."""

    rows: tuple[Row, ...]

    @classmethod
    def of(cls, rows: Sequence[Row], footer: str) -> Self:
        cells = [("layer", "type", "parameters", "casts")]
        for row in rows:
            casts = f"float: {row.reason}" if row.reason else str(row.spec)
            cells.append((row.name or "(model)", row.type, f"{row.parameters:,}", casts))
        name, kind, count = (max(len(line[column]) for line in cells) for column in range(3))
        lines = [f"{a:{name}}  {b:{kind}}  {c:>{count}}  {d}" for a, b, c, d in cells]
        summary = cls("\n".join([*lines, "", footer]))
        summary.rows = tuple(rows)
        return summary

    def __repr__(self) -> str:
        return str(self)


def summary(model: nn.Module) -> Summary:
    """List each converted layer's casts, and every weight left in float with the reason.

    Args:
        model: Any module.

    Returns:
        A table to print. Its `rows` hold the same facts: `name`, `type`, `parameters`, and
        either a `spec` or the `reason` that the layer is in float.

    Raises:
        TypeError: `model` is not a module.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 8))
        >>> qat.summary(qat.prepare(model, "mxfp4", {"1": None}))
        layer  type         parameters  casts
        0      QuantLinear       1,056  input=mxfp4, weight=mxfp4
        1      Linear              264  float: rule '1'
        <BLANKLINE>
        1 of 2 layers are quantized; 1,024 of 1,320 parameters are cast
    """
    check_model(model)
    rows, cast_weights = [], set()
    for name, module in model.named_modules():
        weights = own_weights(module)
        if "parametrizations" in name.split(".") or not (weights or isinstance(module, QuantLayer)):
            continue
        spec = module.spec if isinstance(module, QuantLayer) else None
        size = sum(_size(weight) for weight in weights)
        has_matrix = any(weight.dim() > 1 for weight in weights)
        rows.append(Row(name, type(module).__name__, size, has_matrix, spec, float_reason(module)))
        if isinstance(module, QuantLayer) and module.quantizing and module.spec.weight is not None:
            cast_weights |= {weight for weight in weights if weight.dim() > 1}

    converted = sum(row.reason is None for row in rows)
    cast, total = (sum(map(_size, weights)) for weights in (cast_weights, model.parameters()))
    return Summary.of(
        rows,
        f"{converted} of {len(rows)} layers are quantized; "
        f"{cast:,} of {total:,} parameters are cast",
    )


def float_reason(module: nn.Module) -> str | None:
    """Why a module's own weights are used in float, or None if it quantizes."""
    if isinstance(module, QuantLayer):
        if module.quantizing:
            return None
        return vars(module).get(
            FLOAT_REASON, "its spec casts nothing" if module.enabled else "disabled"
        )
    if FLOAT_REASON in vars(module):
        return vars(module)[FLOAT_REASON]
    return why_unsupported(module) if replacement_for(module) is None else "not converted"


def own_weights(module: nn.Module) -> list[nn.Parameter]:
    """Find a module's own parameters.

    Args:
        module: Any module.

    Returns:
        Its parameters, with those that a parametrization has moved into a child.
    """
    moved = getattr(module, "parametrizations", None)
    return [*module.parameters(recurse=False), *(() if moved is None else moved.parameters())]


def _size(weight: nn.Parameter) -> int:
    return 0 if nn.parameter.is_lazy(weight) else weight.numel()
