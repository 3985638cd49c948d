"""ONNX exports, as onnxruntime runs them at its default level of optimization."""

import copy
import math
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.testing import assert_close

import qat
from qat import Cast, Spec
from qat.exporting import check_exportable
from qat.exporting.onnx import graph
from qat.exporting.onnx.stand_ins import cpu_copy
from qat.layers import QuantContraction, QuantLayer, WeightPart
from support import assert_same_bits, run_python
from support.models import SIZES, VOCABULARY, Defined, family, llama, mlp

COMPUTED = [
    Cast.preset("fp8"),
    Cast.preset("fp8", amax=3.3),
    Cast.preset("fp8", amax=448.0),
    Cast.preset("fp8_row"),
    Cast("e4m3fn", 16),
    Cast("e4m3fn", (3, 16)),
    Cast("e5m2"),
    Cast("e4m3fn", "tensor", "e8m0", "ceil"),
    Cast("e4m3fnuz", "row"),
    *map(Cast.preset, ("mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp4", "mxint8", "nvfp4")),
    Cast.preset("nvfp4", amax=5.0),
    Cast("int4", 32, "e5m7"),
    Cast("e4m3fn", 32, "bf16"),
]
STORED = [
    *COMPUTED,
    Cast("int8", "row"),
    Cast("int2", 8),
    Cast.preset("nvfp4", block=(16, 16), scale_rounding="mse"),
    Cast.preset("mxfp4", rounding="toward_zero"),
]


def exported(model, folder, inputs, **options):
    path = qat.export(model, folder, "onnx", example_inputs=inputs, **options) / "model.onnx"
    return onnxruntime.InferenceSession(path)


def run(session, *inputs):
    feeds = {x.name: value.numpy() for x, value in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(y) for y in session.run(None, feeds)]


def assert_agree(actual, expected):
    """As near as the order of float sums allows, where they move no value across a rounding tie."""
    assert_close(actual, expected, atol=2e-5, rtol=1e-4)


class Each(nn.ModuleList):
    def forward(self, *inputs):
        return [layer(*inputs) for layer in self]


def hard_inputs(width):
    """Ties and their neighbours, zeros, values that saturate, and every order of magnitude."""
    ties = torch.arange(-(2**15), 2**15, 2, dtype=torch.int16).view(torch.bfloat16).float()
    ties = ties[(ties.abs() > 2**-20) & (ties.abs() < 2**17) | (ties == 0)]
    ties = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)])
    ties = nn.functional.pad(ties, (0, -len(ties) % width)).view(-1, width)
    shuffled = ties.flatten()[torch.randperm(ties.numel())].view_as(ties)
    scaled = (torch.rand(276, width) * 2 - 1) * torch.exp2(torch.arange(-148.0, 128))[:, None]
    under_448 = ties.clamp(-448, 448).index_fill(1, torch.arange(0, width, 16), 448)
    normal = torch.randn(500, width)
    return ties, shuffled, under_448, scaled, normal, normal[:1], normal * 1e-41, normal * 0


@pytest.mark.parametrize("exporter", ["qat", "torch"])
def test_each_cast_in_the_graph_is_fake_quant_bit_for_bit(exporter, tmp_path):
    def casts(_, x):
        across = [qat.fake_quant(x.T[None], name, 1) for name in ("mxfp8", "fp8_row", "mxfp4")]
        return [*(qat.fake_quant(x, cast) for cast in COMPUTED), *across]

    model, x = qat.prepare(Defined(nn.Linear(1, 1), casts), "fp8").eval(), torch.randn(4, 70)
    path = tmp_path / "model.onnx"
    if exporter == "qat":
        session = exported(model, tmp_path, x)
    else:
        torch.onnx.export(model, (x,), path, dynamic_shapes=(({0: "batch"},),))
        session = onnxruntime.InferenceSession(path)
    onnx.checker.check_model(path, full_check=True)
    reference, names = ReferenceEvaluator(str(path)), [*COMPUTED, "across", "across", "across"]
    for x in (*hard_inputs(70), *([torch.randn(3, 5)] if exporter == "qat" else [])):
        with np.errstate(all="ignore"):
            defined = reference.run(None, {session.get_inputs()[0].name: x.numpy()})
        results = zip(names, model(x), run(session, x), defined, strict=True)
        for name, ours, found, wanted in results:
            assert_same_bits(found, ours, f"{name} in onnxruntime")
            assert_same_bits(torch.from_numpy(wanted), ours, f"{name} in the reference")
    for name, found in zip(COMPUTED, run(session, torch.full((2, 70), torch.nan)), strict=False):
        assert found.isnan().all(), name


@pytest.mark.parametrize("kind", ["linear", "embedding"])
def test_weights_are_their_codes_at_true_size(kind, tmp_path):
    rows, length = 200, 101
    build, x = {
        "linear": (lambda: nn.Linear(length, rows, bias=False), torch.eye(length)),
        "embedding": (lambda: nn.Embedding(rows, length), torch.arange(rows).flip(0)),
    }[kind]
    model = Each(qat.prepare(build(), Spec(weight=cast)) for cast in STORED)
    session = exported(model, tmp_path, x)
    defined = ReferenceEvaluator(str(tmp_path / "model.onnx")).run(None, {"input_0": x.numpy()})
    for cast, ours, found, wanted in zip(STORED, model(x), run(session, x), defined, strict=True):
        assert torch.equal(found, ours), cast
        assert torch.equal(torch.from_numpy(wanted), ours), cast
    stored = sum(len(x.raw_data) for x in onnx.load(tmp_path / "model.onnx").graph.initializer)
    packed = sum(weight.pack().nbytes for weight in qat.quantized_weights(model))
    assert stored == pytest.approx(packed, rel=0.03)  # the tables of values are the rest


class Everything(nn.Module):
    """One of each kind of layer, in the orders that onnxruntime has fusions for."""

    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(
            nn.Conv2d(6, 40, 3, padding="same", padding_mode="reflect"),
            nn.BatchNorm2d(40),
            nn.ReLU(),
            nn.Conv2d(40, 8, 1, groups=2),
            nn.ConvTranspose2d(8, 6, 3, 2, 1, 1, groups=2),
            nn.ReLU6(),
            nn.Conv2d(6, 6, 3, groups=6),
        )
        self.wide = transformers.pytorch_utils.Conv1D(32, 32)
        self.attention = nn.MultiheadAttention(32, 4, batch_first=True, add_bias_kv=True)
        self.table, self.bag = nn.Embedding(9, 32), nn.EmbeddingBag(9, 32, padding_idx=2)
        self.head, self.bilinear = nn.Linear(32, 9, bias=False), nn.Bilinear(32, 32, 3)
        self.contraction = QuantContraction("bik,kjl->bijl", (32, 3, 2), alpha=0.5)
        self.head.weight = self.table.weight

    def forward(self, image, ids):
        x = self.wide(self.table(ids))
        return {
            "pixels": self.images(image),
            "words": self.head(self.attention(x, x, x)[0]),
            "score": self.bilinear(x[:, 0], self.bag(ids)),
            "contracted": self.contraction(x),
        }


def everything(batch, size):
    return torch.randn(batch, 6, size, size + 1), torch.randint(9, (batch, size))


@pytest.mark.parametrize("spec", ["fp8", Spec("mxfp8", Cast("int4", 32, "e5m7"))], ids=str)
def test_every_layer_at_other_sizes_than_the_examples(spec, tmp_path):
    model = qat.prepare(Everything(), spec)
    model(*everything(4, 5))
    state, quantizers = copy.deepcopy(model.state_dict()), list(model.wide.quantizers)
    session = exported(model, tmp_path, everything(1, 4))
    assert all(module.training for module in model.modules())
    assert list(model.wide.quantizers) == quantizers
    assert_close(model.state_dict(), state, rtol=0, atol=0)

    assert [x.name for x in session.get_inputs()] == ["image", "ids"]
    for inputs in (everything(1, 3), everything(3, 7)):
        names = [x.name for x in session.get_outputs()]
        assert_agree(dict(zip(names, run(session, *inputs), strict=True)), model.eval()(*inputs))
    tensors = onnx.load(tmp_path / "model.onnx").graph.initializer
    floats = [x for x in tensors if x.data_type == x.FLOAT and not x.name.endswith(".scales")]
    assert [x.name for x in floats if sum(size > 1 for size in x.dims) > 1] == []


def test_fp8_uses_the_standard_operators_and_a_stored_amax_is_not_measured(tmp_path):
    model = qat.prepare(mlp(), "fp8")
    qat.calibrate(model, [x := torch.randn(4, 32)])
    exported(model, tmp_path, x)
    nodes = onnx.load(tmp_path / "model.onnx").graph.node
    layer = ["Mul", "Min", "QuantizeLinear", "DequantizeLinear", "DequantizeLinear", "Gemm"]
    assert [node.op_type for node in nodes] == [*layer, "Relu", *layer]
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    assert "| input | `input` | float32 | `[batch,32]` |" in (tmp_path / "README.md").read_text()


def test_onnxruntime_does_not_quantize_what_lies_between_two_casts(tmp_path):
    def build():
        convolutions = nn.Conv2d(32, 32, 1), nn.Conv2d(32, 16, 1, groups=2), nn.MaxPool2d(2)
        return nn.Sequential(*convolutions, nn.Flatten(), mlp(64))

    static = Cast.preset("fp8", amax=3.0), Cast("e4m3fn"), Cast("e4m3fn", "tensor", "e8m0", amax=4)
    model = Each(qat.prepare(build(), Spec(cast, "mxfp4", output=cast)) for cast in static)
    x = torch.randn(2, 32, 4, 4)
    assert_agree(run(exported(model, tmp_path, x), x), model(x))


def test_rotations_output_casts_ties_to_float_and_disabled_layers(tmp_path):
    table, head = nn.Embedding(9, 20), nn.Linear(20, 9)
    head.weight, rotated = table.weight, Cast.preset("mxfp4", hadamard=16)
    layers = table, nn.utils.parametrizations.weight_norm(nn.Linear(20, 20)), mlp(20), head
    rules = {"0": None, "1": Spec("fp8_row", "fp8", output="mxfp6")}
    model, ids = qat.prepare(nn.Sequential(*layers), rotated, rules), torch.randint(9, (3, 4))
    model[2][0].enabled = False
    assert_agree(run(exported(model, tmp_path, ids), ids)[0], model(ids))


def test_a_text_model_takes_any_batch_and_length_and_keeps_its_files(tmp_path):
    config = transformers.DistilBertConfig(
        vocab_size=259, dim=32, n_layers=1, n_heads=4, hidden_dim=64, initializer_range=0.2
    )
    model = qat.prepare(transformers.DistilBertForSequenceClassification(config), "mxfp8").eval()
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    session = exported(model, tmp_path, tokenizer("one", return_tensors="pt"), tokenizer=tokenizer)
    assert transformers.AutoConfig.from_pretrained(tmp_path).dim == 32
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    batch = tokenizer(["a", "a longer sentence", "two"], padding=True, return_tensors="pt")
    (logits,) = session.run(["logits"], {name: x.numpy() for name, x in batch.items()})
    assert_agree(torch.from_numpy(logits), model(**batch).logits)


def test_the_products_of_attention(tmp_path):
    config = transformers.BertConfig(**SIZES | {"num_hidden_layers": 1}, vocab_size=VOCABULARY)
    model = qat.prepare(transformers.BertModel(config), "fp8_row", attention="mxfp8").eval()
    ids, mask = torch.randint(VOCABULARY, (2, 40)), torch.arange(40) >= torch.tensor([[0], [3]])
    session = exported(model, tmp_path, {"input_ids": ids[:, :6], "attention_mask": mask[:, :6]})
    assert_agree(run(session, ids, mask)[0], model(ids, mask).last_hidden_state)


def test_an_axis_on_which_the_model_branches_is_fixed(tmp_path):
    def branching(layer, x):
        return layer(x) * 2 if x.shape[1] > 20 else layer(x)

    model = qat.prepare(Defined(nn.Linear(8, 8), branching), "fp8_row")
    session = exported(model, tmp_path, torch.randn(2, 5, 8))
    assert session.get_inputs()[0].shape == ["batch", 5, 8]

    model.function = lambda layer, x: layer(x.view(1, 8))
    with pytest.warns(UserWarning, match="fixes its batch size"):
        assert exported(model, tmp_path, torch.randn(1, 8)).get_inputs()[0].shape == [1, 8]


def test_an_axis_under_an_adaptive_pool_is_fixed(tmp_path):
    # The traced window of two also gives four values at 18 and 19, but not the right ones.
    pools = nn.MaxPool2d((1, 2)), nn.AdaptiveAvgPool2d((1, 4))
    model = qat.prepare(nn.Sequential(*pools, nn.Flatten(), nn.Linear(4, 2)), "fp8_row")
    session = exported(model, tmp_path, torch.randn(2, 1, 1, 16))
    assert session.get_inputs()[0].shape[::3] == ["batch", 16]


def test_sizes_that_torch_cannot_translate_as_dynamic_are_fixed(tmp_path):
    def to_twice_the_length(layer, x):
        return layer(x[..., ::2], output_size=x.shape[-1:])

    model = qat.prepare(Defined(nn.ConvTranspose1d(4, 4, 3, 2, 1), to_twice_the_length), "fp8_row")
    session, x = exported(model, tmp_path, torch.randn(1, 4, 8)), torch.randn(3, 4, 8)
    assert session.get_inputs()[0].shape == ["batch", 4, 8]
    assert_agree(run(session, x)[0], model(x))


def test_an_output_that_is_an_input_or_another_output_has_its_own_name(tmp_path):
    def with_features(layer, x):
        return {"pooled": (y := layer(x)), "embedding": y, "features": x}

    model, x = qat.prepare(Defined(nn.Linear(8, 8), with_features), "fp8_row"), torch.randn(2, 8)
    session = exported(model, tmp_path, x)
    names = [y.name for y in session.get_outputs()]
    assert_agree(dict(zip(names, run(session, x), strict=True)), model(x))


def test_sizes_whose_formulas_grow_at_each_layer_are_fixed(tmp_path):
    def padded_as_in_tensorflow(layers, x):
        for layer in layers:
            size = x.shape[-1]
            x = layer(nn.functional.pad(x, (0, max(math.ceil(size / 2) * 2 + 1 - size, 0))))
        return x

    layers = nn.ModuleList(nn.Conv1d(2, 2, 3, 2) for _ in range(4))
    model = qat.prepare(Defined(layers, padded_as_in_tensorflow), "int8_weights")
    session, x = exported(model, tmp_path, torch.randn(1, 2, 64)), torch.randn(3, 2, 64)
    assert session.get_inputs()[0].shape == ["batch", 2, 64]
    assert_agree(run(session, x)[0], model(x))


def test_a_users_layer(tmp_path):
    class Halved(QuantLayer, nn.Linear):
        def forward(self, x):
            return self.linear(x, self.weight / 2)

    layer, x = Halved(32, 8, spec="mxfp4"), torch.randn(3, 32)
    assert_agree(run(exported(layer, tmp_path, x), x)[0], layer(x))
    Halved.weight_parts = lambda _: [WeightPart()]
    with pytest.raises(ValueError, match="another tensor than weight_parts describes"):
        exported(layer, tmp_path, x)


def test_a_graph_that_differs_from_its_model_is_not_published(tmp_path):
    def two_faced(layer, x):
        return layer(x) + torch.compiler.is_exporting()

    model = qat.prepare(Defined(nn.Linear(8, 8), two_faced), "fp8")
    with pytest.raises(ValueError, match="computes another output"):
        exported(model, tmp_path / "out", torch.randn(2, 8))
    model.function = lambda layer, x: layer(x) if x.sum() > 0 else -layer(x)
    with pytest.raises(ValueError, match=r"torch cannot export this Defined.*data-dependent"):
        exported(model, tmp_path / "out", torch.randn(2, 8))
    assert not (tmp_path / "out").exists()


def test_the_copy_that_stands_for_a_model_on_another_device():
    model, x = qat.prepare(mlp(), "fp8"), torch.randn(2, 32)
    qat.calibrate(model.eval(), [x / 2])
    with qat.disabled(model[0]):
        copied, expected = cpu_copy(model), model(x)
    assert torch.equal(copied(x), expected)


def test_a_large_model_has_its_tensors_in_a_second_file(tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "LARGEST_FILE", 1000)
    model, x = qat.prepare(mlp(), "int4_weights"), torch.randn(2, 32)
    assert_agree(run(exported(model, tmp_path, x), x)[0], model(x))
    assert (tmp_path / "model.onnx.data").stat().st_size >= 32 * 48


def test_weights_that_trained_in_bf16_keep_their_codes(tmp_path):
    model, x = qat.prepare(nn.Linear(64, 8, bias=False), Spec(weight="fp8_row")), torch.eye(64)
    (found,) = run(exported(model, tmp_path, x, dtype=torch.bfloat16), x)
    assert torch.equal(found.bfloat16(), model.bfloat16()(x.bfloat16()))
    assert torch.equal(found, model.float()(x))


@pytest.mark.parametrize(
    ("build", "spec", "message"),
    [
        (mlp, Cast.preset("fp8", rounding="stochastic"), "0 to ONNX.*rounding='nearest_even'"),
        (mlp, Cast.preset("mxfp4", scale_rounding="mse"), "another scale_rounding"),
        (mlp, Cast("e5m2", overflow="nonfinite"), "overflow='saturate'"),
        (mlp, Cast(qat.Format(2, 1, bias=5), 8, "e8m0"), "largest value is at least 1"),
        (mlp, Spec(weight=Cast("fp16")), "cannot be stored as codes"),
        (mlp, Spec(output=qat.wire.MX4()), "wire codec"),
        (mlp, Spec(compute_dtype="bf16"), "drop compute_dtype"),
        (lambda: mlp().bfloat16(), "fp8", r"model\.float\(\)"),
        (lambda: nn.Embedding(4, 4, max_norm=1.0), "fp8", "max_norm"),
        (lambda: family("mixtral")[0], "fp8", "experts are not supported"),
    ],
)
def test_what_is_refused_needs_no_weights(build, spec, message):
    with torch.device("meta"):
        model = qat.prepare(build(), spec)
    with pytest.raises(ValueError, match=message):
        check_exportable(model, "onnx")


def test_bad_input(tmp_path, monkeypatch):
    with torch.device("meta"):
        check_exportable(qat.prepare(llama(), "fp8"), runtime="onnxruntime")
    model, x = qat.prepare(mlp(), "fp8"), torch.randn(2, 32)
    for inputs, error, message in (
        (None, ValueError, "needs example_inputs"),
        (x.numpy(), TypeError, "got ndarray"),
        ((x, x.numpy()), TypeError, "holds a NumPy array"),
        ((3,), ValueError, "must hold tensors"),
        (x[:, :5], ValueError, "expected 32 input features"),
    ):
        with pytest.raises(error, match=message):
            exported(model, tmp_path, inputs)
    with pytest.raises(ValueError, match=r"as after qat\.load"):
        exported(qat.load(mlp(), qat.export(model, tmp_path, "packed")), tmp_path, x)
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"2\.weight.*NaN"):
        exported(model, tmp_path, x)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ModuleNotFoundError, match="extra 'onnx'"):
        check_exportable(model, "onnx")


@pytest.mark.filterwarnings("ignore:Exporting a model while it is in training mode")
def test_torchs_own_exporter():
    model = qat.prepare(Everything(), "fp8")
    model(*everything(4, 5))
    model.images[1].eval()
    program = torch.onnx.export(model, inputs := everything(2, 4))
    assert_agree(list(program(*inputs)), list(model.eval()(*inputs).values()))


def test_torchs_own_exporter_in_a_new_process_and_in_fp16():
    code = """
import sys, torch, qat
assert not {"onnx", "onnx_ir", "onnxscript", "onnxruntime"} & set(sys.modules)
table = qat.prepare(torch.nn.Embedding(9, 40).half(), "nvfp4").eval()
ids = torch.arange(9)
assert torch.equal(torch.onnx.export(table, (ids,))(ids)[0], table(ids))
"""
    run_python("-c", code)


@pytest.mark.filterwarnings("ignore")
def test_what_torchs_exporters_cannot_do_names_ours(tmp_path):
    experts = qat.prepare(family("mixtral")[0].model.layers[0].mlp, "mxfp8")
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"quantized experts; qat\.export"):
        torch.onnx.export(experts, (torch.randn(1, 2, 32),))
    model = qat.prepare(mlp(), "fp8")
    with pytest.raises(RuntimeError, match=r"dynamo=True.*qat\.export"):
        torch.onnx.export(model, (torch.randn(2, 32),), tmp_path / "model.onnx", dynamo=False)
