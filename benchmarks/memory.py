"""The memory that a whole `qat train` takes, in bytes a parameter, and its time against depth.

Each figure is the peak anonymous memory, with swap, of the command's largest process, less that of
the same run on a tiny model. It is sampled from outside, in /proc, so this needs Linux. Beside it
stands the same difference as `qat train --dry-run` estimates it.

    python benchmarks/memory.py --only finetune lora --stages
    python benchmarks/memory.py --only distill -- --activation-checkpointing --seq-len 1024
"""

import argparse
import io
import os
import re
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import psutil

SAMPLE_SECONDS = 0.002
LARGE = {"hidden_size": 640, "intermediate_size": 1792, "num_hidden_layers": 20}
TINY = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
DEPTHS = (10, 100)
# The last step writes a checkpoint. The second is the first to run beside the optimizer's state.
SHORT = ("--seq-len", "32", "--steps", "2", "--eval-batches", "2", "--trainer.accelerator", "cpu")


class Row(NamedTuple):
    flags: tuple[str, ...]
    target: float | None


def _sharded(ranks: int) -> tuple[str, ...]:
    return "--trainer.strategy", "fsdp2", "--trainer.devices", str(ranks)


ROWS = {
    "finetune": Row(("--recipe", "finetune"), 19),
    "distill": Row(("--recipe", "distill"), 21),
    "lora": Row(("--recipe", "lora"), 4),
    "lora-packed": Row(("--recipe", "lora", "--lora-base", "mxfp4"), 1.5),
    "distill-2": Row(("--recipe", "distill", *_sharded(2)), None),
    "distill-4": Row(("--recipe", "distill", *_sharded(4)), 6.5),
}


@dataclass
class Measurement:
    """A command's peaks in bytes, under each stage that its own output has named."""

    stages: dict[str, int] = field(default_factory=dict)
    cpu_seconds: float = 0.0

    @property
    def peak(self) -> int:
        return max(self.stages.values())


def write_model(folder: Path, family: str = "llama", **shape: Any) -> None:
    """Save a model with random weights in bf16, and a tokenizer of bytes."""
    import torch
    import transformers

    tokenizer = transformers.ByT5Tokenizer()
    heads = shape["hidden_size"] // 32
    shape = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096} | shape
    shape = {"num_attention_heads": heads, "num_key_value_heads": heads} | shape
    config = transformers.AutoConfig.for_model(family, **shape)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def parameters_of(model: Path) -> int:
    """The number of values in a checkpoint, which must be in 16 bits."""
    return sum(file.stat().st_size for file in model.glob("*.safetensors")) // 2


def measure(command: Sequence[str]) -> Measurement:
    """Run a command, and watch it and the ranks that it starts."""
    result, output, stage = Measurement(), list[str](), ["start"]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    streams: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **streams) as process:
        reader = threading.Thread(target=_follow, args=(process.stdout, output, stage))
        reader.start()
        root, pids, listed = psutil.Process(process.pid), [process.pid], 0.0
        try:
            while process.poll() is None:
                if time.monotonic() > listed + 1:  # a rank takes longer than this to import torch
                    with suppress(psutil.NoSuchProcess):
                        pids = [root.pid, *(child.pid for child in root.children(recursive=True))]
                    listed = time.monotonic()
                name = stage[0]
                result.stages[name] = max(result.stages.get(name, 0), *map(_anonymous, pids))
                time.sleep(SAMPLE_SECONDS)
        finally:
            process.terminate()
        reader.join()
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{''.join(output[-30:])}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    result.cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return result


def _follow(lines: Iterable[str], output: list[str], stage: list[str]) -> None:
    """Keep the name of the stage up to date, from the progress bars and the notes between them."""
    for line in lines:
        output.append(line)
        if bar := re.match(r"([\w ,]+): +(\d+)%", line):
            stage[0] = f"following {bar[1]}" if bar[2] == "100" else bar[1]
        elif note := re.match(r"(smoothing|GPTQ):", line):
            stage[0] = f"following {note[1]}"


def _anonymous(pid: int) -> int:
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:  # it has ended
        return 0
    return 1024 * sum(map(int, re.findall(r"(?:RssAnon|VmSwap):\s+(\d+) kB", status)))


def train(model: Path, flags: Sequence[str]) -> Measurement:
    """Measure `qat train` on some text, in a folder that is then removed."""
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch) / "text.txt"
        text.write_text(" ".join(str(n * n) for n in range(20_000)))
        paths = "--model", model, "--train", text, "--eval", text, "--out", Path(scratch) / "run"
        return measure([sys.executable, "-m", "qat_recipes", "train", *map(str, paths), *flags])


def estimate(model: Path, flags: Sequence[str]) -> float:
    """The peak that a dry run prints, in bytes."""
    from qat_recipes import cli

    with redirect_stdout(io.StringIO()) as output:
        cli.main(["train", "--dry-run", "--model", str(model), "--train", "unread", *flags])
    ((number, unit),) = re.findall(r"Peak: ([\d.,]+) (.)iB", output.getvalue())
    return float(number.replace(",", "")) * 1024 ** " KMG".index(unit)


def _model(folder: Path, **shape: Any) -> Path:
    if not any(folder.glob("*.safetensors")):
        write_model(folder, **shape)
    return folder


def print_row(name: str, model: Path, tiny: Path, flags: Sequence[str], stages: bool) -> None:
    """One line of the table, and with `stages`, one under it for each stage."""
    row, count = ROWS[name], parameters_of(model) - parameters_of(tiny)
    small, large = (train(each, [*row.flags, *flags]) for each in (tiny, model))
    added = large.peak - small.peak
    planned = estimate(model, [*row.flags, *flags]) - estimate(tiny, [*row.flags, *flags])
    sizes = f"{added / 2**20:.0f} | {planned / 2**20:.0f} | {planned / added - 1:+.0%}"
    print(f"| {name} | {added / count:.2f} | {row.target or ''} | {sizes} |", flush=True)
    for stage, peak in large.stages.items() if stages else ():
        print(f"| - {stage} | {(peak - small.peak) / count:.2f} | | | | |", flush=True)


def print_depth(folder: Path, tiny: Path, flags: Sequence[str]) -> None:
    """Thin layers, so that anything which grows faster than their number stands out."""
    flags = [*ROWS["distill"].flags, *flags]
    fixed = train(tiny, flags).cpu_seconds
    added = []
    for depth in DEPTHS:
        model = _model(folder / f"depth-{depth}", **TINY | {"num_hidden_layers": depth + 1})
        added.append(train(model, flags).cpu_seconds - fixed)
    print(
        f"\nCPU time over the {fixed:.1f} s of one layer: {added[0]:.1f} s for {DEPTHS[0]} more "
        f"layers and {added[1]:.1f} s for {DEPTHS[1]}, which is {added[1] / added[0]:.1f} times"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=[*ROWS, "depth"], default=[*ROWS, "depth"])
    parser.add_argument("--model", type=Path, help="A checkpoint in bf16, in place of the Llama.")
    parser.add_argument("--models", type=Path, help="Keep the models that are written here.")
    parser.add_argument("--stages", action="store_true", help="Print the peak of each stage.")
    parser.add_argument("--prompts", action="store_true", help="Generate, as a run does.")
    parser.add_argument("flags", nargs="*", help="After --, more flags for qat train.")
    options = parser.parse_args()
    flags = [*SHORT, *(() if options.prompts else ("--eval-prompts",)), *options.flags]
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.models or Path(scratch)
        tiny = _model(folder / "tiny", **TINY)
        if rows := [name for name in options.only if name in ROWS]:
            model = options.model or _model(folder / "large", **LARGE)
            print("| run | bytes a parameter | at most | MiB | dry run's MiB | its error |")
            print("|---" * 6 + "|")
            for name in rows:
                print_row(name, model, tiny, flags, options.stages)
        if "depth" in options.only:
            print_depth(folder, tiny, flags)


if __name__ == "__main__":
    main()
