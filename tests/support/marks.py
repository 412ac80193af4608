"""Cases that `make test-all` runs, and `make test` does not."""

import pytest


def exhaustive(*cases):
    return [pytest.param(case, marks=pytest.mark.exhaustive) for case in cases]


def only(quick, cases):
    """All are exhaustive but the quick ones."""
    return [x for case in cases for x in ([case] if case in quick else exhaustive(case))]
