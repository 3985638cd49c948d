"""The amax that a layer stores between calls, for `amax="running"` and `amax="delayed"`."""

from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn

from qat._utils import compat
from qat.ops.amax_sync import sync_after_running_ddp
from qat.ops.local import local
from qat_kernels.lowering.call import AMAX_DECAY, REPLAYABLE_PASSES, AmaxUpdate
from qat_kernels.ops.library import backend_module, needs_dispatcher, register

# How many past values a delayed amax keeps.
HISTORY = 1024

Phase: TypeAlias = Literal["train", "eval", "calibrate"]


class StoredAmax:
    """One quantizer's running maximum, or its history with the newest first.

    The values live in a buffer of the layer, so that they are saved, moved and broadcast with
    it. Zero means that nothing is stored yet.

    Attributes:
        kind: "running" or "delayed".
        buffer: The buffer's name, such as "input_amax".
        row: Which row of the buffer is this quantizer's. Stacked experts have one each.
        pools_rows: Whether evaluation takes the largest of all the rows. A runtime casts the
            inputs of all a layer's experts under one static scale.
        replay: For a delayed amax, which value each recent forward pass cast with, so that
            activation checkpointing can repeat one. It is no buffer, as it describes this
            process's passes and DDP's broadcast would overwrite it.
    """

    def __init__(self, kind: str, buffer: str, row: int, pools_rows: bool = False) -> None:
        self.kind, self.buffer, self.row, self.pools_rows = kind, buffer, row, pools_rows
        self.length = HISTORY if kind == "delayed" else 1
        self.replay: Tensor | None = None

    def reset_replay(self, device: torch.device) -> None:
        """Forget the past forward passes."""
        if self.kind == "delayed":
            self.replay = torch.zeros(REPLAYABLE_PASSES, 2, dtype=torch.int64, device=device)

    def step(
        self, current: Tensor, layer: nn.Module, phase: Phase, in_forward: bool, backend: str
    ) -> Tensor:
        """Store the `current` amax, unless in evaluation, and return the amax to cast with."""
        stored = self._values(layer, current)
        if phase == "eval" and self.pools_rows:
            return _unless_zero(stored.max(), current)
        if phase == "eval":
            read = _read if needs_dispatcher(current) else _read_amax
            return read(current, stored, self.row, self.length, backend)
        rule, pass_id, replay = "calibrate" if phase == "calibrate" else self.kind, None, None
        if rule == "delayed" and in_forward:
            # Checkpointing restores the generator, so a repeated pass gets the same random id.
            pass_id, replay = torch.randint(1, 2**63 - 1, (), device=current.device), self.replay
        update = _update if needs_dispatcher(current) else _update_amax
        before = update(
            current, stored, self.row, self.length, rule, pass_id, replay, in_forward, backend
        )
        return before if rule == "delayed" else current

    def step_rows(
        self,
        current: Tensor,
        is_used: Tensor | None,
        layer: nn.Module,
        phase: Phase,
        in_forward: bool,
    ) -> Tensor:
        """`step` for each row of a running amax. Only rows that `is_used` marks store theirs."""
        stored = self._values(layer, current)
        if phase == "eval":
            return _unless_zero(stored.max() if self.pools_rows else stored, current)
        update = _update_rows if needs_dispatcher(current) else _update_amax_rows
        return update(current, is_used, stored, phase == "train", in_forward)

    def _values(self, layer: nn.Module, current: Tensor) -> Tensor:
        stored = getattr(layer, self.buffer)
        stored = stored if type(stored) is Tensor else local(stored)
        if stored.is_meta and not current.is_meta:
            raise RuntimeError(
                "a stored amax is still on the meta device; give the model its weights with "
                "to_empty or load_state_dict(assign=True), or prepare it after it has them"
            )
        return stored


def _unless_zero(stored: Tensor, current: Tensor) -> Tensor:
    return torch.where(stored > 0, stored.float(), current)


def _run(update: AmaxUpdate, backend: str) -> Tensor:
    current, stored = update.current, update.stored
    # The kernels take raw addresses.
    for held in (stored, update.replay):
        if held is not None and held.get_device() != current.get_device():
            raise RuntimeError(
                f"a stored amax is on {held.device}, and the layer runs on {current.device}"
            )
    if stored.dtype != torch.float32 or not stored.is_contiguous():
        backend = "reference"  # some trainers put their own buffers in the place of ours
    if stored.numel() < (update.row + 1) * update.length:
        raise ValueError(f"a stored amax of shape {tuple(stored.shape)} is too small for its cast")
    return backend_module(backend).update_amax(update)


def _read_amax(current: Tensor, stored: Tensor, row: int, length: int, backend: str) -> Tensor:
    return _run(AmaxUpdate(current, stored, row, length, "read"), backend)


def _update_amax(
    current: Tensor,
    stored: Tensor,
    row: int,
    length: int,
    rule: str,
    pass_id: Tensor | None,
    replay: Tensor | None,
    in_forward: bool,
    backend: str,
) -> Tensor:
    # These decisions are made inside the operator, which runs in compiled models too.
    if in_forward and compat.in_backward():
        # Activation checkpointing is repeating a pass whose amax is stored already.
        return (
            current.clone()
            if pass_id is None or replay is None
            else _replayed_amax(replay, pass_id)
        )
    sync_after_running_ddp()
    return _run(AmaxUpdate(current, stored, row, length, rule, pass_id, replay), backend)


def _update_amax_rows(
    current: Tensor, is_used: Tensor | None, stored: Tensor, decays: bool, in_forward: bool
) -> Tensor:
    if not (in_forward and compat.in_backward()):
        sync_after_running_ddp()
        counts = (current > 0) & (current < torch.inf)
        counts = counts if is_used is None else counts & is_used
        updated = torch.maximum(stored * AMAX_DECAY if decays else stored, current)
        stored.copy_(torch.where(counts, updated, stored))
    return current.clone()


def _replayed_amax(replay: Tensor, pass_id: Tensor) -> Tensor:
    matches = replay[replay[:, 0] == pass_id]
    if len(matches) == 0:
        raise RuntimeError(
            "amax='delayed' cannot tell which forward pass activation checkpointing is repeating, "
            "so the gradient would be wrong. Checkpoint with preserve_rng_state=True and run at "
            f"most {REPLAYABLE_PASSES} forward passes before each backward pass, or use "
            "amax='running'"
        )
    return matches[0, 1].int().view(torch.float32)


def _like_current(current: Tensor, *_: object) -> Tensor:
    return torch.empty_like(current)


_read = register(
    "read_amax(Tensor current, Tensor stored, int row, int length, str backend) -> Tensor",
    _read_amax,
    _like_current,
)
_update = register(
    "update_amax(Tensor current, Tensor(a!) stored, int row, int length, str rule, "
    "Tensor? pass_id, Tensor(b!)? replay, bool in_forward, str backend) -> Tensor",
    _update_amax,
    _like_current,
    replayable=False,
)
_update_rows = register(
    "update_amax_rows(Tensor current, Tensor? is_used, Tensor(a!) stored, bool decays, "
    "bool in_forward) -> Tensor",
    _update_amax_rows,
    _like_current,
)
