"""Public names are documented, their examples run, and imports point one way."""

import ast
import doctest
import importlib
import inspect

import api_reference
import docstring_parser
import pytest
import torch

import qat
from support import source_files

PUBLIC = api_reference.public_objects()
MAIN = ["Cast", "Format", "Spec", "fake_quant", "pack", "prepare", "calibrate", "export", "load"]


def undocumented(value, in_full):
    text = inspect.getdoc(value)
    if not text or text.startswith(f"{getattr(value, '__name__', None)}("):
        return ["a docstring"]
    doc = docstring_parser.google.parse(text)
    described = {p.arg_name.lstrip("*") for p in doc.params}
    # A short method may name its arguments in its one sentence.
    missing = [
        p.name
        for p in api_reference.parameters(value)
        if p.name not in described and (in_full or p.name not in text)
    ]
    if in_full and inspect.isfunction(value):
        result = str(value.__annotations__["return"])
        if not (doc.returns or result == "None" or result.endswith("Iterator[None]")):
            missing.append("its result")
        if "raise " in inspect.getsource(value) and not doc.raises:
            missing.append("its errors")
    return missing


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_full_docstring(name):
    value = PUBLIC[name]
    members = api_reference.public_members(value) if inspect.isclass(value) else {}
    missing = {member: undocumented(held, False) for member, held in members.items()}
    missing[name] = undocumented(value, True)
    assert {where: what for where, what in missing.items() if what} == {}


@pytest.mark.parametrize("name", [name for name in PUBLIC if ">>>" in (PUBLIC[name].__doc__ or "")])
def test_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, "qat": qat, "__name__": "example"}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    report = []
    assert not doctest.DocTestRunner().run(example, out=report.append).failed, "".join(report)


def test_the_main_names_have_an_example():
    assert [name for name in MAIN if ">>>" not in getattr(qat, name).__doc__] == []


def test_the_reference_is_up_to_date():
    assert api_reference.PAGE.read_text() == api_reference.page(), "run make docs"


def imports(folder):
    for path in source_files(folder):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from ((node.module, alias.name) for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((alias.name, None) for alias in node.names)


def test_imports_point_one_way():
    for folder, above in (
        ("kernels/qat_kernels", {"qat", "qat_recipes"}),
        ("qat", {"qat_recipes"}),
    ):
        assert not above & {module.split(".")[0] for module, _ in imports(folder)}


def test_the_recipes_use_public_names_only():
    private = [
        (module, name)
        for module, name in imports("recipes/qat_recipes")
        if module.split(".")[0] in ("qat", "qat_kernels")
        and not (
            module in api_reference.MODULES
            and name in (None, *importlib.import_module(module).__all__)
        )
    ]
    assert private == []
