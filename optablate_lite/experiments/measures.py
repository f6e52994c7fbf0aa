"""The numbers that the paper's claims are about, from finished runs. Nothing here needs torch."""

from collections.abc import Sequence

import numpy as np

from optablate_lite.api.circuit_results import CircuitResult
from optablate_lite.api.lens_results import LensResult
from optablate_lite.api.result import Result
from optablate_lite.api.results import AblationResult
from optablate_lite.stats import Floats, bootstrap, rank_correlation

Estimate = tuple[float, float, float]  # a value, and the ends of its 95% interval

# The gaps of the paper's UGS circuits, by task and size, as in data/paper/circuits.csv.
PUBLISHED = {
    ("ioi", 500): {"optimal": 0.07, "cf": 0.17, "mean": 0.22, "resample": 1.15},
    ("greater_than", 200): {"optimal": 0.0088, "cf": 0.031, "mean": 0.043, "resample": 0.08},
}
# The KL of its lenses for GPT-2 large by layer, as in data/paper/lenses.csv.
PUBLISHED_KL = {"oca": {10: 1.02, 20: 0.35, 30: 0.04}, "tuned": {10: 1.6, 20: 0.96, 30: 0.26}}
_AS_GOOD = 1.25  # times the paper's gap or KL
_READING = 0.02  # nats, for the error in reading a small KL from a figure


def _row(run: Result, table: str, value: str, **keys: str) -> Estimate:
    rows = run.tables[table]
    chosen = rows[(rows[list(keys)] == list(keys.values())).all(axis=1)]
    found, low, high = chosen[[value, "low", "high"]].iloc[0]
    return found, low, high


def median_ratio(method: str, run: Result) -> Estimate:
    return _row(run, "table1", "value", statistic="median_ratio", method=method)


def correlation_lead(run: AblationResult) -> Estimate:
    methods, components = (
        ["cf", "optimal", "zero", "mean", "resample", "cf_mean"],
        run.table.component.unique(),
    )

    def lead(gaps: Floats) -> float:
        optimal, *others = rank_correlation(gaps[1:], gaps[0])
        return float(optimal - max(others))

    return bootstrap(lead, [[run.losses(c, method) for c in components] for method in methods])


def gap_ratio(circuits: Sequence[str], run: CircuitResult) -> Estimate:
    """The first circuit's gap over the lowest of the others'."""
    return bootstrap(lambda gaps: gaps[0] / gaps[1:].min(), list(map(run.losses, circuits)))


def weak_search(task: str, circuit: str, run: CircuitResult) -> str:
    _, ablation, size = circuit.split("-")
    times = run.losses(circuit).mean() / PUBLISHED[task, int(size)][ablation]
    return f"our circuit has {times:.1f} times the paper's gap" if times > _AS_GOOD else ""


def sharpness(measure: str, run: Result) -> Estimate:
    return _row(run, "sharpness", "value", measure=measure, method="oat - gnt")


def kl_ratio(run: LensResult) -> Estimate:
    layers = run.tables["kl"].layer.unique()
    losses = [sum(run.losses(lens, layer) for layer in layers) for lens in ("oca", "tuned")]
    return bootstrap(lambda kl: kl[0] / kl[1], np.array(losses))


def weak_lenses(run: Result) -> str:
    """Of GPT-2 large."""
    kl = run.table.set_index(["lens", "layer"]).kl
    for lens, published in PUBLISHED_KL.items():
        for layer, paper in published.items():
            if kl[lens, layer] > _AS_GOOD * paper + _READING:
                return (
                    f"our {lens} lens has {kl[lens, layer] / paper:.1f} times the paper's KL at layer {layer}"
                )
    return ""


def share_more_faithful(run: Result) -> Estimate:
    """The low end counts only where OCA's interval is wholly above, and the high end all but the reverse."""
    table = run.tables["faithfulness"].set_index(["layer", "intervention", "metric"]).sort_index()
    oca, tuned = (table[table.lens == lens] for lens in ("oca", "tuned"))
    return (oca.value > tuned.value).mean(), (oca.low > tuned.high).mean(), 1 - (oca.high < tuned.low).mean()


def boost(lens: str, demos: str, run: Result) -> Estimate:
    """Of the last data set in the table, which is the average of several."""
    dataset = run.table.dataset.iloc[-1]
    return _row(run, "boosts", "boost", dataset=dataset, demos=demos, lens=lens, picked_on="others")
