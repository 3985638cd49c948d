"""Hugging Face's `Trainer` and TRL's `SFTTrainer`, with `QATCallback` and without."""

import copy

import datasets
import peft
import pytest
import torch
import transformers as hf
import trl
from tokenizers import Tokenizer, models

import qat
from qat.transformers import QATCallback
from support.models import VOCABULARY, family, llama

IDS = torch.randint(2, VOCABULARY, (16, 12), generator=torch.Generator().manual_seed(0))
DATA = datasets.Dataset.from_dict({"input_ids": IDS.tolist(), "labels": IDS.tolist()})


@pytest.fixture
def base(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    return lambda: hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")


def build(kind, model, folder, callbacks=(), **changes):
    settings = {
        "max_steps": 4,
        "save_steps": 2,
        "per_device_train_batch_size": 2,
        "use_cpu": True,
        "bf16": True,
        "gradient_checkpointing": True,
        "learning_rate": 1e-2,
        "report_to": "none",
        "disable_tqdm": True,
        **changes,
    }
    shared = {"train_dataset": DATA, "eval_dataset": DATA, "callbacks": list(callbacks)}
    hf.set_seed(0)
    if kind == "Trainer":
        return hf.Trainer(model, hf.TrainingArguments(folder, **settings), **shared)
    words = models.WordLevel({str(i): i for i in range(VOCABULARY)}, "0")
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(words), eos_token="1", pad_token="0"
    )
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(str(folder), **settings),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(target_modules="all-linear") if kind == "LoRA" else None,
        **shared,
    )


def logits(model):
    # A trainer leaves autocast around the model's forward pass.
    with torch.autocast("cpu", torch.bfloat16):
        return model.eval()(IDS[:1, :5]).logits.float()


@pytest.mark.parametrize("by_callback", [True, False])
@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer", "LoRA"])
def test_resumed_and_reloaded_runs_equal_the_unbroken_one(kind, by_callback, base, tmp_path):
    spec, rules = "nvfp4_pretrain", {"model.layers.0.mlp.down_proj": "fp8", "*.1.mlp": None}

    def trainer(folder):
        if by_callback:
            return build(kind, base(), folder, [QATCallback(spec, rules, start_step=1)])
        return build(kind, qat.prepare(base(), spec, rules), folder)

    whole, resumed = trainer(tmp_path / "whole"), trainer(tmp_path / "resumed")
    whole.train()
    resumed.train(str(tmp_path / "whole/checkpoint-2"))
    expected, state = logits(whole.model), whole.model.state_dict()
    assert [k for k, x in resumed.model.state_dict().items() if not x.equal(state[k])] == []
    assert all(x.any() for key, x in state.items() if key.endswith("input_amax"))
    with qat.disabled(whole.model):
        assert not torch.equal(logits(whole.model), expected)

    whole.save_model(tmp_path / "final")
    if kind == "LoRA":
        loaded = peft.PeftModel.from_pretrained(base(), tmp_path / "final")
    else:
        loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert torch.equal(logits(qat.prepare(loaded)), expected)


def test_the_steps_before_start_step_are_in_float(base, tmp_path):
    def losses(*callbacks):
        trainer = build("Trainer", base(), tmp_path, callbacks, logging_steps=1, save_strategy="no")
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    same = [a == b for a, b in zip(losses(), losses(QATCallback("mxfp4", None, 2)), strict=True)]
    assert same == [True, True, False, False]
    with pytest.raises(ValueError, match="nothing would be trained quantized"):
        losses(QATCallback("mxfp4", start_step=4))


@pytest.mark.parametrize("kind", ["SFTTrainer", "LoRA"])
def test_a_cast_head_that_trls_loss_would_skip_stops_the_first_step(kind, tmp_path):
    callback = QATCallback("mxfp4", {"lm_head": "mxfp8"})
    prepared = qat.prepare(llama(tie_word_embeddings=True), callback.spec, callback.rules)
    for trainer in (build(kind, llama(), tmp_path, [callback]), build(kind, prepared, tmp_path)):
        with pytest.raises(RuntimeError, match="lm_head is converted"):
            trainer.train()
        assert trainer.state.global_step == 0


def test_resuming_checks_the_spec_and_that_the_model_was_prepared_in_time(base, tmp_path):
    rules, checkpoint = {"*.up_proj": None, "*.mlp": "mxfp8"}, str(tmp_path / "checkpoint-2")
    build("Trainer", base(), tmp_path, [QATCallback("fp8", rules)], max_steps=2).train()
    with pytest.raises(ValueError, match="was trained with spec="):
        build("Trainer", base(), tmp_path, [QATCallback("nvfp4", rules)]).train(checkpoint)

    late = build("Trainer", base(), tmp_path)
    late.add_callback(QATCallback("fp8", rules))
    for run in (late.evaluate, lambda: late.train(checkpoint)):
        with pytest.raises(RuntimeError, match="callbacks="):
            run()

    options = {"restore_callback_states_from_checkpoint": True}
    restored = build("Trainer", base(), tmp_path, [QATCallback("fp8", rules)], **options)
    restored.train(checkpoint)
    assert len(qat.quantized_layers(restored.model)) == 12


def test_a_compiled_model_is_checked_for_skipped_casts_too(tmp_path):
    compiled = {"torch_compile": True, "torch_compile_backend": "eager"}
    callback = QATCallback("mxfp4", {"lm_head": "mxfp8"})
    with pytest.raises(RuntimeError, match="lm_head is converted"):
        build("SFTTrainer", llama(), tmp_path, [callback], **compiled).train()
    build("Trainer", llama(), tmp_path, [callback], max_steps=1, **compiled).train()
    compiles = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    assert torch.equal(compiles(IDS), IDS + 1)


def test_a_family_whose_keys_are_renamed_on_saving_resumes_whole(tmp_path):
    original = family("mixtral")[0]
    whole, resumed = (
        build("Trainer", copy.deepcopy(original), tmp_path / name, [QATCallback("nvfp4")])
        for name in ("whole", "resumed")
    )
    whole.train()
    resumed.train(str(tmp_path / "whole/checkpoint-2"))
    loaded = qat.prepare(type(original).from_pretrained(tmp_path / "whole/checkpoint-4"))
    assert torch.equal(logits(resumed.model), logits(whole.model))
    assert torch.equal(logits(loaded), logits(whole.model))


def test_the_kv_cache_is_trained_saved_and_held_to_on_resuming(base, tmp_path):
    trainer = build("Trainer", base(), tmp_path, [QATCallback("int4_weights", kv_cache="fp8")])
    trainer.train()
    loaded = qat.prepare(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4"))
    assert loaded.model.layers[1].self_attn.qat_kv_cache.k_input_amax > 0
    assert torch.equal(logits(loaded), logits(trainer.model))
    without = build("Trainer", base(), tmp_path, [QATCallback("int4_weights")])
    with pytest.raises(ValueError, match="trained with kv_cache=fp8"):
        without.train(str(tmp_path / "checkpoint-2"))
