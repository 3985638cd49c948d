"""`qat.load` into a meta model, and with the weights kept as codes."""

import copy

import pytest
import torch
from torch import nn

import qat
from qat.ops.compact import contents_of
from qat.ops.contents import Codes
from support.models import family, llama, tokens


def empty(name):
    with torch.device("meta"):
        return family(name)[0].eval()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "t5", "gpt_oss", "resnet", "dlrm"])
def test_a_meta_model_computes_what_was_exported(tmp_path, name, packed):
    model, batch = family(name)
    more = {"attention": "fp8", "kv_cache": "fp8"} if name == "llama" else {}
    qat.prepare(model, None, {"*": "nvfp4"}, **more)(**batch)
    folder = qat.export(model.eval(), tmp_path / "out", "packed")
    restored = qat.load(empty(name), folder, packed=packed).eval()
    assert restored(**batch)["loss"] == model(**batch)["loss"]
    with qat.cached_weights(restored), torch.inference_mode():
        assert restored(**batch)["loss"] == model(**batch)["loss"]
    assert qat.verify(restored, **batch).ok
    held = [contents_of(x) for x in restored.parameters()]
    codes = sum(weight.pack().nbytes for weight in qat.quantized_weights(model))
    assert sum(x.nbytes for x in held if x) == (codes if packed else 0)
    again = qat.load(family(name)[0], qat.export(restored, folder, "packed")).eval()
    assert again(**batch)["loss"] == model(**batch)["loss"]


def test_ties_hold_and_no_weight_is_unpacked(tmp_path, monkeypatch):
    model, batch = qat.prepare(llama(tie_word_embeddings=True).eval(), "mxfp4"), tokens()
    folder = qat.export(model, tmp_path / "out", "packed")
    with torch.device("meta"):
        restored = llama(tie_word_embeddings=True).eval()
    with monkeypatch.context() as patch:
        patch.delattr(Codes, "read")
        qat.load(restored, folder, packed=True)
    assert restored.lm_head.weight is restored.model.embed_tokens.weight
    (folder / "packed.safetensors").write_bytes(b"")
    written = [x.generate(batch["input_ids"], max_new_tokens=3) for x in (restored, model)]
    assert torch.equal(*written)


def test_a_shared_layer_in_a_wider_model_stays_packed(tmp_path):
    def build():
        return nn.Sequential(*[nn.Linear(32, 32)] * 2)

    folder = qat.export(qat.prepare(build().bfloat16(), "nvfp4"), tmp_path / "out", "packed")
    plain, small = (qat.load(build(), folder, packed=packed) for packed in (False, True))
    x = torch.randn(4, 32)
    assert torch.equal(small(x), plain(x))
    assert isinstance(contents_of(small[1].weight), Codes)


@pytest.mark.parametrize("as_buffer", [False, True])
def test_a_meta_tensor_that_no_export_holds_is_named(tmp_path, as_buffer):
    folder = qat.export(qat.prepare(nn.Linear(32, 8), "mxfp4"), tmp_path / "out", "packed")
    model, table = nn.Linear(32, 8, device="meta"), torch.ones(3, device="meta")
    model.table = nn.Buffer(table, persistent=False) if as_buffer else table
    before = repr(copy.deepcopy(model))
    with pytest.raises(ValueError, match=r"^table is on the meta device.*give it its values"):
        qat.load(model, folder)
    assert (repr(model), model.weight.is_meta) == (before, True)
