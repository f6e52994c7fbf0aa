import pandas as pd
import pytest

FACTORS = {"zero": 10, "mean": 4, "resample": 5, "cf_mean": 2, "optimal": 1}


@pytest.fixture
def gaps():
    """Each total method is a fixed multiple of optimal, and cf ranks the components the other way round."""
    optimal = {"a0.h0": 1e-4, "a0.h1": 1e-3, "a1.h0": 1e-2, "a1.h1": 1e-1, "m0": 1.0}
    rows = [
        (name, method, gap * factor) for name, gap in optimal.items() for method, factor in FACTORS.items()
    ]
    rows += [(name, "cf", 1e-5 / gap) for name, gap in optimal.items()]
    table = pd.DataFrame(rows, columns=["component", "method", "gap"])
    return table.assign(stderr=table["gap"] / 10, n=400)
