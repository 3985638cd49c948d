"""Finding, with no GPU, each call for which the host would wait on one."""

import traceback
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

# Operators whose result, or its shape, the host must read.
READS = {
    *("_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "bincount", "repeat_interleave"),
}


def tensors_in(*values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


class Operators(TorchDispatchMode):
    """Sees the backward pass too, and not what our kernels do within their operators."""

    def __init__(self, note, on_host):
        super().__init__()
        self.note, self.on_host = note, on_host

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        indices = args[1] if name in ("index", "index_put", "index_put_") else ()
        masks = any(x.dtype == torch.bool for x in tensors_in(indices))
        is_sized = (kwargs or {}).get("output_size") is not None
        if (masks or (name in READS and not is_sized)) and args[0] not in self.on_host:
            self.note(name)
        return func(*args, **(kwargs or {}))


class Copies(TorchFunctionMode):
    """Takes a tensor to be on the device unless it comes from Python's numbers alone."""

    def __init__(self, note, on_host):
        super().__init__()
        self.note, self.on_host = note, on_host

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors = tensors_in(args, kwargs)
        from_numbers = name in ("tensor", "as_tensor") and not tensors
        if from_numbers:
            waits = kwargs.get("device") not in (None, "cpu") and args[0] != []
        elif name == "to" and args[0] in self.on_host:
            waits = not all(isinstance(x, torch.dtype) for x in (*args[1:], *kwargs.values()))
        elif name == "to":
            waits = any(isinstance(x, str) and x == "cpu" for x in (*args[1:], *kwargs.values()))
        else:
            waits = name in ("tolist", "numpy", "cpu", "new_tensor") and args[0] not in self.on_host
        if waits:
            self.note(name)
            if tensors:  # with no GPU, the copy is the same tensor
                self.on_host.pop(tensors[0], None)
        result = func(*args, **kwargs)
        if not waits and (from_numbers or (tensors and all(x in self.on_host for x in tensors))):
            self.on_host.update(dict.fromkeys(tensors_in(result)))
        return result


@contextmanager
def recording_waits(label=lambda: None):
    """Gives a list that fills with `label()`, the call's name and its place, for each wait."""
    found, on_host = [], WeakTensorKeyDictionary()

    def note(name):
        frames = [f for f in traceback.extract_stack() if f.filename != __file__]
        last = next(f for f in reversed(frames) if "/torch/" not in f.filename)
        if not last.filename.endswith("qat/ops/shared_input.py"):  # it reads only on the CPU
            found.append((label(), name, f"{last.filename}:{last.lineno}"))

    with Copies(note, on_host), Operators(note, on_host):
        yield found
