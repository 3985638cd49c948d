"""The processes of one job: what started them, what they agree on, and how they end together."""

from qat_recipes.ranks.launchers import cluster_environment, is_main_process, launched
from qat_recipes.ranks.peers import (
    PARENT,
    are_several,
    meet,
    on_first,
    share_of,
    together,
    wait_for_all,
)

__all__ = [
    "PARENT",
    "are_several",
    "cluster_environment",
    "is_main_process",
    "launched",
    "meet",
    "on_first",
    "share_of",
    "together",
    "wait_for_all",
]
