"""One cell of the matrix: an architecture is prepared, exported, and loaded in each runtime."""

import json
import re
import shlex
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch

import qat
from runtimes import in_transformers
from runtimes.comparison import TOLERANCES, Trained
from runtimes.served import LoadError
from support import architectures

RUNTIMES = ("vllm", "transformers")
PRESETS = (
    *("fp8", "fp8_row", "fp8_block", "mxfp8", "mxfp4", "nvfp4"),
    *("fp8_weights", "mxfp4_weights", "nvfp4_weights", "int4_weights"),
)
FORMATS = (*PRESETS, "mixed", "head", "kv_cache")
# The command that a README gives for each runtime that serves its folder.
_COMMANDS = {"vllm": "vllm serve", "transformers": "from_pretrained("}


class Setup(NamedTuple):
    """The arguments of `qat.prepare`."""

    spec: Any
    rules: dict[str, Any]
    kv_cache: str | None = None

    def for_runtime(self, runtime):
        """As `--runtime` trains it."""

        def served(spec):
            return qat.exporting.spec_for_runtime(spec, runtime) if spec and runtime else spec

        rules = {pattern: served(spec) for pattern, spec in self.rules.items()}
        return self._replace(spec=served(self.spec), rules=rules)

    def specs(self):
        given = self.spec, *self.rules.values()
        return tuple(qat.Spec.preset(x) if isinstance(x, str) else x for x in given)

    def prepare(self, model):
        return qat.prepare(model, self.spec, self.rules, kv_cache=self.kv_cache)


class Subject:
    """An architecture's source checkpoint, and what each runtime makes of it in float."""

    def __init__(self, name, folder, vllm, model=None):
        self.name, self.folder, self.vllm = name, Path(folder), vllm
        self.batch, self._in_float = architectures.batch(name), {}
        model = model or architectures.build(name)
        architectures.save(model, self.folder / "float")
        self.trained_state = {key: values.clone() for key, values in model.state_dict().items()}
        with torch.no_grad():  # so that a tensor taken from the source is not the trained one
            for values in model.parameters():
                values.mul_(2)
        architectures.save(model, self.folder / "source")

    def setup(self, format):
        if format in PRESETS:
            return Setup(format, {})
        if format == "kv_cache":
            return Setup("fp8_row", {}, "fp8")
        model = self._load()
        if format == "head":
            head = model.get_output_embeddings() or model.classifier
            name = next(name for name, layer in model.named_modules() if layer is head)
            return Setup("fp8_row", {name: "fp8_row"})
        # Of the layers that are cast by default, the first block's go to a second format, and the
        # last one and any experts stay in float.
        weights = qat.quantized_weights(qat.prepare(model, "fp8_row"))
        cast = list(dict.fromkeys(weight.name for weight in weights))
        block = next(match[0] for name in cast if (match := re.match(r".*?\.0\.", name)))
        in_float = [name for name in cast if name.endswith(".experts")] + cast[-1:]
        second = [name for name in cast if name.startswith(block)]
        return Setup("fp8_row", dict.fromkeys(second, "int4_weights") | dict.fromkeys(in_float))

    def refusal(self, setup, runtime):
        """Why the export is refused before any weight is read, or None."""
        cls = architectures.model_class(self.name)
        config = cls.config_class.from_pretrained(self.folder / "source")
        config.name_or_path = str(self.folder / "source")
        with torch.device("meta"):
            model = cls(config).to(torch.bfloat16)
        try:
            qat.exporting.check_exportable(setup.prepare(model), runtime=runtime)
        except ValueError as error:
            return str(error)
        return None

    def train(self, setup):
        model = setup.prepare(self._load())
        model.load_state_dict(self.trained_state, strict=False)
        # Enough tokens to reach every expert.
        return qat.calibrate(model, [architectures.batch(self.name, 100)])

    def serve(self, runtime, folder, **options):
        """Load a folder. The options are for vLLM, and a loud failure is a LoadError."""
        if runtime == "transformers":
            return in_transformers.serve(folder, self.name)
        tokens = self.batch["input_ids"][0].tolist() if "input_ids" in self.batch else None
        return self.vllm.serve(folder, tokens, **options)

    def in_float(self, runtime):
        if runtime not in self._in_float:
            self._in_float[runtime] = self.serve(runtime, self.folder / "float")
        return self._in_float[runtime]

    def faults(self, runtime, folder, trained, **options):
        """How the runtime's model differs from the trained one."""
        served = self.serve(runtime, folder, **options)
        return trained.faults(served, self.in_float(runtime), TOLERANCES[runtime])

    def _load(self):
        return architectures.model_class(self.name).from_pretrained(self.folder / "source")


def check_cell(subject, format, runtimes=RUNTIMES):
    """Export with `runtime=` None and each of `runtimes`, and load each export in those it is for.

    Returns:
        What happened, by the `runtime=` and the runtime that loaded it; and all that is wrong.
    """
    outcomes, wrong, models, loaded = {}, [], {}, {}
    for asked in (None, *runtimes):
        setup, loaders = subject.setup(format).for_runtime(asked), [asked] if asked else runtimes
        if refusal := subject.refusal(setup, asked):
            outcomes |= {(asked, runtime): f"refused: {refusal}" for runtime in loaders}
            continue
        key = setup.specs()
        if key not in models:
            model = subject.train(setup)
            models[key] = model, Trained(model, subject.batch)
        model, trained = models[key]
        folder = qat.export(model, subject.folder / "export", runtime=asked)
        readme = (folder / "README.md").read_text()
        command = next((line for line in readme.splitlines() if _COMMANDS["vllm"] in line), "")
        options = options_of(command) | {"mxfp4_rule": "rceil" if asked == "vllm" else "even"}
        for runtime in loaders:
            seen = runtime, key, command if runtime == "vllm" else "", _contents(folder)
            if seen not in loaded:
                try:
                    loaded[seen] = subject.faults(runtime, folder, trained, **options)
                except LoadError as error:
                    loaded[seen] = error
            outcomes[asked, runtime], faults = _judged(loaded[seen], asked, runtime, readme)
            wrong += [f"runtime={asked!r}, in {runtime}: {fault}" for fault in faults]
    return outcomes, wrong


def _judged(result, asked, runtime, readme):
    is_promised = _COMMANDS[runtime] in readme
    if isinstance(result, LoadError):
        return "fails", [f"fails with {result}"] if asked or is_promised else []
    # transformers has nowhere to cast the inputs of experts. That is accepted where it is stated.
    is_stated = runtime == "transformers" and "not cast the inputs of experts" in readme
    faults = [
        fault
        for fault in result
        if not (is_stated and fault.is_float_input and ".experts." in fault.where)
    ]
    if faults:
        return "wrong", faults
    return "served", [] if is_promised else ["is right, but the README does not say how to load it"]


def options_of(command):
    """What the worker needs to know of the variables and flags in a `vllm serve` command."""
    words = shlex.split(command)
    flags = {flag: value for flag, value in pairwise(words) if flag.startswith("--")}
    options = {"deep_gemm": "VLLM_USE_DEEP_GEMM=0" not in words}
    for flag, value in flags.items():
        options[flag[2:].replace("-", "_")] = json.loads(value) if value[0] == "{" else value
    return options


def _contents(folder):
    files = folder / "config.json", *sorted(folder.glob("*.safetensors"))
    return hash(tuple(file.read_bytes() for file in files))
