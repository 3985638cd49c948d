"""Which layers a cast harms, and a format for each under a budget of bits."""

from qat.mixed_precision.estimate import sensitivity
from qat.mixed_precision.groups import uniform_rules
from qat.mixed_precision.searching import FORMATS, search
from qat.mixed_precision.trials import Assignment, SearchResult

__all__ = ["FORMATS", "Assignment", "SearchResult", "search", "sensitivity", "uniform_rules"]
