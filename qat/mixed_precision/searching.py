"""`search`: choose formats by their estimates, then keep what measures best."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

from torch import nn

from qat.exporting import format_for
from qat.mixed_precision import assignment
from qat.mixed_precision.groups import groups_of, served_rule
from qat.mixed_precision.objective import Objective, TaskLoss
from qat.mixed_precision.trials import SearchResult, Trials
from qat.model.snapshot import borrowed
from qat.rules import RulesLike, as_rules
from qat.spec import SpecLike
from qat_kernels.checks import number

FORMATS = ("mxfp4", "nvfp4", "mxfp8")


@overload
def search(
    model: nn.Module, batches: Iterable[Any], forward: Any = None, *, bits: float, **options: Any
) -> SearchResult: ...
@overload
def search(
    model: nn.Module,
    batches: Iterable[Any],
    forward: Any = None,
    *,
    bits: Sequence[float],
    **options: Any,
) -> list[SearchResult]: ...
def search(  # type: ignore[misc]
    model: nn.Module,
    batches: Iterable[Any],
    forward: Callable[[Any], object] | None = None,
    *,
    bits: float | Sequence[float],
    formats: Sequence[SpecLike] = FORMATS,
    rules: RulesLike = None,
    loss: str | None = None,
    task_loss: TaskLoss | None = None,
    runtime: str | None = None,
    export_format: str | None = None,
    seed: int = 0,
) -> SearchResult | list[SearchResult]:
    """Choose a format for each layer, within a budget of average weight bits.

    It estimates each layer's loss in each format, as `sensitivity` does. From the smallest
    assignment it keeps taking the upgrade that saves most loss for each bit. It then measures that
    assignment, and each single format that fits. The best single format is returned unless it is
    beaten by more than one standard error over the batches. Layers that runtimes fuse share a
    format. The model is left as it was, also after an error; any casts that it has are not used.

    Args:
        model: Any module, with no adapters.
        batches: As in `sensitivity`. Keep them apart from the data that you report on.
        forward: As in `sensitivity`.
        bits: The budget, or several, which share their passes. The scales of blocks count, and a
            tensor's one scale does not. Float counts as 16.
        formats: The presets or specs to choose among. Float is always a choice.
        rules: Layers that these match keep them, and do not count in the budget.
        loss: As in `sensitivity`.
        task_loss: As in `sensitivity`.
        runtime: As in `qat.export`. The formats take its scale rules.
        export_format: The `format` of `qat.export`. With its default, a layer of a Hugging Face
            model is offered only what compressed-tensors can hold; "packed" holds anything.
        seed: As in `sensitivity`.

    Returns:
        The result, or a list with one for each budget.

    Raises:
        ValueError: An argument is wrong, a budget is too small for the formats, or as in
            `sensitivity`.
        TypeError: An argument, or what one returns, has the wrong type.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 8))
        >>> found = qat.mixed_precision.search(model, [torch.randn(256, 64)], bits=5, loss="kl")
        >>> found.rules, list(found.singles)
        ({'0': 'nvfp4', '1': 'mxfp8'}, ['mxfp4', 'nvfp4'])
        >>> model = qat.prepare(model, rules=found.rules)
    """
    budgets = [number("bits", x, 0) for x in (bits if isinstance(bits, Iterable) else [bits])]
    if isinstance(formats, str) or not isinstance(formats, Sequence):
        raise TypeError(f"formats must be a list of presets or specs; got {formats!r}")
    if not (budgets and formats):
        raise ValueError("neither bits nor formats may be empty")
    names = {served_rule(x, runtime): x for x in formats}
    given, export_format = as_rules(rules), format_for(export_format, runtime)
    objective = Objective(model, batches, forward, loss, task_loss, seed)
    with borrowed(model):
        groups = groups_of(model, list(names), given, export_format)
        assignment.smallest_choice(groups, min(budgets))
        trials = Trials(objective, groups, given)
        for rule, name in names.items():
            trials.try_format(name if isinstance(name, str) else str(rule), rule, max(budgets))
        for budget in budgets:
            trials.try_choice(assignment.best_choice(groups, budget))
    results = [trials.best_within(budget) for budget in budgets]
    return results if isinstance(bits, Iterable) else results[0]
