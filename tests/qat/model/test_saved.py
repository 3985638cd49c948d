"""What transformers or PEFT saved and loaded is, once prepared, the model that was trained."""

import json

import peft
import pytest
import torch
import transformers as hf
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import qat
from support.models import SIZES, VOCABULARY, family, llama, tokens

DELAYED = qat.Spec(qat.Cast.preset("fp8", amax="delayed"), "fp8")


def trained(model, batch):
    """The logits after some steps, on tokens for which the stored amax is not their own."""
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    for _ in range(2):
        model.train()(**batch).loss.backward()
        optimizer.step()
    return logits(model)


def logits(model):
    ids = torch.arange(3, 8)[None]
    return model.eval()(input_ids=ids, labels=ids).logits


@pytest.mark.parametrize(
    ("name", "spec", "options"),
    [
        ("llama", "nvfp4", {"rules": {"*.down_proj": DELAYED, "*.0.self_attn": None}}),
        ("llama", "fp8", {"rules": {"lm_head": "nvfp4"}, "attention": "fp8"}),
        ("gpt2", "nvfp4", {}),
        ("mixtral", "nvfp4", {}),
        ("t5", "fp8_pretrain", {}),
    ],
)
def test_a_whole_model(name, spec, options, tmp_path):
    model, batch = family(name)
    expected = trained(qat.prepare(model, spec, **options), batch)
    model.save_pretrained(tmp_path)
    assert "qat" not in model.config.to_dict()
    for arguments in ({}, {"spec": spec, **options}):
        loaded = qat.prepare(type(model).from_pretrained(tmp_path), **arguments)
        assert torch.equal(logits(loaded), expected)
        assert qat.verify(loaded, **batch).ok
    # The saved amax is given once, and does not undo later training.
    later = trained(loaded, batch)
    assert torch.equal(logits(qat.prepare(loaded, spec, **options)), later)


def test_wrappers_and_another_head_do_not_change_which_layer_is_meant(tmp_path):
    model = qat.prepare(llama(), "nvfp4", {"lm_head": "fp8"})
    trained(model, tokens())
    expected = model.model.layers[0].mlp.up_proj.input_amax
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    model.model.layers[1] = torch.compile(model.model.layers[1])
    model.save_pretrained(tmp_path)
    bare = qat.prepare(hf.AutoModel.from_pretrained(tmp_path))
    assert bare.layers[0].mlp.up_proj.input_amax == expected > 0
    assert len(qat.quantized_layers(bare)) == 14


def test_another_spec_takes_only_an_amax_that_means_the_same(tmp_path):
    model = qat.prepare(llama(), "nvfp4")
    trained(model, tokens())
    model.save_pretrained(tmp_path)
    loaded = qat.prepare(type(model).from_pretrained(tmp_path), "fp8", {"*.up_proj": DELAYED})
    mlp = loaded.model.layers[0].mlp
    assert mlp.down_proj.input_amax == model.model.layers[0].mlp.down_proj.input_amax
    assert not mlp.up_proj.input_amax.any()


def test_weights_that_are_cast_already_are_not_cast_again(tmp_path):
    spec = qat.Spec(weight=qat.Cast.preset("nvfp4", rounding="stochastic"))
    model = qat.load(llama(), qat.export(qat.prepare(llama(), spec), tmp_path / "a", "packed"))
    model.save_pretrained(tmp_path / "b")
    loaded = qat.prepare(type(model).from_pretrained(tmp_path / "b"))
    assert all(x.quantizers.weights_are_precast for x in qat.quantized_layers(loaded).values())
    assert torch.equal(logits(loaded), logits(model))


def test_a_checkpoint_that_says_nothing_or_nonsense(tmp_path):
    model = qat.restore(qat.prepare(llama(), "fp8"))
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="needs a spec"):
        qat.prepare(type(model).from_pretrained(tmp_path))

    qat.prepare(model, "fp8").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for change, message in (({"amax": "AAAA"}, "cannot read"), ({"format_version": 2}, "upgrade")):
        (tmp_path / "config.json").write_text(json.dumps(config | {"qat": config["qat"] | change}))
        loaded = type(model).from_pretrained(tmp_path)
        with pytest.raises(ValueError, match=message):
            qat.prepare(loaded, "fp8")
        assert not qat.quantized_layers(loaded)

    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"quantizes model\.layers\.1"):
        qat.prepare(type(model).from_pretrained(tmp_path, num_hidden_layers=1))


@pytest.mark.parametrize("task_type", [None, "CAUSAL_LM"])
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_adapters(name, task_type, tmp_path):
    model, batch = family(name)
    model.save_pretrained(tmp_path / "base")

    def base():
        return hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")

    def with_adapters():
        config = peft.LoraConfig(target_modules="all-linear", task_type=task_type)
        return peft.get_peft_model(qat.prepare(base(), "nvfp4"), config)

    model, folder = with_adapters(), tmp_path / "adapter"
    expected = trained(model, batch)
    model.save_pretrained(folder)
    resumed = with_adapters()
    resumed.load_adapter(folder, "default")
    ways = {
        "resumed": resumed,
        "loaded": qat.prepare(peft.PeftModel.from_pretrained(base(), folder)),
        "same spec": qat.prepare(peft.AutoPeftModelForCausalLM.from_pretrained(folder), "nvfp4")
        if task_type
        else qat.prepare(peft.AutoPeftModel.from_pretrained(folder), "nvfp4"),
        "merged": qat.prepare(peft.PeftModel.from_pretrained(base(), folder).merge_and_unload()),
        "prepared first": peft.PeftModel.from_pretrained(qat.prepare(base(), "nvfp4"), folder),
        "by transformers": qat.prepare(hf.AutoModelForCausalLM.from_pretrained(str(folder))),
    }
    assert [way for way, loaded in ways.items() if not torch.equal(logits(loaded), expected)] == []


def test_a_learned_prompt(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(qat.prepare(base, "nvfp4"), config)
    expected = trained(model, tokens())
    model.save_pretrained(tmp_path / "prompt")
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "prompt")
    assert torch.equal(logits(qat.prepare(loaded)), expected)


def test_each_named_adapter_has_its_own_amax_and_keeps_it_when_saved_again(tmp_path):
    llama().save_pretrained(tmp_path / "base")

    def base():
        return hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")

    expected = {}
    for name in ("a", "b"):
        model = peft.get_peft_model(qat.prepare(base(), "nvfp4"), peft.LoraConfig())
        expected[name] = trained(model, tokens())
        model.save_pretrained(tmp_path / "first")
        peft.PeftModel.from_pretrained(base(), tmp_path / "first").save_pretrained(tmp_path / name)
    model = qat.prepare(peft.PeftModel.from_pretrained(base(), tmp_path / "a", "a"))
    model.load_adapter(tmp_path / "b", "b")
    for name in ("a", "b", "a"):
        model.set_adapter(name)
        assert torch.equal(logits(model), expected[name])
    model.save_pretrained(tmp_path / "both")
    loaded = qat.prepare(peft.PeftModel.from_pretrained(base(), tmp_path / "both/b"))
    assert torch.equal(logits(loaded), expected["b"])


@pytest.mark.parametrize("prepare_first", [False, True])
@pytest.mark.parametrize("rules", [None, {"classifier": "nvfp4"}])
def test_a_classifier_whose_head_peft_copies(rules, prepare_first, tmp_path):
    shape = hf.DistilBertConfig(dim=32, hidden_dim=32, n_heads=2, n_layers=1, vocab_size=VOCABULARY)
    hf.DistilBertForSequenceClassification(shape).save_pretrained(tmp_path / "base")

    def base():
        return hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")

    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin"])
    model = peft.get_peft_model(
        qat.prepare(base(), "nvfp4", rules) if prepare_first else base(), config
    )
    if not prepare_first:
        qat.prepare(model.get_base_model(), "nvfp4", rules)
    ids = tokens()["input_ids"]
    model.train()(ids)
    expected = model.eval()(ids[:1, :3]).logits
    model.save_pretrained(tmp_path / "adapter")
    for merge in (False, True):
        for arguments in ((), ("nvfp4", rules)):
            loaded = peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")
            loaded = loaded.merge_and_unload() if merge else loaded.get_base_model()
            assert torch.equal(qat.prepare(loaded, *arguments)(ids[:1, :3]).logits, expected)


def test_the_language_model_of_a_vision_language_model_loads_alone(tmp_path):
    text = SIZES | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "head_dim": 16}
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 32}
    config = hf.Qwen3_5Config(
        text_config=text | {"layer_types": ["full_attention"] * 2}, vision_config=vision
    )
    model = qat.prepare(hf.Qwen3_5ForConditionalGeneration(config), "nvfp4", {"lm_head": "fp8"})
    expected = trained(model, tokens())
    model.save_pretrained(tmp_path)
    for cls in (hf.Qwen3_5ForCausalLM, hf.Qwen3_5ForConditionalGeneration):
        loaded = qat.prepare(cls.from_pretrained(tmp_path))
        assert torch.equal(logits(loaded), expected)
        assert "format_version" not in loaded.config.to_json_string()
