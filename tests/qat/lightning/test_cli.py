"""`QATCallback` in the YAML file of a real LightningCLI."""

import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI

import qat
from qat import Cast, Spec
from support.models import llama, tokens

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)

CONFIG = """
seed_everything: false
trainer:
  accelerator: cpu
  max_steps: 1
  logger: false
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  callbacks:
    - class_path: qat.lightning.QATCallback
      init_args: {%s}
"""
MXFP4, MXFP8 = Spec.preset("mxfp4"), Spec.preset("mxfp8")


class Language(LightningModule):
    def __init__(self):
        super().__init__()
        self.lm = llama(num_hidden_layers=1).train()

    def training_step(self, _):
        return self.lm(**tokens(8)).loss

    def train_dataloader(self):
        return torch.utils.data.DataLoader([0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def specs_after(config):
    """Those of a projection in the MLP, of one in attention, and of the attention products."""
    cli = LightningCLI(
        Language, args=["fit", "--config", config], save_config_kwargs={"overwrite": True}
    )
    block = cli.model.lm.model.layers[0]
    products = [m for m in block.self_attn.children() if not list(m.parameters())]
    layers = block.mlp.up_proj, block.self_attn.o_proj, next(iter(products), None)
    return [layer.spec if isinstance(layer, qat.layers.QuantLayer) else None for layer in layers]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("spec: mxfp4, rules: {lm.model.layers.0.mlp: null}", [None, MXFP4, None]),
        ("spec: mxfp4, rules: {'*.up_proj': null, '*.mlp': mxfp8}", [None, MXFP4, None]),
        ("spec: null, rules: {'*.mlp': mxfp8}, attention: null", [MXFP8, None, None]),
        ("rules: {'*.mlp': {preset: mxfp8, input: null}}", [Spec(weight="mxfp8"), None, None]),
        (
            "spec: {weight: {preset: nvfp4, block: [16, 16]}}, attention: mxfp8",
            [*[Spec(weight=Cast.preset("nvfp4", block=(16, 16)))] * 2, MXFP8],
        ),
        ("spec: spec.yaml, rules: rules.yaml, attention: {preset: mxfp4}", [None, MXFP8, MXFP4]),
        ("rules: {'*.mlp': spec.yaml}, attention: spec.yaml", [MXFP8, None, MXFP8]),
    ],
)
def test_a_file_runs_and_so_does_the_one_that_is_saved(arguments, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train"])
    Path("spec.yaml").write_text("preset: mxfp8")
    Path("rules.yaml").write_text("'*.mlp': null")
    Path("run.yaml").write_text(CONFIG % arguments)
    assert specs_after("run.yaml") == expected
    assert specs_after("config.yaml") == expected
