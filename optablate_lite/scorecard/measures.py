"""The numbers that the paper's claims are about, and the reasons why a run may be too weak to refute one."""

import numpy as np
import pandas as pd

from optablate_lite.ablation.result import AblationResult
from optablate_lite.circuits.result import CircuitResult
from optablate_lite.lenses.result import ElicitResult, LensResult
from optablate_lite.scorecard.published import CONTROL_GAPS, LARGE_KL, READING_ERROR, TOLERANCE
from optablate_lite.stats import Floats, bootstrap, rank_correlation
from optablate_lite.tracing.result import TraceResult

Estimate = tuple[float, float, float]  # a value, and the ends of its 95% interval


def _look_up(table: pd.DataFrame, column: str, **keys: str) -> Estimate:
    """Return `column` and its interval from the row of `table` that has these `keys`."""
    matches = (table[list(keys)] == list(keys.values())).all(axis=1)
    row = table[matches].iloc[0]
    return row[column], row["low"], row["high"]


def median_ratio(method: str, run: AblationResult) -> Estimate:
    """Return the median over components of the optimal gap ÷ the gap under `method`."""
    return _look_up(run.tables["table1"], "value", statistic="median_ratio", method=method)


def correlation_lead(run: AblationResult) -> Estimate:
    """Return optimal ablation's rank correlation with CF, minus the best of the other methods'."""
    methods = ["cf", "optimal", "zero", "mean", "resample", "cf_mean"]
    components = run.table["component"].unique()
    losses = [[run.losses(component, method) for component in components] for method in methods]

    def lead(gaps: Floats) -> float:
        optimal, *others = rank_correlation(gaps[1:], gaps[0])
        return float(optimal - max(others))

    return bootstrap(lead, losses)


def has_fitted_control(run: CircuitResult) -> bool:
    """Return whether a control's folder has its circuits under optimal ablation."""
    return bool((run.table["ablation"] == "optimal").any())


def _control_losses(run: CircuitResult, search: str) -> Floats:
    """Return each test prompt's optimal gap, averaged over the control's circuits from one `search`."""
    rows = run.table[(run.table["search"] == search) & (run.table["ablation"] == "optimal")]
    losses: Floats = np.mean([run.losses(circuit, "optimal") for circuit in rows["circuit"]], axis=0)
    return losses


def control_ratio(run: CircuitResult) -> Estimate:
    """Return the optimal gap of UGS's circuit ÷ the mean of the random circuits' gaps."""
    losses = [_control_losses(run, "ugs"), _control_losses(run, "random")]
    return bootstrap(lambda gaps: gaps[0] / gaps[1], losses)


def weak_control(run: CircuitResult) -> str:
    """Say how far UGS's circuit in the control falls behind the paper's, or return "" if it is as good."""
    ratio = _control_losses(run, "ugs").mean() / CONTROL_GAPS["ugs"]
    if ratio <= TOLERANCE:
        return ""
    return f"our circuit has {ratio:.2f} times the paper's gap"


def sharpness(measure: str, run: TraceResult) -> Estimate:
    """Return a `measure` of the effects, such as "peak" or "floor", under OAT minus that under noise."""
    return _look_up(run.tables["sharpness"], "value", measure=measure, method="oat - gnt")


def kl_ratio(run: LensResult) -> Estimate:
    """Return the OCA lens's KL ÷ the tuned lens's, where each is summed over the layers."""
    layers = run.tables["kl"]["layer"].unique()
    losses = [sum(run.losses(lens, layer) for layer in layers) for lens in ("oca", "tuned")]
    return bootstrap(lambda kl: kl[0] / kl[1], np.array(losses))


def weak_lenses(run: LensResult) -> str:
    """Say which lens of GPT-2 large is worse than the paper's, or return "" if neither is."""
    kl = run.table.set_index(["lens", "layer"])["kl"]
    for lens, published in LARGE_KL.items():
        for layer, paper in published.items():
            ours = kl[lens, layer]
            if ours > TOLERANCE * paper + READING_ERROR:
                return f"our {lens} lens has {ours / paper:.1f} times the paper's KL at layer {layer}"
    return ""


def share_more_faithful(run: LensResult) -> Estimate:
    """Return the share of layers, interventions and metrics where OCA is more faithful than the tuned lens.

    The low end counts only clear wins, where the two intervals do not overlap. The high end counts
    everything but clear losses.
    """
    table = run.tables["faithfulness"].set_index(["layer", "intervention", "metric"]).sort_index()
    oca = table[table["lens"] == "oca"]
    tuned = table[table["lens"] == "tuned"]
    wins = oca["value"] > tuned["value"]
    clear_wins = oca["low"] > tuned["high"]
    clear_losses = oca["high"] < tuned["low"]
    return wins.mean(), clear_wins.mean(), 1 - clear_losses.mean()


def boost(lens: str, demos: str, run: ElicitResult) -> Estimate:
    """Return a lens's boost in accuracy on the table's last data set, which is the average of the others."""
    dataset = run.table["dataset"].iloc[-1]
    return _look_up(
        run.tables["boosts"], "boost", dataset=dataset, demos=demos, lens=lens, picked_on="others"
    )
