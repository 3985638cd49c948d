"""Run the benchmarks, and write a table and JSON. This needs no install: it uses the checkout."""

import argparse
import json
import platform
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "kernels")]

import torch  # noqa: E402
from casts import cast_rows, overhead_rows, peer_rows, rotation_rows  # noqa: E402
from host import compiled_rows, host_rows  # noqa: E402
from steps import generation_rows, step_rows  # noqa: E402
from timing import reuse_memory  # noqa: E402
from wire import codec_rows, original_rows  # noqa: E402

SECTIONS = {
    "casts": ("Casts, over x.clone()", cast_rows, 31),
    "rotations": ("A rotated cast, over the same cast without", rotation_rows, 31),
    "codecs": ("Wire codecs, over x.clone()", codec_rows, 31),
    "steps": ("Forward and backward, over float", step_rows, 31),
    "generation": ("Generation with weights cast once, over float", generation_rows, 11),
    "host": ("Host time, over nn.Linear", host_rows, 21),
    "compiled": ("Host time when compiled, over eager", compiled_rows, 11),
    "overheads": ("Overheads", overhead_rows, 11),
    "originals": ("Against the codecs' originals", original_rows, 5),
    "torchao": ("Against torchao's casts, where it is installed", peer_rows, 5),
}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--size", type=int, help="The tensors' side: 4096, or 16384 on a GPU.")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args(arguments)
    reuse_memory()
    device = torch.device(options.device)
    on_gpu = device.type == "cuda"
    size = options.size or (16384 if on_gpu else 4096)
    hardware = (
        torch.cuda.get_device_name(device)
        if on_gpu
        else f"{platform.machine()}, {torch.get_num_threads()} threads"
    )

    results: dict[str, Any] = {"hardware": hardware, "torch": torch.__version__, "size": size}
    text = f"{hardware}; torch {torch.__version__}; {size}x{size}\n"
    options.out.mkdir(parents=True, exist_ok=True)
    print(text, flush=True)
    for name in options.only:
        title, measure, rounds = SECTIONS[name]
        torch.manual_seed(0)
        results[name] = list(measure(size, device, rounds))
        section = f"\n{title}\n\n{markdown(results[name])}\n"
        print(section, flush=True)
        text += section
        (options.out / f"{device.type}.md").write_text(text)
        (options.out / f"{device.type}.json").write_text(json.dumps(results, indent=1) + "\n")


def markdown(rows: list[dict[str, Any]]) -> str:
    def cell(row: dict[str, Any], column: str) -> str:
        value = row.get(column)
        text = f"{value:.3g}" if isinstance(value, float | int) else value or ""
        return f"{text} MISSED" if column == "target" and value and row["value"] > value else text

    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [
        columns,
        ["---"] * len(columns),
        *([cell(row, column) for column in columns] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    main(sys.argv[1:])
