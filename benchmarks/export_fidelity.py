"""A model's perplexity as prepared, and once exported and loaded by transformers alone."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

LENGTH = 256


class WideSums(torch.overrides.TorchFunctionMode):
    """A bf16 Linear by way of fp32. It rounds alike, and is much faster on a CPU without bf16."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.linear:
            return func(*args, **(kwargs or {}))
        return func(*(x if x is None else x.float() for x in args)).to(args[0].dtype)


def windows(model: str, text: str, tokens: int) -> torch.Tensor:
    ids = AutoTokenizer.from_pretrained(model)(Path(text).read_text()[:100_000], verbose=False)[
        "input_ids"
    ]
    return torch.tensor(ids[: tokens - tokens % LENGTH]).view(-1, LENGTH)


def perplexity(model: Any, ids: torch.Tensor) -> float:
    with torch.no_grad(), WideSums():
        return float(
            torch.stack([model(batch, labels=batch).loss for batch in ids.split(2)]).mean().exp()
        )


def compare(name: str, calibration: str, held_out: str, only: list[str], tokens: int) -> None:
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
            qat.calibrate(model, windows(name, calibration, tokens).split(2)[:4])
        prepared = perplexity(model, windows(name, held_out, tokens))
        with tempfile.TemporaryDirectory() as folder:
            qat.export(model, folder)
            child = [__file__, folder, calibration, held_out, f"--tokens={tokens}", "--exported"]
            exported = float(subprocess.check_output([sys.executable, *child]))
        print(
            f"| {label} | {prepared:.2f} | {exported:.2f} | {exported / prepared - 1:+.2%} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "calibration_text", "held_out_text"):
        parser.add_argument(name)
    parser.add_argument("cases", nargs="*", help="Labels of rows. By default, all.")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--exported", action="store_true", help="Only score MODEL, without qat.")
    given = parser.parse_args()
    if given.exported:
        ids = windows(given.model, given.held_out_text, given.tokens)
        print(perplexity(AutoModelForCausalLM.from_pretrained(given.model), ids))
    else:
        compare(given.model, given.calibration_text, given.held_out_text, given.cases, given.tokens)
