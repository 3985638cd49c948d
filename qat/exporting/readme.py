"""The README of an export: its formats, and how to serve it."""

import re
import shlex
from collections import defaultdict
from pathlib import Path

from qat.spec import Spec

_LISTED_LAYERS = 12


def readme(folder: Path, format: str, specs: dict[str, Spec], serving: str) -> str:
    """The page for a model whose layers have these specs. `serving` calls the folder FOLDER."""
    by_casts = defaultdict(list)
    for name, spec in specs.items():
        by_casts[spec.weight, spec.input].append(re.sub(r"(?<![^.])\d+(?![^.])", "*", name))
    rows = [
        f"| {weight or 'float'} | {input or 'float'} | {len(names)} | {_listed(names)} |"
        for (weight, input), names in by_casts.items()
    ]
    # The name goes into commands that people paste, so an odd one is left for them to quote.
    name = folder.name if shlex.quote(folder.name) == folder.name else "FOLDER"
    return "\n".join(
        [
            f"# A quantized model, as {format}",
            "",
            "Written by `qat.export`, with the codes and scales that training used.",
            "",
            "| weights | inputs | layers | names |",
            "|---|---|---|---|",
            *rows,
            "",
            "Every other weight is in float.",
            "",
            "## Serving",
            "",
            serving.replace("FOLDER", name),
        ]
    )


def _listed(names: list[str]) -> str:
    distinct = [f"`{name or '(the model)'}`" for name in dict.fromkeys(names)]
    more = len(distinct) - _LISTED_LAYERS
    return ", ".join(distinct[:_LISTED_LAYERS]) + (f", and {more} more" if more > 0 else "")
