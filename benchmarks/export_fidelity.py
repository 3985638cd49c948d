"""A model's perplexity as prepared, and once exported and loaded by transformers alone.

python benchmarks/export_fidelity.py MODEL CALIBRATION_TEXT HELD_OUT_TEXT [CASE...]
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOWS, LENGTH = 16, 256


class WideSums(torch.overrides.TorchFunctionMode):
    """A bf16 Linear by way of fp32. It rounds alike, and is much faster on a CPU without bf16."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.linear:
            return func(*args, **(kwargs or {}))
        return func(*(x if x is None else x.float() for x in args)).to(args[0].dtype)


def windows(model: str, text: str) -> torch.Tensor:
    ids = AutoTokenizer.from_pretrained(model)(Path(text).read_text()[:100_000], verbose=False)[
        "input_ids"
    ]
    return torch.tensor(ids[: WINDOWS * LENGTH]).view(WINDOWS, LENGTH)


def perplexity(model: Any, ids: torch.Tensor) -> float:
    with torch.no_grad(), WideSums():
        return float(
            torch.stack([model(batch, labels=batch).loss for batch in ids.split(2)]).mean().exp()
        )


def compare(name: str, calibration: str, held_out: str, *only: str) -> None:
    import qat

    # Transformers runs MX and NVFP4 in bf16, whatever dtype the model was prepared in.
    cases: dict[str, Any] = {
        f"{preset} weights, fp32": (qat.Spec(weight=preset), None)
        for preset in ("mxfp4", "nvfp4", "fp8")
    }
    cases |= {f"{preset}, bf16": (preset, None) for preset in ("mxfp4", "nvfp4", "fp8")}
    cases["mxfp4 with mxfp8 down_proj, bf16"] = "mxfp4", {"*.down_proj": "mxfp8"}
    cases["mxfp4, fp32"] = "mxfp4", None
    for label in only or cases:
        dtype = torch.float32 if label.endswith("fp32") else torch.bfloat16
        model = qat.prepare(AutoModelForCausalLM.from_pretrained(name, dtype=dtype), *cases[label])
        with WideSums():
            qat.calibrate(model, windows(name, calibration).split(2)[:4])
        prepared = perplexity(model, windows(name, held_out))
        with tempfile.TemporaryDirectory() as folder:
            qat.export(model, folder)
            exported = float(subprocess.check_output([sys.executable, __file__, folder, held_out]))
        print(
            f"| {label} | {prepared:.2f} | {exported:.2f} | {exported / prepared - 1:+.2%} |",
            flush=True,
        )


if __name__ == "__main__":
    if len(sys.argv) == 3:  # the child process, which never imports qat
        print(perplexity(AutoModelForCausalLM.from_pretrained(sys.argv[1]), windows(*sys.argv[1:])))
    else:
        compare(*sys.argv[1:])
