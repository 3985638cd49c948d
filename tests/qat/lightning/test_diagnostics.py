"""The metrics of a cast, and the callback that logs them."""

import math

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.profiler import profile
from torch.testing import assert_close

import qat
from qat import Cast, Spec
from qat.lightning import CastDiagnostics, QATCallback
from qat.metrics import SQNR, ClippedShare, FlipRate, FlushedShare
from support.models import llama, tokens
from support.waits import recording_waits

X = torch.tensor([[8.0, 0.1, 0.0, 1.0]])


def test_metrics_add_up_over_updates():
    sqnr, flushed, clipped, flips = SQNR(), FlushedShare(), ClippedShare(), FlipRate()
    for x in (X, torch.ones(1, 4)):
        y = qat.fake_quant(x, Cast("e2m1"))
        sqnr.update(x, y)
        flushed.update(x, y)
        clipped.update(x > 6)
        flips.update(qat.pack(x, Cast("e2m1")), qat.pack(x + 0.2, Cast("e2m1")))
    assert float(sqnr.compute()) == pytest.approx(10 * math.log10(69.01 / 4.01))
    assert [float(metric.compute()) for metric in (flushed, clipped, flips)] == [
        1 / 7,
        1 / 8,
        1 / 8,
    ]


class Pushed(LightningModule):
    """Each step lowers every weight by a fifth of its input."""

    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding.from_pretrained(X), nn.Linear(4, 1, bias=False)
        nn.init.ones_(self.layer.weight)

    def training_step(self, ids, _):
        return self.layer(self.table.weight[ids] + 0 * self.table(ids)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.layer.parameters(), 0.2)


def fit(spec, *callbacks, logger=False, steps=1):
    torch.manual_seed(0)
    module, data = Pushed(), torch.utils.data.DataLoader([0] * steps)
    options = {
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    Trainer(
        accelerator="cpu",
        callbacks=[QATCallback(spec), *callbacks],
        logger=logger,
        max_epochs=1,
        **options,
    ).fit(module, data)
    return module


def test_the_callback_logs_each_layer_and_role(tmp_path):
    diagnostics = CastDiagnostics()
    fit(Spec(*[Cast("e2m1")] * 3), diagnostics, logger=CSVLogger(tmp_path))
    logged = diagnostics.latest
    for where in ("layer/input", "table/weight"):
        assert logged[f"qat/sqnr/{where}"] == pytest.approx(10 * math.log10(65.01 / 4.01))
        assert (logged[f"qat/clipped/{where}"], logged[f"qat/flushed/{where}"]) == (1 / 4, 1 / 3)
    assert logged["qat/sqnr/layer/grad_output_for_grad_weight"] == math.inf
    assert (logged["qat/flips/layer/weight"], logged["qat/flips/table/weight"]) == (1 / 4, 0)
    assert "qat/flips/layer/weight" in next(tmp_path.rglob("metrics.csv")).read_text()


def test_it_changes_nothing_and_runs_nothing_between_its_steps():
    spec = Spec.preset("fp8", rounding="stochastic", amax="delayed")
    with profile() as profiler:
        watched = fit(spec, CastDiagnostics(every_n_steps=4), steps=8)
    assert_close(watched.state_dict(), fit(spec, steps=8).state_dict(), rtol=0, atol=0)
    assert sum(event.name == "qat::clip_gradient" for event in profiler.events()) == 2 * 3
    with profile() as profiler:
        watched.layer(X)
    assert not any(event.name == "qat::clip_gradient" for event in profiler.events())


class Adapted(LightningModule):
    def __init__(self):
        import peft

        super().__init__()
        self.net = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"]))

    def training_step(self, batch, _):
        return self.net(**batch).loss

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.03)


@pytest.mark.parametrize("spec", ["mxfp4", "nvfp4", Spec.preset("mxfp4", hadamard=16)], ids=str)
def test_flips_count_what_lora_changes(spec):
    diagnostics = CastDiagnostics(1)
    callbacks = [QATCallback(spec, target="net"), diagnostics]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator="cpu", callbacks=callbacks, max_epochs=1, **quiet).fit(
        Adapted(), torch.utils.data.DataLoader([tokens()], batch_size=None)
    )
    attention = "qat/flips/net.base_model.model.model.layers.0.self_attn"
    assert diagnostics.latest[f"{attention}.q_proj.base_layer/weight"] > 0.1
    assert diagnostics.latest[f"{attention}.o_proj/weight"] == 0


@pytest.mark.parametrize("spec", ["mxfp6", "nvfp4_pretrain"])
def test_a_log_reads_the_device_once_and_copies_no_weight_from_it(spec):
    module, diagnostics = Adapted(), CastDiagnostics(2)
    callbacks = [QATCallback(spec, target="net"), diagnostics]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", callbacks=callbacks, max_epochs=1, **quiet)
    with recording_waits(lambda: trainer.global_step) as found:
        trainer.fit(module, torch.utils.data.DataLoader([tokens()] * 4, batch_size=None))
    own = [(step, call) for step, call, at in found if 0 < step < 4 and "/transformers/" not in at]
    assert own == [(1, "tolist"), (3, "tolist")]
    assert len(diagnostics.latest) > 50
