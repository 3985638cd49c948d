"""Answers each line of JSON on its input with one on its output."""

import json
import os
import sys
import traceback


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to the standard output

    from safetensors.torch import save_file

    from runtimes.vllm_worker import arithmetic, loading

    loading.install()
    for line in sys.stdin:
        request = json.loads(line)
        arithmetic.settings.update(request["settings"])
        try:
            report, tensors = loading.serve(
                request["folder"], request["tokens"], request["arguments"]
            )
        except Exception as error:
            trace = traceback.format_exc()
            report = {"error": f"{type(error).__name__}: {error}", "trace": trace}
        else:
            copies = {name: x.data.float().contiguous().clone() for name, x in tensors.items()}
            save_file(copies, request["tensors"])
        assert "qat" not in sys.modules
        print(json.dumps(report), file=answers)


main()
