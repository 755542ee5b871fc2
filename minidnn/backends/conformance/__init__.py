"""Seeded programs that every backend must compute as the reference does.

To test a backend, call `check(backend, case)` for each of `CASES`.
"""

from minidnn.backends.conformance import arrays, conv, maps, pooling, programs, training
from minidnn.backends.conformance.checking import check
from minidnn.backends.conformance.sketch import Case

__all__ = ["CASES", "check"]

CASES: tuple[Case, ...] = tuple(
    case for family in (conv, pooling, maps, arrays, training, programs) for case in family.cases()
)
