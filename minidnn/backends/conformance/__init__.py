"""Seeded programs that every backend must compute as the reference does.

To test a backend, call `check(backend, case)` for each of `CASES`.
"""

from minidnn.backends.conformance import (
    arrays,
    conv,
    maps,
    pooling,
    programs,
    recurrent,
    resampling,
    training,
)
from minidnn.backends.conformance.checking import check
from minidnn.backends.conformance.sketch import Case

__all__ = ["CASES", "check"]

_FAMILIES = conv, pooling, resampling, maps, arrays, recurrent, training, programs
CASES: tuple[Case, ...] = tuple(case for family in _FAMILIES for case in family.cases())
