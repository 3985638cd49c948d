"""Whole training steps on a GPU. On a CPU, test_replay.py and test_waits.py stand in."""

import math
from pydoc_data.topics import topics

import pytest
import torch
from torch.testing import assert_close

from support.steps import SPECS, losses_of, training_step

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def warmed_up(spec):
    """Kernels compile, and the optimizer makes its state, in steps on a stream of their own."""
    model, ids, step = training_step(spec, "cuda", capturable=True)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    return model, ids, step


@pytest.mark.parametrize("name", SPECS)
def test_a_captured_step_replays_as_eager_steps_run(name):
    pytest.importorskip("transformers")
    eager, ids, step = warmed_up(SPECS[name])
    expected = losses_of(step, ids)

    replayed, ids, step = warmed_up(SPECS[name])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # this runs nothing
        loss = step()

    def replay():
        graph.replay()
        return loss

    assert_close(losses_of(replay, ids), expected)
    assert_close(replayed.state_dict(), eager.state_dict())


@pytest.mark.parametrize("recipe", ["finetune", "lora", "pretrain"])
def test_a_recipe_trains_in_bf16_on_pinned_batches_and_waits_only_at_logs(
    recipe, tmp_path, monkeypatch
):
    for name in ("transformers", "peft", "jsonargparse", "docstring_parser", "timm", "pandas"):
        pytest.importorskip(name)
    from qat_recipes.run import stages
    from qat_recipes.run.config import resolve
    from qat_recipes.run.module import TaskModule

    pinned = []

    def before_transfer(self, batch, dataloader_idx):
        pinned.append(batch["input_ids"].is_pinned())
        return batch

    def on_batch_start(self, batch, index):
        # The first step compiles kernels, and the last one's loss is read.
        torch.cuda.set_sync_debug_mode("error" if 2 <= index < 5 else "default")

    monkeypatch.setattr(TaskModule, "on_before_batch_transfer", before_transfer)
    monkeypatch.setattr(TaskModule, "on_train_batch_start", on_batch_start)
    (text := tmp_path / "text.txt").write_text(topics["types"][:2000], encoding="utf-8")
    settings = {"recipe": recipe, "model": "tiny", "train": str(text), "eval": str(text)}
    settings |= {"steps": 6, "batch_size": 2, "seq_len": 32, "eval_batches": 2, "control": False}
    settings |= {"loader_workers": 2, "out": str(tmp_path / "run")}
    try:
        result, _ = stages.run(resolve(settings), train=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert set(pinned) == {True}
    assert math.isfinite(result["loss"]["qat"])
    expected = "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else None
    assert result["config"]["trainer"].get("precision") == expected
