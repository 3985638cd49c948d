"""The part of an export's README that says how to serve it, and what each runtime will do."""

from qat.exporting.compressed_tensors.plan import Plan
from qat.exporting.compressed_tensors.schemes import Scheme
from qat.exporting.runtimes import VERSIONS

_LOADING = """\
```python
model = transformers.{cls}.from_pretrained("FOLDER")  # needs compressed-tensors
```
"""


def serving(plan: Plan, stored: dict[str, Scheme]) -> str:
    """Markdown, for a folder that holds each layer in the scheme that `stored` gives it."""
    parts = [_section(plan, runtime) for runtime in VERSIONS]
    if recoded := {
        stored[name].weight for name, x in plan.targets.items() if stored[name] != x.scheme
    }:
        parts.append(
            f"MXFP4 weights with float inputs are stored as {' and '.join(sorted(recoded))}, with "
            "the same values, since vLLM would cast the inputs of an MXFP4 layer.\n"
        )
    return "\n".join(parts)


def _section(plan: Plan, runtime: str) -> str:
    title = f"### {VERSIONS[runtime]}\n\n"
    rows = {(what, row) for _, what, row in plan.verdicts[runtime]}
    facts = "".join(sorted(f"- For {what}, it {row.does}.\n" for what, row in rows))
    outcomes = {row.outcome for _, row in rows}
    if "changed" in outcomes:
        return f"{title}**Do not use it: it loads this folder as another model.**\n\n{facts}"
    if "fails" in outcomes:
        return f"{title}It fails to load this folder.\n\n{facts}"
    if plan.runtime not in (None, runtime):
        return f"{title}This export was checked for {VERSIONS[str(plan.runtime)]} alone.\n"
    if runtime == "transformers":
        cls = next(iter(plan.checkpoint.classes)).__name__
        return f"{title}{_LOADING.format(cls=cls)}\n{facts}"
    variables = sorted({row.variable for _, row in rows} - {""})
    flags = sorted({row.flag for _, row in rows} - {""})
    command = " ".join([*variables, "vllm serve FOLDER", *flags])
    return f"{title}If it has this architecture:\n\n```sh\n{command}\n```\n\n{facts}"
