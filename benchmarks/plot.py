"""Draw the bf16 casts and codecs: python benchmarks/plot.py runs/benchmarks/cpu.json out.svg"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

results = json.loads(Path(sys.argv[1]).read_text())
rows = [row for row in results["casts"] + results["codecs"] if row["dtype"] == "bf16"][::-1]
figure = Figure(figsize=(7.5, 7), layout="constrained")
axes = figure.subplots()
axes.barh([row["case"] for row in rows], [row["value"] for row in rows])
axes.axvline(1, color="gray", linewidth=1)
size = f"{results['size']}×{results['size']}"
axes.set_xlabel(f"time over x.clone(), bf16, {size} ({results['hardware']})")
figure.savefig(sys.argv[2])
