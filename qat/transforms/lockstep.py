"""Forward passes that wait before a layer, so that it can be changed between its inputs and itself.

Calling blocks one by one needs to know how a model joins them. Here the model's own code runs, once
for each pass, in a thread that only holds its place: no two ever run at the same time.
"""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn


class _StoppedError(Exception):
    """Unwinds a pass whose result is not needed."""


class Pass(threading.Thread):
    """One call of `forward`, which makes progress only within `advance`.

    Attributes:
        layer: The layer before which it waits. None before it starts, and once it has ended.
        call: What `wait_before` was given with that layer.
    """

    def __init__(self, forward: Callable[[], object], device: torch.device) -> None:
        super().__init__(daemon=True)
        self.layer: nn.Module | None = None
        self.call: Any = None
        self._forward, self._is_ending = forward, False
        self._error: BaseException | None = None
        self._may_run, self._has_run = threading.Semaphore(0), threading.Semaphore(0)
        # These belong to a thread, so the caller's are carried over.
        is_on = torch.is_autocast_enabled(device.type)
        self._autocast = device.type, torch.get_autocast_dtype(device.type), is_on, False
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def run(self) -> None:
        stream = nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
        try:
            self._may_run.acquire()
            with torch.no_grad(), torch.autocast(*self._autocast), stream:
                self._forward()
        except BaseException as error:
            self._error = error
        finally:
            self._has_run.release()

    def advance(self) -> None:
        """Run until the pass next waits, or ends. An error in it is raised here."""
        if self.ident is None:
            self.start()
        self._may_run.release()
        self._has_run.acquire()
        if self._error is not None:
            raise self._error

    def wait_before(self, layer: nn.Module, call: Any) -> None:
        """From within the pass, hand control back to the caller of `advance`."""
        if not self._is_ending:
            self.layer, self.call = layer, call
            self._has_run.release()
            self._may_run.acquire()
            self.layer = self.call = None
        if self._is_ending:
            raise _StoppedError

    def end(self) -> None:
        """Abandon the pass, wherever it is."""
        self._is_ending = True
        if self.ident is not None:
            self._may_run.release()
            self.join()
        self._error = None  # its traceback holds the pass's tensors
