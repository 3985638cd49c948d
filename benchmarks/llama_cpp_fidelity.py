"""A model's perplexity as prepared, and in llama.cpp once exported as GGUF."""

import argparse
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qat

LENGTH = 256


def our_perplexity(model: Any, tokenizer: Any, text: str, chunks: int) -> float:
    """As llama-perplexity scores: each chunk starts with any BOS, and its second half counts."""
    # It reads the names of special tokens as ordinary text.
    ids = tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"]
    batches = torch.tensor(ids[: chunks * LENGTH]).view(chunks, LENGTH)
    if ids[0] == tokenizer.bos_token_id:
        batches[:, 0] = ids[0]
    labels = batches.clone()
    labels[:, : LENGTH // 2 + 1] = -100
    with torch.no_grad(), qat.cached_weights(model):
        losses = [model(x[None], labels=y[None]).loss for x, y in zip(batches, labels, strict=True)]
    return float(torch.stack(losses).mean().exp())


def their_perplexity(file: Path, text: str, given: argparse.Namespace) -> float:
    program = Path(os.environ.get("QAT_LLAMA_CPP", "")) / "llama-perplexity"
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as copy:
        copy.write(text)
        copy.flush()
        options = f"-c {LENGTH} -b {LENGTH} -ub {given.batch} --chunks {given.chunks} --no-escape"
        command = [program, "-m", file, "-f", copy.name, "-t", str(torch.get_num_threads())]
        done = subprocess.run(command + options.split(), capture_output=True, text=True)
    if not (found := re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)):
        raise SystemExit(done.stderr[-2000:])
    return float(found[1])


def compare(given: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    model = qat.load(model, given.packed) if given.packed else qat.prepare(model, given.spec)
    text = given.text.read_text(encoding="utf-8")[: 16 * LENGTH * max(given.chunks, 2)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.gguf or qat.export(model, scratch, "gguf", tokenizer=tokenizer)
        theirs = their_perplexity(folder / "model.gguf", text, given)
    ours = our_perplexity(model, tokenizer, text, given.chunks)
    label = given.spec or given.packed or given.model
    print(f"| {label} | {ours:.4f} | {theirs:.4f} | {theirs / ours - 1:+.3%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="QAT_LLAMA_CPP names llama.cpp's folder, if it is not on PATH."
    )
    parser.add_argument("model", help="A float model, or a prepared one that was saved.")
    parser.add_argument("text", type=Path)
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--spec", help="By default, the one that MODEL was saved with.")
    weights.add_argument("--packed", help="A packed export to load into MODEL. It needs --gguf.")
    parser.add_argument("--gguf", type=Path, help="A GGUF export. By default, MODEL is exported.")
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--batch", type=int, default=LENGTH, help="Under 32, inputs are rounded.")
    compare(parser.parse_args())
