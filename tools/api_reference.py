"""Write docs/api.md from the docstrings of the public names. `make docs` runs this."""

import importlib
import inspect
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import docstring_parser

PAGE = Path(__file__).parents[1] / "docs/api.md"
# A name is public if it is in the `__all__` of one of these.
MODULES = (
    *("qat", "qat.layers", "qat.lightning", "qat.transformers", "qat.metrics", "qat.wire"),
    *("qat.distillation", "qat.distributed", "qat.mixed_precision", "qat.transforms"),
    *("qat.testing", "qat.exporting", "qat.model", "qat.spec", "qat.rules", "qat.utils"),
    *("qat_recipes.tasks", "qat_recipes.ablation"),
)
_HEADER = """# API reference

Generated from the docstrings by `make docs`.
The examples assume `import torch, qat`, and run as tests.
"""


def public_objects() -> dict[str, Any]:
    """Each public class and function, under the first name that it has."""
    found: dict[Any, str] = {}
    for path in MODULES:
        module = importlib.import_module(path)
        for name in module.__all__:
            value = getattr(module, name)
            is_ours = getattr(value, "__module__", "").startswith("qat")
            if is_ours and (inspect.isclass(value) or inspect.isfunction(value)):
                found.setdefault(value, f"{path}.{name}")
    return {name: value for value, name in found.items()}


def public_members(cls: type) -> dict[str, Any]:
    """The methods and properties that a class adds, and does not merely override."""
    members = {}
    for name, member in vars(cls).items():
        overrides = any(hasattr(base, name) for base in cls.__bases__)
        if name.startswith("_") or (overrides and not getattr(member, "__doc__", None)):
            continue
        if isinstance(member, property | cached_property) or inspect.isroutine(member):
            members[name] = getattr(cls, name)
    return members


def parameters(value: Any) -> list[inspect.Parameter]:
    """The parameters of a function, or of a class's constructor, less `self`."""
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
        return []
    return [p for p in inspect.signature(value).parameters.values() if p.name != "self"]


def page() -> str:
    """The whole reference, as Markdown."""
    blocks, module = [_HEADER.rstrip()], None
    for name, value in public_objects().items():
        if name.rpartition(".")[0] != module:
            module = name.rpartition(".")[0]
            blocks += [f"## {module}", inspect.getdoc(importlib.import_module(module)) or ""]
        blocks += [f"### {name}", *_entry(name, value)]
        for member, held in public_members(value).items() if inspect.isclass(value) else ():
            short = f"{value.__name__}.{member}"
            blocks += [f"#### {short}", *_entry(short, held)]
    return "\n\n".join(blocks) + "\n"


def _entry(name: str, value: Any) -> Iterator[str]:
    if callable(value):
        plain = [p.replace(annotation=p.empty, default=_default(p)) for p in parameters(value)]
        yield f"`{name}{inspect.Signature(plain)}`"
    doc = docstring_parser.google.parse(inspect.getdoc(value))
    yield from filter(None, [doc.short_description, doc.long_description])
    for kind, heading in (("param", "argument"), ("attribute", "attribute")):
        if rows := [p for p in doc.params if p.args[0] == kind]:
            cells = [f"| `{p.arg_name}` | {_one_line(p.description)} |" for p in rows]
            yield "\n".join([f"| {heading} | |", "|---|---|", *cells])
    if doc.returns:
        verb = "Yields" if doc.returns.is_generator else "Returns"
        yield f"**{verb}:** {_one_line(doc.returns.description)}"
    yield from (f"**Raises {e.type_name}:** {_one_line(e.description)}" for e in doc.raises)
    yield from (f"```pycon\n{example.description}\n```" for example in doc.examples)


def _default(parameter: inspect.Parameter) -> Any:
    """A default with a long or changing repr is shown as an ellipsis."""
    default = parameter.default
    return default if default is parameter.empty or len(repr(default)) < 24 else _Ellipsis()


class _Ellipsis:
    def __repr__(self) -> str:
        return "..."


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split()).replace("|", r"\|")


if __name__ == "__main__":
    PAGE.write_text(page())
