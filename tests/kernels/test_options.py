"""Building casts and specs, in Python and from files, and the errors on the way."""

import copy
import dataclasses
import json
import pickle
import random

import pytest
import torch
import yaml

import qat
from qat import Cast, Format, Spec
from qat.spec import SPEC_PRESETS
from support.cases import draw_cast


def test_presets():
    assert Cast.preset(" MXFP4 ") == Cast("E2M1", 32, "e8m0", "even")
    assert Cast.preset("mxfp8", scale_rounding="floor") == Cast("e4m3fn", 32, "e8m0", "floor")
    assert Spec.preset("mxfp6") == Spec("mxfp6", "mxfp6")
    assert Spec.preset("nvfp4") == Spec(Cast.preset("nvfp4", amax="running"), "nvfp4")
    assert Spec.preset("fp8_block").weight == Cast("e4m3fn", (128, 128))
    assert {c.rounding for c in Spec.preset("fp8_pretrain", rounding="up").casts.values()} == {"up"}


def test_an_override_drops_only_inherited_fields_that_lose_their_effect():
    assert Cast.preset("mxfp4", scale="fp32") == Cast("e2m1", 32)
    assert Cast.preset("mxfp4", block=None) == Cast("e2m1")
    assert Spec.preset("fp8", block="row") == Spec.preset("fp8_row")
    with pytest.raises(ValueError, match="scale_rounding='ceil' has no effect"):
        Cast.preset("mxfp4", scale="fp32", scale_rounding="ceil")


def test_records_are_frozen_hashable_and_survive_plain_values():
    draws = random.Random(0)
    specs = [*SPEC_PRESETS.values(), Spec(grad_output="float", compute_dtype="bf16")]
    for spec in specs + [
        Spec(draw_cast(draws), draw_cast(draws), draw_cast(draws)) for _ in range(100)
    ]:
        assert Spec.from_dict(json.loads(json.dumps(spec.to_dict()))) == spec
        assert Spec.from_dict(yaml.safe_load(yaml.safe_dump(spec.to_dict()))) == spec
        assert len({spec, copy.deepcopy(spec), pickle.loads(pickle.dumps(spec))}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        Cast("e2m1").block = 3
    assert dataclasses.replace(Cast("e2m1"), block=3) == Cast("e2m1", 3)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Cast("e4m3"), ValueError, "format must be one of e4m3fn, .*got 'e4m3'"),
        (lambda: Cast(8), TypeError, "format must be one of"),
        (lambda: Cast("e2m1", 0), ValueError, "block must be an integer of at least 1; got 0"),
        (lambda: Cast("e2m1", True), TypeError, "block must be"),
        (lambda: Cast("e2m1", 32.0), TypeError, "block must be an integer"),
        (lambda: Cast("e2m1", (1, 2, 3)), ValueError, "two sides"),
        (lambda: Cast("e2m1", scale="e8m0"), ValueError, "needs a block"),
        (
            lambda: Cast("e2m1", 32, scale_rounding="even"),
            ValueError,
            "no effect with scale='fp32'",
        ),
        (lambda: Cast("e2m1", 16, "e4m3fn", "even"), ValueError, "no effect"),
        (lambda: Cast("e2m1", 32, "e8m0", 1), ValueError, r"\(1, 2\]; got 1"),
        (lambda: Cast("e2m1", rounding="nearest"), ValueError, "nearest_even, nearest_away"),
        (lambda: Cast("e2m1", overflow="nonfinite"), ValueError, "Inf or NaN"),
        (lambda: Cast("e2m1", "row", amax="running"), ValueError, "tensor-level"),
        (lambda: Cast("e2m1", "tensor", amax=float("nan")), ValueError, "positive and finite"),
        (lambda: Cast("e2m1", hadamard=12), ValueError, "hadamard must be"),
        (lambda: Cast.preset("mxfp5"), ValueError, "mxfp4.*got 'mxfp5'"),
        (lambda: Cast.preset("mxfp4", blok=3), ValueError, "block.*got 'blok'"),
        (lambda: Format(8, 7), ValueError, "largest exponent"),
        (lambda: Format(1, 2, specials="ieee"), ValueError, "no normal numbers"),
        (lambda: Format(0, 3, bias=2), ValueError, "integer format"),
        (lambda: Spec(weight="fp9"), ValueError, "weight: .*got 'fp9'"),
        (lambda: Spec(compute_dtype=torch.int8), ValueError, "compute_dtype must be"),
        (lambda: Spec(weight_for_grad_input="fp8"), ValueError, "without grad_output"),
        (lambda: Spec(Cast("e2m1", hadamard=16), "mxfp4"), ValueError, "same hadamard"),
        (lambda: Spec.from_dict({"weights": "fp8"}), ValueError, "got 'weights'"),
        (lambda: Spec.from_dict({"weight": {"block": 3}}), ValueError, "a format or a preset"),
        (
            lambda: qat.fake_quant(torch.ones(3, dtype=torch.int32), "fp8"),
            TypeError,
            "got torch.int32",
        ),
        (lambda: qat.fake_quant([1.0], "fp8"), TypeError, "must be a tensor"),
        (lambda: qat.fake_quant(torch.eye(2).to_sparse(), "fp8"), TypeError, "dense"),
        (lambda: qat.fake_quant(torch.ones(3, 2), "fp8", 2), ValueError, "from -2 to 1; got 2"),
        (lambda: qat.fake_quant(torch.ones(3), "fp8", 0.0), TypeError, "dim"),
        (
            lambda: qat.fake_quant(torch.ones(3), "fp8", backend="cuda"),
            ValueError,
            "reference, cpu, triton",
        ),
        (
            lambda: qat.fake_quant(torch.ones(3), "mxfp4", amax=torch.ones(())),
            ValueError,
            "amax needs",
        ),
        (
            lambda: qat.fake_quant(torch.ones(16), Cast("e2m1", hadamard=16)),
            ValueError,
            "contractions only",
        ),
    ],
)
def test_errors_name_the_field_the_value_and_the_choices(build, error, message):
    with pytest.raises(error, match=message):
        build()


YAML = """# mine
input: {preset: FP8, amax: 1e-4}

Weight:
  format: e2m1
  block: [16, 16]
output: None
"""
JSON = """{
\t"input": {"preset": "fp8", "amax": 1e-4},
\t"weight": {"format": "e2m1", "block": [16, 16]}
}"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("name", "text"), [("spec.yaml", YAML), ("SPEC.JSON", JSON)])
def test_files_as_people_save_them(tmp_path, name, text, newline, encoding):
    (tmp_path / name).write_text(text, encoding, newline=newline)
    assert Spec.load(tmp_path / name) == Spec(Cast.preset("fp8", amax=1e-4), Cast("e2m1", (16, 16)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("weight: [mxfp4", "cannot be read.*line 1"),
        ("weight: mxfp4\nweight: fp8", "'weight' is given 2 times"),
        ("weight: mxfp4\nWEIGHT: fp8", "sets weight twice"),
        ("- mxfp4", "spec must be one of"),
        ("weight: !!python/name:os.system", "cannot be read"),
        ("[" * 5000, "cannot be read"),
        (
            "a0: &a0 [1, 1]\n"
            + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)),
            "aliases",
        ),
        ("#" * 5_000_000, "larger than the limit"),
    ],
    ids=range(9),
)
def test_a_malformed_file_gets_one_line_that_names_it(tmp_path, text, message):
    (tmp_path / "spec.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"spec.yaml.*{message}") as caught:
        Spec.load(tmp_path / "spec.yaml")
    assert "\n" not in str(caught.value)
