"""Helpers for programs that are built on `qat`, such as the recipes and your own tasks."""

from qat._utils.atomic import remove, replacing, write_text
from qat._utils.compat import tree_leaves
from qat._utils.heap import trim_heap
from qat._utils.imports import require
from qat._utils.seeding import seeded
from qat._utils.tokens import encode, opening_of
from qat._utils.yaml_files import read_values
from qat_kernels.checks import integer, known_keys, number, one_of
from qat_kernels.packed import packed_nbytes

__all__ = [
    "encode",
    "integer",
    "known_keys",
    "number",
    "one_of",
    "opening_of",
    "packed_nbytes",
    "read_values",
    "remove",
    "replacing",
    "require",
    "seeded",
    "tree_leaves",
    "trim_heap",
    "write_text",
]
