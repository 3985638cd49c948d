"""`qat demo`: the whole story on a small model, with text that comes with Python."""

import dataclasses
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM, logging

from qat_recipes import pipeline, tables, training
from qat_recipes.config import RunConfig
from qat_recipes.tasks import task_for


def run(pretraining_steps: int = 450, recovery_steps: int = 100) -> None:
    logging.disable_progress_bar()
    folder = Path(tempfile.mkdtemp(prefix="qat-demo-"))
    settings = {
        "model": str(folder / "model"),
        **_write_text(folder),
        "batch_size": 16,
        "seq_len": 64,
    }
    _write_model(folder / "model")

    print("Training a small byte-level transformer on Python's reference manual.", flush=True)
    config = RunConfig.resolve(settings, {"steps": pretraining_steps, "learning_rate": 4e-3})
    task = task_for(config)
    module = task.build(config)
    training.fit(task, module, quantized=False, folder=None, label="pretraining")
    module.model.save_pretrained(folder / "model")  # type: ignore[operator]

    print("Casting its weights and activations to MXFP4, and recovering with QAT.", flush=True)
    recovery = {
        "steps": recovery_steps,
        "learning_rate": 1e-3,
        "control": True,
        "out": str(folder / "run"),
    }
    result, _ = pipeline.run(dataclasses.replace(config, spec="mxfp4", **recovery), train=True)  # type: ignore[arg-type]
    tables.print_result(result)


def _write_text(folder: Path) -> dict[str, str]:
    """Topics quote one another, so each paragraph is kept once and none is in both files."""
    paragraphs = list(
        dict.fromkeys(p.strip() for text in topics.values() for p in text.split("\n\n"))
    )
    parts = {
        "train": [p for number, p in enumerate(paragraphs) if number % 10],
        "eval": paragraphs[::10],
    }
    for name, part in parts.items():
        (folder / f"{name}.txt").write_text("\n\n".join(part), encoding="utf-8")
    return {name: str(folder / f"{name}.txt") for name in parts}


def _write_model(folder: Path) -> None:
    tokenizer = ByT5Tokenizer(extra_ids=0)
    shape = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=3,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(shape).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
