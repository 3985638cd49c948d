"""`qat demo`: the whole story on a small model, with text that comes with Python."""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from transformers import ByT5Tokenizer, LlamaConfig

from qat_recipes.ablation import ablate
from qat_recipes.cli import tables
from qat_recipes.run import stages
from qat_recipes.run.config import resolve

STUDY = {
    "name": "The demo's model, cast directly",
    "grid": {
        "format": ["e2m1", "e2m3", "e4m3fn", "int4"],
        "scale_rounding": ["floor", "even", "rceil"],
    },
}
# A model with capacity to spare loses little to four bits, so this one is narrow and trained hard.
_SHAPE = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2}
_PRETRAINING = {"recipe": "pretrain", "learning_rate": 2e-2, "weight_decay": 0.0}


def run(seed: int = 0, pretraining_steps: int = 1500, recovery_steps: int = 3000) -> None:
    """Pretrain, cast, recover and compare formats, all in a temporary folder."""
    folder = Path(tempfile.mkdtemp(prefix="qat-demo-"))
    data = {**_write_text(folder), "model": str(folder / "model"), "batch_size": 16, "seq_len": 64}

    print("Training a small byte-level transformer on Python's reference manual.", flush=True)
    tokenizer = ByT5Tokenizer(extra_ids=0)
    shape = {"vocab_size": len(tokenizer), "num_attention_heads": 2, **_SHAPE}
    for part in (tokenizer, LlamaConfig.from_dict(shape)):
        part.save_pretrained(folder / "model")
    pretraining = _PRETRAINING | {"steps": pretraining_steps, "seed": seed}
    runner = stages.loaded_runner(resolve(data, pretraining))
    module = runner.start()
    runner.fit(module, quantized=False, folder=None, label="pretraining")
    module.model.save_pretrained(folder / "model")  # type: ignore[operator]

    print("Casting its weights and activations to MXFP4, and recovering with QAT.", flush=True)
    recovery = {"recipe": "distill", "steps": recovery_steps, "seed": seed}
    result, _ = stages.run(resolve(data, recovery, {"out": str(folder / "run")}), train=True)

    print("Comparing formats and scale rules.", flush=True)
    ablate({**STUDY, "run": data}, folder / "study")
    tables.print_result(result)
    print(f"Open the comparison of formats: {(folder / 'study/report.html').as_uri()}")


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
