"""The held-out loss after llm-compressor's GPTQ, on the text that a `qat train` run wrote.

It imports no qat, as llm-compressor needs versions of its own of transformers and
compressed-tensors.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

LENGTH = 256


def losses(model: Any, sets: dict[str, torch.Tensor]) -> dict[str, float]:
    with torch.no_grad():
        return {
            name: float(torch.stack([model(x, labels=x).loss for x in ids.split(2)]).mean())
            for name, ids in sets.items()
        }


def compare(name: str, generated: Path, held_out: list[Path], scheme: str, windows: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    sets = {
        path.stem: torch.tensor(tokenizer.encode(path.read_text("utf-8"))[: windows * LENGTH])
        for path in held_out
    }
    sets = {kind: ids.view(windows, LENGTH) for kind, ids in sets.items()}
    texts = [json.loads(line)["text"] for line in generated.read_bytes().splitlines()]
    rows = Dataset.from_dict(dict(tokenizer(texts, truncation=True, max_length=LENGTH)))
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    print("float", losses(model, sets), flush=True)
    recipe = GPTQModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
    oneshot(model, dataset=rows, recipe=recipe, num_calibration_samples=len(rows))
    print(scheme, losses(model, sets), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("generated", type=Path, help="A run's generated.jsonl.")
    parser.add_argument("held_out", type=Path, nargs="+")
    parser.add_argument("--scheme", default="NVFP4", help="Or MXFP4A16, for weights alone.")
    parser.add_argument("--windows", type=int, default=16, help="To score, of each text.")
    given = parser.parse_args()
    compare(given.model, given.generated, given.held_out, given.scheme, given.windows)
