"""Which frozen parts `QATCallback` converts, and how its checkpoints say so."""

import copy
import pickle

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

import qat
from qat.lightning import QATCallback, load_from_checkpoint
from support.models import llama, mlp

X = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
DATA = torch.utils.data.DataLoader([X], batch_size=None)
STUDENT, TEACHER = {"net.0", "net.2"}, {"teacher.0", "teacher.2"}
OUR_LOADER = r"qat\.lightning\.load_from_checkpoint"

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)


def frozen(module=None):
    return (mlp() if module is None else module).requires_grad_(False)


class Holder(LightningModule):
    def __init__(self, **parts):
        super().__init__()
        for name, part in ({"net": mlp()} | parts).items():
            self.add_module(name, part)

    def training_step(self, x):
        return self.net(x).square().mean()

    def validation_step(self, x):
        self.training_step(x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), 0.01)


class Taught(Holder):
    def __init__(self):
        super().__init__(teacher=frozen())


def trainer(*callbacks, steps=1):
    off = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    options = {"max_steps": steps, "limit_val_batches": 1, **dict.fromkeys(off, False)}
    return Trainer(accelerator="cpu", callbacks=list(callbacks), **options)


def fit(module, *callbacks, save=None, weights_only=False):
    fitting = trainer(*callbacks)
    fitting.fit(module, DATA)
    if save is not None:
        fitting.save_checkpoint(save, weights_only=weights_only)
    return module


def converted(module):
    return set(qat.quantized_layers(module))


@pytest.mark.parametrize("name", ["teacher", "ema_teacher", "teacherModel", "ref_model"])
def test_a_frozen_teacher_stays_in_float_and_the_summary_says_why(name):
    module = Holder(**{name: frozen().eval()})
    before = module.get_submodule(name)(X)
    fit(module, QATCallback("fp8"))
    assert converted(module) == STUDENT
    assert torch.equal(module.get_submodule(name)(X), before)
    reasons = {row.name: row.reason for row in qat.summary(module).rows}
    assert reasons[f"{name}.0"].startswith("frozen teacher")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"rules": {"teacher": "mxfp8"}}, STUDENT | TEACHER),
        ({"rules": {"teacher.0": "mxfp8"}}, STUDENT | {"teacher.0"}),
        ({"rules": {"*.2": None, "teach*": "mxfp8"}}, {"net.0", "teacher.0"}),
        ({"rules": {"*.0": "mxfp8"}}, STUDENT),
        ({"target": "teacher"}, TEACHER),
        ({"target": ""}, STUDENT | TEACHER),
    ],
)
def test_a_teacher_is_converted_only_where_it_is_named(arguments, expected):
    assert converted(fit(Taught(), QATCallback("mxfp4", **arguments))) == expected


def test_a_teacher_keeps_its_attention_in_float():
    module = Holder(student=llama(), teacher=frozen(llama()))
    QATCallback("mxfp4", attention="mxfp8").convert(module)
    assert {name.split(".")[0] for name in converted(module)} == {"net", "student"}


def test_a_layer_that_the_student_shares_is_converted():
    module = Taught()
    module.teacher[0] = frozen(module.net[0])
    assert converted(fit(module, QATCallback("mxfp4"))) == STUDENT


def test_frozen_layers_of_the_trained_model_are_converted():
    import peft

    lora = peft.get_peft_model(mlp(), peft.LoraConfig(target_modules=["0"]))
    net, blocks = nn.Sequential(frozen(), mlp()), nn.ModuleList([frozen(), mlp()])
    module = Holder(net=net, alias=net[0], blocks=blocks, lora=lora, stem=frozen(nn.Linear(32, 32)))
    expected = converted(qat.prepare(copy.deepcopy(module), "mxfp4"))
    assert converted(fit(module, QATCallback("mxfp4"))) == expected
    assert {"net.0.0", "blocks.0.0", "lora.base_model.model.0.base_layer", "stem"} <= expected


@pytest.mark.parametrize("name", ["backbone", "ema", "models.big"])
def test_a_frozen_model_that_may_be_either_is_refused_until_it_is_named(name):
    def module():
        nested = {"models": nn.ModuleDict({"big": frozen(), "norm": nn.LayerNorm(4)})}
        return Holder(**(nested if "." in name else {name: frozen()}))

    for rules in (None, {"*.0": "mxfp8"}, {f"{name}.0": None}):
        with pytest.raises(ValueError, match=f"{name} is frozen.*target=.*rules="):
            fit(module(), QATCallback("mxfp4", rules))
    both = STUDENT | {f"{name}.0", f"{name}.2"}
    for callback, expected in (
        (QATCallback("mxfp4", {name: None}), STUDENT),
        (QATCallback("mxfp4", target="net"), STUDENT),
        (QATCallback(None, {"net": "mxfp4"}), STUDENT),
        (QATCallback("mxfp4", {name: "mxfp4"}), both),
        (QATCallback("mxfp4", target=""), both),
    ):
        assert converted(fit(module(), callback)) == expected


@pytest.mark.parametrize("teacher_trains", [False, True])
def test_a_wholly_frozen_module_converts_what_training_did(teacher_trains, tmp_path):
    path, expected = tmp_path / "a.ckpt", STUDENT | TEACHER if teacher_trains else STUDENT
    trained = Taught()
    trained.teacher.requires_grad_(teacher_trains)
    assert converted(fit(trained, QATCallback("fp8"), save=path)) == expected

    fresh, loaded = frozen(Taught()), frozen(load_from_checkpoint(Taught, path))
    trainer(QATCallback("fp8")).validate(fresh, DATA, ckpt_path=path, verbose=False)
    for module in (frozen(trained), loaded):
        trainer(QATCallback("fp8")).validate(module, DATA, verbose=False)
    for module in (trained, fresh, loaded):
        assert converted(module) == expected
        assert_close(module.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_a_direct_cast_of_a_wholly_frozen_module_leaves_only_the_teacher():
    module = frozen(Taught())
    trainer(QATCallback("mxfp4")).validate(module, DATA, verbose=False)
    assert converted(module) == STUDENT


def test_a_run_of_version_1_resumes_with_its_teacher_quantized(tmp_path):
    path = tmp_path / "a.ckpt"
    fit(Taught(), QATCallback("fp8", target=""), save=path)
    stored = torch.load(path)
    state = stored["callbacks"]["QATCallback"]
    del state["teachers"]
    state |= {"version": 1, "target": None}
    stored["state_dict"] = {k: v for k, v in stored["state_dict"].items() if "<" not in k}
    torch.save(stored, path)
    resumed = Taught()
    trainer(QATCallback("fp8"), steps=2).fit(resumed, DATA, ckpt_path=path)
    assert converted(resumed) == converted(load_from_checkpoint(Taught, path)) == STUDENT | TEACHER


def test_a_run_from_before_transposed_convolutions_keeps_them_in_float(tmp_path):
    class Decoding(Taught):
        def __init__(self):
            super().__init__()
            self.up = nn.ConvTranspose1d(4, 4, 2)

    path = tmp_path / "a.ckpt"
    fit(Decoding(), QATCallback("mxfp8"), save=path)
    assert converted(load_from_checkpoint(Decoding, path)) == STUDENT | {"up"}
    stored = torch.load(path)
    del stored["callbacks"]["QATCallback"]["defaults"]
    torch.save(stored, path)
    trainer(QATCallback("mxfp8"), steps=2).fit(resumed := Decoding(), DATA, ckpt_path=path)
    assert converted(resumed) == converted(load_from_checkpoint(Decoding, path)) == STUDENT


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize(("spec", "target"), [("mxfp4", None), ("mxfp4", "net"), ("fp8", "net.2")])
def test_a_float_module_refuses_a_checkpoint_and_names_our_loader(
    spec, target, weights_only, tmp_path
):
    path = tmp_path / "a.ckpt"
    trained = fit(Taught(), QATCallback(spec, target=target), save=path, weights_only=weights_only)
    with pytest.raises(RuntimeError, match=OUR_LOADER):
        Taught.load_from_checkpoint(path)
    with pytest.raises(RuntimeError, match=OUR_LOADER):
        trainer().validate(Taught(), DATA, ckpt_path=path, verbose=False)
    with pytest.warns(UserWarning, match=OUR_LOADER):
        Taught.load_from_checkpoint(path, strict=False)

    by_hand = Taught()
    qat.prepare(by_hand.get_submodule(target or "net"), spec)
    by_hand.load_state_dict(torch.load(path)["state_dict"])
    for module in (by_hand, load_from_checkpoint(Taught, path)):
        assert torch.equal(module.eval().net(X), trained.eval().net(X))


def test_a_checkpoint_from_before_the_start_is_a_float_one(tmp_path):
    trained = fit(Taught(), QATCallback("mxfp4", start_step=5), save=tmp_path / "a.ckpt")
    assert torch.equal(Taught.load_from_checkpoint(tmp_path / "a.ckpt").net(X), trained.net(X))


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, lambda m: torch.compile(m, backend="eager")])
def test_a_wrapped_model_loads_its_own_checkpoint(wrap, tmp_path):
    class Wrapped(Holder):
        def __init__(self):
            super().__init__(net=wrap(mlp()))

    trained = fit(Wrapped(), QATCallback("mxfp4"), save=tmp_path / "a.ckpt")
    assert torch.equal(load_from_checkpoint(Wrapped, tmp_path / "a.ckpt").net(X), trained.net(X))
    with pytest.raises(RuntimeError, match=OUR_LOADER):
        Wrapped.load_from_checkpoint(tmp_path / "a.ckpt")


def test_other_rules_are_named_as_the_cause(tmp_path):
    fit(Taught(), QATCallback("mxfp4"), save=tmp_path / "a.ckpt")
    with pytest.raises(ValueError, match="was trained with rules="):
        trainer(QATCallback("mxfp4", {"net.0": None})).validate(
            Taught(), DATA, ckpt_path=tmp_path / "a.ckpt"
        )


def test_a_restored_module_saves_a_float_checkpoint(tmp_path):
    module = qat.restore(pickle.loads(pickle.dumps(fit(Taught(), QATCallback("mxfp4")))))
    fit(module, save=tmp_path / "a.ckpt")
    assert torch.equal(Taught.load_from_checkpoint(tmp_path / "a.ckpt").net(X), module.net(X))
