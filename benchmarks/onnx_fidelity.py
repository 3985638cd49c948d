"""A pretrained ResNet-18 and DistilBERT, as prepared and once exported and run by onnxruntime."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import timm
import torch
from matplotlib import cbook
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import RandomResizedCrop
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import qat

Batches = list[dict[str, Tensor]]
BATCH = 8


def resnet(count: int, photographs: list[Path]) -> tuple[nn.Module, Batches]:
    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files: list[Any] = photographs or [cbook.get_sample_data("grace_hopper.jpg")]
    images, crop = [Image.open(file).convert("RGB") for file in files], RandomResizedCrop(256)
    crops = torch.stack([transform(crop(images[i % len(images)])) for i in range(count)])
    return model, [{"x": x} for x in crops.split(BATCH)]


def distilbert(count: int, text: Path) -> tuple[nn.Module, Batches]:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = AutoTokenizer.from_pretrained(
        name, model_input_names=["input_ids", "attention_mask"]
    )
    sentences = [x.strip() for x in text.read_text().split(". ") if 30 < len(x) < 200][:count]
    batches = [
        dict(tokenizer(sentences[start : start + BATCH], padding=True, return_tensors="pt"))
        for start in range(0, len(sentences), BATCH)
    ]
    return AutoModelForSequenceClassification.from_pretrained(name), batches


def timed(function: Callable[[Any], Any], batches: Batches) -> tuple[Tensor, float]:
    """The logits of all the batches, and the CPU seconds that they took."""
    start = time.process_time()
    with torch.no_grad():
        results = [function(batch) for batch in batches]
    logits = [torch.as_tensor(getattr(result, "logits", result)) for result in results]
    return torch.cat(logits), time.process_time() - start


def compare(model: nn.Module, batches: Batches, spec: str) -> None:
    calibration, held_out = batches[:4], batches[4:]
    size = sum(x.nbytes for x in model.state_dict().values())
    qat.calibrate(qat.prepare(model.eval(), spec), calibration)
    ours, seconds = timed(lambda batch: model(**batch), held_out)
    with tempfile.TemporaryDirectory() as folder:
        example = {name: x[:1] for name, x in calibration[0].items()}
        path = qat.export(model, folder, "onnx", example_inputs=example) / "model.onnx"
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        print(
            f"\n{type(model).__name__} in {spec}: {path.stat().st_size / 1e6:.1f} MB, from "
            f"{size / 1e6:.1f} MB. Prepared, {len(ours)} inputs take {seconds:.1f} CPU seconds."
        )
    rows = {
        "onnxruntime": timed(
            lambda batch: session.run(None, {n: x.numpy() for n, x in batch.items()})[0], held_out
        )
    }
    # Another order of float sums moves a few values across a rounding tie, and those move more.
    with torch.backends.mkldnn.flags(enabled=False):
        singles = [{n: x[i, None] for n, x in b.items()} for b in held_out for i in range(BATCH)]
        rows["prepared, other kernels"] = timed(lambda batch: model(**batch), singles)
    with qat.disabled(model):
        rows["float"] = timed(lambda batch: model(**batch), held_out)
    print("| against prepared | same class | widest margin | largest gap | mean gap | seconds |")
    for label, (logits, seconds) in rows.items():
        choices, gaps = logits.argmax(1, keepdim=True), (logits - ours).abs()
        # How far below its own best logit the prepared model puts the other's choice.
        margins = ours.amax(1) - ours.gather(1, choices)[:, 0]
        figures = margins.max(), gaps.max(), gaps.mean(), seconds
        print(f"| {label} | {int((margins == 0).sum())} |", *(f"{x:.2g} |" for x in figures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="A file of English sentences.")
    parser.add_argument("photographs", type=Path, nargs="*", help="By default, matplotlib's.")
    parser.add_argument("--spec", default="fp8")
    parser.add_argument("--batches", type=int, default=16, help=f"Of {BATCH}, after 4 calibrate.")
    given = parser.parse_args()
    torch.manual_seed(0)
    count = (4 + given.batches) * BATCH
    compare(*resnet(count, given.photographs), given.spec)
    compare(*distilbert(count, given.text), given.spec)
