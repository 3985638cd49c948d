"""An export holds about one layer at a time, and can read a meta model's values as it goes."""

import copy
import json
import os
import resource
from itertools import accumulate

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.utils import parametrizations

import qat
from qat.exporting import compressed_tensors, spool
from support import architectures, gguf_models
from support.models import llama, mlp, tokens

FORMATS = ("compressed-tensors", "packed", "gguf")


def emptied(model):
    """A copy whose parameters are on the meta device, and what reads them."""
    stand_ins = {id(x): torch.nn.Parameter(x.to("meta")) for x in model.parameters()}
    return copy.deepcopy(model, stand_ins), lambda name: model.get_parameter(name).clone()


def peak_bytes(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    return max(accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())))


@pytest.mark.parametrize("format", FORMATS)
def test_memory_does_not_grow_with_the_layers(format, tmp_path, monkeypatch):
    # The profiler counts a file that is mapped to be read back.
    monkeypatch.setattr(compressed_tensors, "LARGEST_FILE", 400_000)

    def peak(layers):
        model = gguf_models.tiny("llama", num_hidden_layers=layers)
        model, read = emptied(qat.prepare(model, "mxfp4_weights", {"*.down_proj": None}))
        options = {"tokenizer": gguf_models.byte_level(), "read": read}
        return peak_bytes(lambda: qat.export(model, tmp_path / str(layers), format, **options))

    assert peak(8) < 1.05 * peak(2)


@pytest.mark.parametrize(
    ("name", "spec", "format"),
    [
        ("llama_tied", "nvfp4", "compressed-tensors"),
        ("mixtral", "mxfp4_weights", "compressed-tensors"),
        ("gpt_oss", "mxfp4_weights", "compressed-tensors"),
        ("gpt2", "nvfp4", "packed"),
    ],
)
def test_values_that_are_read_give_the_files_of_the_whole_model(name, spec, format, tmp_path):
    model = qat.calibrate(qat.prepare(architectures.build(name), spec), [architectures.batch(name)])
    empty, read = emptied(model)
    whole = qat.export(model, tmp_path / "whole", format)
    # They are rounded to the parameter's dtype.
    parts = qat.export(
        empty, tmp_path / "parts", format, read=lambda key: read(key).float() * (1 + 2.0**-12)
    )
    expected, found = (load_file(next(x.glob("*.safetensors"))) for x in (whole, parts))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_what_cannot_be_read_is_refused(tmp_path):
    model, read = emptied(qat.prepare(mlp(), "mxfp4"))
    with pytest.raises(ValueError, match=r"0\.weight is on the meta device"):
        qat.export(model, tmp_path / "out", "packed")
    with pytest.raises(ValueError, match=r"0\.weight was read as \(32, 48\), and is \(48, 32\)"):
        qat.export(model, tmp_path / "out", "packed", read=lambda name: read(name).T)
    with pytest.raises(ValueError, match="ONNX needs a whole model"):
        qat.export(model, tmp_path / "out", "onnx", example_inputs=torch.ones(2, 32), read=read)
    parametrizations.weight_norm(model[0])
    with pytest.raises(ValueError, match="computed on the meta device"):
        qat.export(model, tmp_path / "out", "packed", read=read)
    assert not list(tmp_path.iterdir())


def test_a_large_export_has_several_files_and_frees_its_spool_as_it_goes(tmp_path, monkeypatch):
    import safetensors.torch

    model = qat.prepare(llama(num_hidden_layers=6).bfloat16(), "fp8_weights")
    single = qat.export(model, tmp_path / "single")
    monkeypatch.setattr(compressed_tensors, "LARGEST_FILE", 20_000)
    monkeypatch.setattr(spool, "_LEAST_BYTES", 8000)
    save, descriptors = safetensors.torch.save_file, []

    def counting(*arguments):
        descriptors.append(len(os.listdir("/dev/fd")))
        save(*arguments)

    monkeypatch.setattr(safetensors.torch, "save_file", counting)
    several = qat.export(model, tmp_path / "several")
    assert descriptors == sorted(set(descriptors), reverse=True)

    index = json.loads((several / "model.safetensors.index.json").read_text())
    found = {key: load_file(several / file)[key] for key, file in index["weight_map"].items()}
    assert len(set(index["weight_map"].values())) == len(descriptors) > 2
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in found.values())
    torch.testing.assert_close(found, load_file(single / "model.safetensors"), rtol=0, atol=0)
    batch, load = tokens(), transformers.AutoModelForCausalLM.from_pretrained
    assert torch.equal(load(several)(**batch).logits, load(single)(**batch).logits)


def test_the_load_check_is_repeated_only_if_values_change_a_scheme(tmp_path, monkeypatch):
    checks, check = [], compressed_tensors.check_loads
    monkeypatch.setattr(compressed_tensors, "check_loads", lambda x: checks.append(check(x)))
    model = qat.prepare(llama(), "mxfp4_weights")
    qat.export(model, tmp_path / "nvfp4")
    assert len(checks) == 1
    model.model.layers[0].mlp.down_proj.weight.data[0] *= 2.0**20  # it is stored as int8
    qat.export(model, tmp_path / "int8")
    assert len(checks) == 3


def test_a_spool_that_cannot_be_written_is_an_error_and_leaves_nothing(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with spool.Spool(tmp_path) as files:
        first = files.keep(torch.arange(6.0).view(2, 3).T)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                files.keep(torch.ones(8000))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert not list(tmp_path.iterdir())
    assert first.tolist() == [[0, 3], [1, 4], [2, 5]]
