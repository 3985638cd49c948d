"""Run `qat train` with no training data, and print each case's row of docs/results.md."""

import argparse
import json
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from qat_recipes import cli
from qat_recipes.tasks.language.generated import top_up
from qat_recipes.tasks.language.task import PretrainedTask

COMMON = "--eval-batches 8 --trainer.precision bf16-mixed --eval-prompts"
DISTILL = "--recipe distill --eval-every 0 --checkpoint-every 300"
# Each case's flags, and the case whose direct cast it is measured against.
CASES = {
    "mxfp4": (f"{DISTILL} --steps 60", "mxfp4"),
    "mxfp4-300": (f"{DISTILL} --steps 300", "mxfp4"),
    "rotated": (f"{DISTILL} --steps 60 --spec mxfp4_rotated", "mxfp4"),
    "rotated-gptq": ("--recipe gptq --spec mxfp4_rotated", "mxfp4"),
    "nvfp4": (f"{DISTILL} --steps 60 --spec nvfp4", "nvfp4"),
    "weights": (f"{DISTILL} --steps 60 --spec mxfp4_weights", "weights"),
    "no-gptq": (f"{DISTILL} --steps 60 --gptq-tokens 0 --learning-rate 2e-4", "mxfp4"),
}


def train(case: str, model: str, held_out: list[str], out: Path) -> None:
    """A finished run stands. Every case would write the same text, so it is written once."""
    written, generate = out / "generated.jsonl", PretrainedTask.generate

    def shared(task: Any, start: int, count: int, *where: Any) -> list[Any]:
        top_up(written, start + count, lambda *samples: generate(task, *samples, *where))
        return list(map(json.loads, written.read_bytes().splitlines()[start : start + count]))

    flags = [*COMMON.split(), *CASES[case][0].split(), "--model", model, "--out", str(out / case)]
    with patch.object(PretrainedTask, "generate", shared):
        cli.main(["train", *flags, "--eval", *held_out])


def row(case: str, out: Path) -> str:
    """Each set's recovery, their mean with its interval, the KL, and the windows that got worse."""
    exact, direct = (_stage(out / CASES[case][1], name) for name in ("float", "direct_cast"))
    trained = _stage(out / case, "qat")
    lost, won = (direct["window_losses"] - x["window_losses"] for x in (exact, trained))
    shares = won.sum(1) / lost.sum(1)
    picks = np.random.default_rng(0).integers(lost.shape[1], size=(2000, *lost.shape))
    lost_again, won_again = (np.take_along_axis(x[None], picks, 2).sum(2) for x in (lost, won))
    low, high = np.percentile((won_again / lost_again).mean(1), [2.5, 97.5])
    cells = [f"{share:.0%}" for share in shares]
    cells += [f"{shares.mean():.1%} ({low:.0%} to {high:.0%})"]
    cells += [f"{direct['batch_kl'].mean():.2f} to {trained['batch_kl'].mean():.2f}"]
    return f"| {' | '.join([case, *cells, f'{(won < 0).sum()} of {won.size}'])} |"


def _stage(run: Path, name: str) -> dict[str, np.ndarray]:
    first = json.loads((run / "scores.json").read_bytes())[name]
    sets = [first, *first.get("other_sets", [])]
    return {key: np.array([x.get(key, []) for x in sets]) for key in ("window_losses", "batch_kl")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out", type=Path)
    parser.add_argument("--eval", nargs="+", required=True)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    for name in dict.fromkeys([*(CASES[case][1] for case in given.cases), *given.cases]):
        train(name, given.model, given.eval, given.out)
    print("\n".join(row(name, given.out) for name in given.cases))
