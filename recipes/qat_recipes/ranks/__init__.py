"""The processes of one job: what started them, what they agree on, and how they end together."""

from qat_recipes.ranks.launchers import cluster_environment, is_main_process, launched
from qat_recipes.ranks.peers import are_several, on_first, share_of, start, together, wait_for_all

__all__ = [
    "are_several",
    "cluster_environment",
    "is_main_process",
    "launched",
    "on_first",
    "share_of",
    "start",
    "together",
    "wait_for_all",
]
