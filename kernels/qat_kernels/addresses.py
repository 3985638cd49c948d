"""Taking the addresses of tensors for a kernel.

Torch moves a copy-on-write storage if its address is taken while it has a second owner, and frees
memory that another thread's kernel may be reading. `qat.cached_weights` gives a weight such an
owner for an instant. It holds `lock` then, and so does whatever takes an input's address.
"""

import os
import threading

from torch import Tensor

lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def addresses(*tensors: Tensor | None) -> list[int]:
    """The address of each tensor, or 0 for None."""
    with lock:
        return [0 if x is None else x.data_ptr() for x in tensors]
