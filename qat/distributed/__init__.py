"""Collectives that send packed bytes, on `torch.distributed`."""

from qat.distributed.collectives import all_gather, all_to_all
from qat.distributed.ddp import register_ddp_hook
from qat.ops.amax_sync import sync_amax

__all__ = ["all_gather", "all_to_all", "register_ddp_hook", "sync_amax"]
