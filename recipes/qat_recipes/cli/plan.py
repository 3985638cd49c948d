"""A dry run's findings, for the terminal."""

from qat_recipes.cli.tables import print_table
from qat_recipes.planning.machine import USABLE_SHARE
from qat_recipes.planning.memory import PARTS, Estimate
from qat_recipes.planning.plan import Plan
from qat_recipes.run.folder import printable


def print_plan(plan: Plan) -> None:
    """What is cast, the export, the memory at each stage, and what to do about it."""
    machine, export, stages = plan.machine, plan.export, plan.estimate.stages
    print(*map(printable, plan.casts), sep="\n")
    print(f"Export: about {_size(export.size)}, in the format {export.format}")
    if export.note:
        print(f"  note: {printable(export.note)}")
    print(f"\nEstimated memory of each device, with {_devices(plan)}:")
    rows = [
        [part, *(_size(parts[part]) if parts.get(part) else "" for parts in stages.values())]
        for part in PARTS
        if any(parts.get(part, 0) > plan.estimate.peak / 10_000 for parts in stages.values())
    ]
    totals = [_size(sum(parts.values())) for parts in stages.values()]
    print_table(["", *stages], [*rows, ["total", *totals]])
    usable = f"{_size(USABLE_SHARE * machine.device_memory)} ({USABLE_SHARE:.0%})"
    print(f"Peak: {_needs(plan.estimate)}. A device has room for {usable}.")
    if plan.estimate.fits(machine):
        print("It fits.")
    elif plan.advice:
        print(f"It does not fit. Add {'one of these' if plan.advice[1:] else 'this'}:")
    else:
        print("It does not fit, and no flag makes it. Try a shorter input or a smaller model.")
    for advice in plan.advice:
        print(f"  {advice.flags}\n    for {_needs(advice.estimate)}")
    for what in plan.left_out:
        print(f"Left out: {printable(what)}")


def _devices(plan: Plan) -> str:
    machine, setup = plan.machine, plan.setup
    kind = "GPU" if machine.is_gpu else "CPU process"
    nodes = f" on each of {setup.nodes} nodes" if setup.nodes > 1 else ""
    return (
        f"{setup.devices} × {kind} of {_size(machine.device_memory)}{nodes}, in {machine.precision}"
    )


def _needs(estimate: Estimate) -> str:
    host = f", and {_size(estimate.host)} on each host" if estimate.host else ""
    return f"{_size(estimate.peak)} on each device{host}"


def _size(count: float) -> str:
    """With three figures or so."""
    power = min(max(int(count).bit_length() - 1, 10) // 10, 3)
    value = count / 1024**power
    return f"{value:,.{(value < 10) + (value < 100)}f} {'KMG'[power - 1]}iB"
