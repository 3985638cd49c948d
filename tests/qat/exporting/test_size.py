"""`export_size` on the meta device, against the files."""

import copy

import pytest
import torch
from safetensors.torch import load_file

import qat
from qat.exporting import export_size
from support import architectures


@pytest.mark.parametrize(
    ("name", "spec", "format"),
    [
        ("llama", "nvfp4", "compressed-tensors"),
        ("llama_tied", "mxfp4_weights", "compressed-tensors"),
        ("mixtral", "fp8_row", "compressed-tensors"),
        ("llama_tied", "nvfp4", "packed"),
        ("gpt2", "mxfp6", "packed"),
        ("gpt_oss", "mxfp4", "packed"),
    ],
)
def test_it_is_that_of_the_tensors_written(name, spec, format, tmp_path):
    model = qat.prepare(architectures.build(name), spec)
    qat.calibrate(model, [architectures.batch(name)])
    empty = copy.deepcopy(model).to("meta")
    empty.tie_weights()
    size = export_size(empty, format)
    files = qat.export(model, tmp_path / "export", format).glob("*.safetensors")
    assert size == sum(x.nbytes for file in files for x in load_file(file).values())


def test_it_is_that_of_the_tensors_of_a_gguf(tmp_path):
    gguf = pytest.importorskip("gguf")
    from support.gguf_models import byte_level, tiny

    model = qat.prepare(tiny("qwen3_moe").bfloat16(), "mxfp4_weights")
    size = export_size(copy.deepcopy(model).to("meta"), runtime="llama.cpp")
    folder = qat.export(model, tmp_path / "export", "gguf", tokenizer=byte_level())
    assert size == sum(x.n_bytes for x in gguf.GGUFReader(folder / "model.gguf").tensors)


def test_it_is_near_that_of_an_onnx_graph(tmp_path):
    pytest.importorskip("onnxruntime")
    model = qat.prepare(torch.nn.Sequential(torch.nn.Linear(1024, 1024)), "mxfp4_weights")
    folder = qat.export(model, tmp_path / "export", "onnx", example_inputs=torch.ones(2, 1024))
    written = sum(file.stat().st_size for file in folder.glob("*.onnx*"))
    assert export_size(model, "onnx") == pytest.approx(written, rel=0.05)
