"""Loads folders in vLLM, in a process of its own.

By hand, from tests/: QAT_VLLM=<the wheel's folder> python -m runtimes.in_vllm FOLDER...
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load

from runtimes.served import Inputs, Layer, LoadError, Served

_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


class Vllm:
    """The worker, as a context manager. It takes seconds to start, so one serves many folders."""

    def __enter__(self):
        self.scratch = tempfile.TemporaryDirectory()
        self.log = Path(self.scratch.name, "log")
        paths = os.pathsep.join([os.environ["QAT_VLLM"], str(Path(__file__).parents[1])])
        own = {"PYTHONPATH": paths, "VLLM_CACHE_ROOT": self.scratch.name}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "runtimes.vllm_worker"],
                env=os.environ | _ENVIRONMENT | own,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        return self

    def __exit__(self, *_):
        self.process.communicate()
        self.scratch.cleanup()

    def serve(self, folder, tokens=None, *, mxfp4_rule="rceil", deep_gemm=False, **arguments):
        """What vLLM holds, and its logits for any `tokens`. `arguments` are its engine's."""
        file = Path(self.scratch.name, "tensors")
        request = {"folder": str(folder), "tokens": tokens, "tensors": str(file)}
        request["settings"] = {"mxfp4_rule": mxfp4_rule, "deep_gemm": deep_gemm}
        print(json.dumps(request | {"arguments": arguments}), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        assert line, f"the worker stopped:\n{self.log.read_text()[-4000:]}"
        report = json.loads(line)
        if "error" in report:
            error = LoadError(report["error"])
            error.add_note(report["trace"])
            raise error
        tensors = load(file.read_bytes())
        layers = {
            name: Layer(method, tensors.pop(name), Inputs(*inputs), is_embedding)
            for name, (method, inputs, is_embedding) in report["layers"].items()
        }
        caches = {name: tuple(Inputs(*x) for x in pair) for name, pair in report["caches"].items()}
        logits = tensors.pop("logits", None)
        return Served(report["model_class"], layers, caches, tensors, report["unloaded"], logits)


def main():
    parser = argparse.ArgumentParser(description="Show what vLLM makes of each folder.")
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--logits", action="store_true", help="also run the tokens 3 to 18")
    parser.add_argument("--arguments", type=json.loads, default={}, help="the engine's, as JSON")
    options = parser.parse_args()
    with Vllm() as vllm:
        for folder in options.folders:
            try:
                tokens = list(range(3, 19)) if options.logits else None
                print(f"{folder}: {vllm.serve(folder, tokens, **options.arguments)}")
            except LoadError as error:
                print(f"{folder} fails:", *error.__notes__, sep="\n")


if __name__ == "__main__":
    main()
