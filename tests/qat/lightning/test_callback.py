"""`QATCallback` under a real Trainer."""

import json

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing import assert_close

import qat
from qat import Spec
from qat.lightning import QATCallback
from support.models import llama, mlp, tokens

BATCHES = [
    torch.randn(8, 32, generator=torch.Generator().manual_seed(i)) * (1 + i) for i in range(4)
]
DATA = torch.utils.data.DataLoader(BATCHES, batch_size=None)
# A stored amax, and random draws in both passes: all that a resume has to carry.
SPEC = Spec.preset("fp8_pretrain", amax="delayed", rounding="stochastic")

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)


class Regression(LightningModule):
    def __init__(self, width=32):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net, self.teacher = mlp(width), mlp(width).requires_grad_(False).eval()

    def training_step(self, x, _=None):
        return (self.net(x) - self.teacher(x)).square().mean()

    def test_step(self, x):
        self.log("loss", self.training_step(x), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters(), 0.01)


class BuiltLate(Regression):
    def __init__(self):
        super().__init__()
        self.net = None

    def configure_model(self):
        if self.net is None:
            torch.manual_seed(0)
            self.net = mlp()


def trainer(*callbacks, **options):
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(
        accelerator="cpu", callbacks=list(callbacks), enable_checkpointing=saves, **quiet, **options
    )


def test_a_batch_is_seeded_by_its_data_parallel_rank(monkeypatch):
    def weights(global_rank, data_rank):
        sampler = {"num_replicas": 2, "rank": data_rank}
        monkeypatch.setattr(Trainer, "global_rank", global_rank)
        monkeypatch.setattr(Trainer, "distributed_sampler_kwargs", sampler)
        trainer(QATCallback(SPEC, target="net"), max_steps=1).fit(module := Regression(), DATA)
        return module.net[0].weight

    assert torch.equal(weights(0, 0), weights(1, 0))
    assert not torch.equal(weights(0, 0), weights(0, 1))


def every_epoch(folder, **options):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, **options)


def float_loss(module):
    with qat.disabled(module):
        return torch.stack([module.training_step(x) for x in DATA]).mean().item()


@pytest.mark.parametrize("kind", [Regression, BuiltLate])
@pytest.mark.parametrize("saved_at", [4, 8, 12])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, kind, saved_at):
    unbroken, resumed = kind(), kind()
    trainer(QATCallback(SPEC, start_step=8, target="net"), every_epoch(tmp_path), max_epochs=4).fit(
        unbroken, DATA
    )
    torch.manual_seed(123)
    path = tmp_path / f"step={saved_at}.ckpt"
    trainer(QATCallback(SPEC, start_step=8, target="net"), max_epochs=4).fit(
        resumed, DATA, ckpt_path=path, weights_only=True
    )
    assert unbroken.net[0].input_amax.count_nonzero() == 8
    assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_start_step_counts_optimizer_steps():
    seen = []

    class Watch(Callback):
        def on_before_backward(self, trainer, module, loss):
            seen.append(module.net[0].quantizing)

    trainer(
        QATCallback("mxfp4", start_step=2), Watch(), max_epochs=2, accumulate_grad_batches=2
    ).fit(Regression(), DATA)
    assert seen == [False] * 4 + [True] * 4


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_says_whether_and_how_to_quantize(tmp_path, weights_only):
    def callback():
        return QATCallback("nvfp4", {"2": "mxfp4"}, start_step=6, target="net")

    trained = Regression()
    trainer(callback(), every_epoch(tmp_path, save_weights_only=weights_only), max_epochs=2).fit(
        trained, DATA
    )
    state = torch.load(tmp_path / "step=8.ckpt", weights_only=True)["callbacks"]["QATCallback[net]"]
    assert Spec.from_dict(json.loads(json.dumps(state))["spec"]) == Spec.preset("nvfp4")

    for step, quantized in ((4, False), (8, True)):
        module, path = Regression(), tmp_path / f"step={step}.ckpt"
        (tested,) = trainer(callback()).test(
            module, DATA, ckpt_path=path, verbose=False, weights_only=True
        )
        assert (tested["loss"] != pytest.approx(float_loss(module))) == quantized
        rebuilt = qat.lightning.load_from_checkpoint(Regression, path).eval()
        assert torch.equal(rebuilt.net(BATCHES[0]), module.eval().net(BATCHES[0]))
    assert torch.equal(rebuilt.net(BATCHES[0]), trained.eval().net(BATCHES[0]))
    assert type(rebuilt.teacher[0]) is torch.nn.Linear


def test_testing_without_training_is_a_direct_cast():
    module = Regression()
    (tested,) = trainer(QATCallback("mxfp4", target="net")).test(module, DATA, verbose=False)
    assert tested["loss"] != pytest.approx(float_loss(module))


def test_a_float_checkpoint_resumes_into_qat(tmp_path):
    trainer(every_epoch(tmp_path), max_epochs=1).fit(Regression(), DATA)
    module = Regression()
    trainer(QATCallback("fp8", target="net"), max_epochs=2).fit(
        module, DATA, ckpt_path=tmp_path / "step=4.ckpt"
    )
    assert module.net[0].input_amax > 0
    with pytest.raises(ValueError, match="not saved with a QATCallback"):
        qat.lightning.load_from_checkpoint(Regression, tmp_path / "step=4.ckpt")


def test_a_checkpoint_with_another_spec_is_refused(tmp_path):
    trainer(QATCallback("mxfp4"), every_epoch(tmp_path), max_epochs=1).fit(Regression(), DATA)
    with pytest.raises(ValueError, match="was trained with spec="):
        trainer(QATCallback("mxfp8"), max_epochs=2).fit(
            Regression(), DATA, ckpt_path=tmp_path / "step=4.ckpt"
        )


def test_training_through_a_stored_amax_in_eval_mode_is_refused():
    with pytest.raises(RuntimeError, match=r"0 is in eval mode.*\.train\(\)"):
        trainer(QATCallback("fp8", target="net"), max_epochs=1).fit(Regression().eval(), DATA)


def test_bad_arguments():
    with pytest.raises(ValueError, match="start_step"):
        QATCallback("mxfp4", start_step=-1)
    with pytest.raises(ValueError, match="such as net, teacher; got 'model'"):
        trainer(QATCallback("mxfp4", target="model"), max_epochs=1).fit(Regression(), DATA)


class Language(LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.teacher = llama(), llama().requires_grad_(False)

    def training_step(self, batch):
        return self.net(**batch).loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters())


def test_a_checkpoint_keeps_the_kv_cache_of_the_student_alone(tmp_path):
    module, data = Language(), torch.utils.data.DataLoader([tokens()], batch_size=None)
    first = trainer(QATCallback("int4_weights", kv_cache="fp8"), max_steps=1)
    first.fit(module, data)
    first.save_checkpoint(tmp_path / "last.ckpt")
    loaded = qat.lightning.load_from_checkpoint(Language, tmp_path / "last.ckpt")
    assert [name for name in qat.quantized_layers(loaded) if "cache" in name] == [
        f"net.model.layers.{i}.self_attn.qat_kv_cache" for i in range(2)
    ]
    assert loaded.net.model.layers[0].self_attn.qat_kv_cache.v_input_amax > 0
    assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="trained with kv_cache=fp8"):
        trainer(QATCallback("int4_weights")).fit(Language(), data, ckpt_path=tmp_path / "last.ckpt")
