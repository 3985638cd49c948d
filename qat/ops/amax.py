"""The amax that a layer remembers between calls, for `amax="running"` and `amax="delayed"`."""

from typing import NamedTuple

import torch
from torch import Tensor

DECAY = 0.99
HISTORY = 1024
# How many forward passes of one layer activation checkpointing can go back over.
REPLAYS = 256


class Memory(NamedTuple):
    """One cast's record, and what this call may do with it.

    Attributes:
        record: The running maximum, or the history with the newest first. Zero is "nothing yet".
        replays: For a history, the (token, amax used) of recent forward passes, newest first.
        mode: "train", "eval" or "calibrate".
    """

    record: Tensor
    replays: Tensor | None
    mode: str

    def amax(self, current: Tensor, in_forward: bool) -> Tensor:
        """The amax to cast with, given the tensor's own. This is where the record moves."""
        if self.record.is_meta and not current.is_meta:
            raise RuntimeError(
                "a stored amax is still on the meta device; give the model its weights with "
                "to_empty or load_state_dict(assign=True), or prepare it after it has them"
            )
        token = None
        if self.replays is not None and in_forward and self.mode == "train":
            # Checkpointing restores the generator, so a repeated pass draws the same token.
            token = torch.randint(1, 2**63 - 1, (), device=current.device)
        return torch.ops.qat.stored_amax(
            current, self.record, self.replays, token, self.mode, in_forward
        )


def _stored_amax(
    current: Tensor,
    record: Tensor,
    replays: Tensor | None,
    token: Tensor | None,
    mode: str,
    in_forward: bool,
) -> Tensor:
    record = record.data
    stored = record.max()
    used = torch.where(stored > 0, stored, current)
    if mode == "eval":
        return used
    if mode == "calibrate" or replays is None:
        used = current.clone()

    if in_forward and in_backward():
        # A forward pass inside a backward pass is a checkpoint's, and has been recorded already.
        return used if replays is None or token is None else _replayed(replays, token)
    if replays is not None and token is not None:
        _push(replays.data, torch.stack([token, used.view(torch.int32).long()]))

    moved = record.clone()
    if mode == "calibrate":
        moved.clamp_(min=current)
    elif replays is None:
        moved.mul_(DECAY).clamp_(min=current)
    else:
        _push(moved, current)
    record.copy_(torch.where(current.isfinite() & (current > 0), moved, record))
    return used


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _push(history: Tensor, newest: Tensor) -> None:
    history.copy_(torch.cat([newest[None], history[:-1]]))


def _replayed(replays: Tensor, token: Tensor) -> Tensor:
    matches = replays[replays[:, 0] == token]
    if len(matches) == 0:
        raise RuntimeError(
            "amax='delayed' cannot tell which forward pass activation checkpointing is repeating, "
            "so the gradient would be wrong. Checkpoint with preserve_rng_state=True and run at "
            f"most {REPLAYS} forward passes before each backward pass, or use amax='running'"
        )
    return matches[0, 1].int().view(torch.float32)


# The schema leaves out that the record changes. A declared mutation cannot be traced inside an
# autograd function or a checkpoint, and nothing else in a graph reads the record.
_library = torch.library.Library("qat", "FRAGMENT")
_library.define(
    "stored_amax(Tensor current, Tensor record, Tensor? replays, Tensor? token, str mode, "
    "bool in_forward) -> Tensor"
)
_library.impl("stored_amax", _stored_amax, "CompositeExplicitAutograd")
torch.library.register_fake(
    "qat::stored_amax", lambda current, *_: torch.empty_like(current), lib=_library
)
