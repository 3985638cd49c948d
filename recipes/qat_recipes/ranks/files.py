"""Files that one rank writes and the others read."""

import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path

from qat_recipes.ranks.peers import are_several, on_first, wait_for_all

_PATIENCE = 10  # seconds


def require_shared(folder: Path) -> None:
    """Raise ValueError on a rank that does not see what the first one writes in `folder`."""
    if not are_several():
        return

    def mark() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / (name := f".shared-{uuid.uuid4().hex}")).touch()
        return name

    await_file(marker := folder / on_first(mark))
    wait_for_all()
    on_first(marker.unlink)


def await_file(path: Path) -> None:
    """Return once this rank sees what the first has written, which over a network takes a while."""
    deadline = time.monotonic() + _PATIENCE
    while not path.exists():
        if time.monotonic() > deadline:
            raise ValueError(
                f"{socket.gethostname()} does not see what the first rank writes in "
                f"{path.parent.absolute()}; give an --out on a file system that all nodes share"
            )
        time.sleep(0.1)
        for folder in path.parents:  # NFS then forgets which names it had found missing
            with suppress(OSError):
                next(folder.iterdir(), None)
