"""Ending this process when another of its job has died, wherever it is then waiting."""

import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn

import torch

_FINISHED = -1
# Seconds for this rank to report an error of its own, and then for its interpreter to shut down.
_TO_REPORT, _TO_EXIT = 5, 30


class Ring:
    """Each rank listens to the one before it, and passes on the number of any that has failed.

    Each sends one message. A process that is killed sends none, but its connection closes.

    Attributes:
        failed: The rank that this one has heard to have failed, if any.
    """

    def __init__(self, group: Any) -> None:
        self.group = group
        self.failed: int | None = None
        self._heard, self._leaving = threading.Event(), threading.Event()
        self._first_message = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def finish(self) -> None:
        """Leave after the job's last collective."""
        self._send(_FINISHED)
        self._heard.wait()
        if self.failed is not None:
            sys.exit(_ending(self.failed))

    def fail(self, error: BaseException) -> None:
        """Leave with an error, and end the others. Exit if it only follows from another rank's."""
        self._leaving.set()
        # That is what a collective raises when a peer has gone.
        if isinstance(error, RuntimeError) and self._heard.wait(1) and self.failed is not None:
            sys.exit(_ending(self.failed))
        self._send(self.group.rank())
        self._heard.wait(_TO_REPORT)  # a thread that wakes in torch during shutdown would abort

    def _listen(self) -> None:
        before, message = (self.group.rank() - 1) % self.group.size(), torch.tensor([_FINISHED])
        try:
            self.group.recv([message], before, 0).wait()
            number = int(message)
        except RuntimeError:
            number = before
        if number == _FINISHED:
            self._heard.set()
            return
        self.failed = number
        self._send(number)
        self._heard.set()
        if self._leaving.wait(_TO_REPORT):
            time.sleep(_TO_EXIT)  # NCCL may wait for ever for the rank that has gone
        _exit(_ending(number))

    def _send(self, number: int) -> None:
        if self._first_message.acquire(blocking=False):
            after = (self.group.rank() + 1) % self.group.size()
            with suppress(RuntimeError):
                self.group.send([torch.tensor([number])], after, 0).wait()


def end_with(parent: int, done: threading.Event) -> None:
    """Exit if the process `parent`, which started this one, ends before `done` is set."""

    def watch() -> None:
        while not done.wait(1):
            if os.getppid() != parent:
                _exit("qat: error: the process that started this rank has ended")

    threading.Thread(target=watch, daemon=True).start()


def _ending(rank: int) -> str:
    return f"qat: error: rank {rank} has failed, so the job ends; the same command resumes"


def _exit(message: str) -> NoReturn:
    try:
        print(message, file=sys.stderr, flush=True)
    finally:  # stderr may have closed with the parent
        os._exit(1)
