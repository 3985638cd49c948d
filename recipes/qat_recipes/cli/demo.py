"""`qat demo`: the whole story on a small model, with text that comes with Python."""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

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


def run(pretraining_steps: int = 450, recovery_steps: int = 100) -> None:
    """Pretrain, cast, recover and compare formats, all in a temporary folder."""
    folder = Path(tempfile.mkdtemp(prefix="qat-demo-"))
    data = {**_write_text(folder), "batch_size": 16, "seq_len": 64}

    print("Training a small byte-level transformer on Python's reference manual.", flush=True)
    runner = stages.loaded_runner(resolve(data, {"recipe": "pretrain", "steps": pretraining_steps}))
    module = runner.start()
    runner.fit(module, quantized=False, folder=None, label="pretraining")
    for part in (module.model, runner.task.tokenizer):
        part.save_pretrained(folder / "model")  # type: ignore[operator]
    trained = {**data, "model": str(folder / "model")}

    print("Casting its weights and activations to MXFP4, and recovering with QAT.", flush=True)
    recovery = {"spec": "mxfp4", "steps": recovery_steps, "learning_rate": 1e-3, "control": True}
    # The recipe's defaults are tuned on a far larger model; this one recovers less with them.
    recovery |= {"schedule": "linear", "smoothing": 0}
    result, _ = stages.run(resolve(trained, recovery, {"out": str(folder / "run")}), train=True)

    print("Comparing formats and scale rules.", flush=True)
    ablate({**STUDY, "run": {**trained, "eval_batches": 16}}, folder / "study")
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
