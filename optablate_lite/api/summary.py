"""A finished run in a few lines of text."""

import pandas as pd

from optablate_lite.api.result import Result
from optablate_lite.api.results import AblationResult
from optablate_lite.stats import unconverged

_TOP = 10
_HEADLINES = ("table1", "optimizers", "sharpness")  # the tables that experiments add


def summarize(result: Result) -> str:
    jobs = {"ablate": _gaps, "circuit": _frontier, "trace": _effects, "lens": _lenses, "elicit": _boosts}
    parts = [jobs[result.manifest["job"]](result)]
    parts += [_written(table) for name, table in result.tables.items() if name in _HEADLINES]
    return "\n\n".join(filter(None, [*parts, _convergence(result.table)]))


def _convergence(table: pd.DataFrame) -> str:
    """Whether the fitted rows converged, or nothing if there are none."""
    if "converged" not in table or not (fitted := table.converged.count()):
        return ""
    if not (short := unconverged(table).sum()):
        return f"All {fitted} fitted result(s) converged."
    return (
        f"{short} of {fitted} fitted result(s) had not converged when the budget ran out (marked *).\n"
        "They may change with more steps. Use the budget auto with no time limit, or ask for more steps."
    )


def _marks(table: pd.DataFrame) -> list[str]:
    return ["*" if short else "" for short in unconverged(table)]


def _written(table: pd.DataFrame) -> str:
    return table.to_string(index=False, float_format="{:.3g}".format, na_rep="undefined")


def _effects(result: Result) -> str:
    table, counts = result.table, result.manifest["counts"]
    peaks = table.loc[table.fillna({"aie": 0}).groupby(["site", "position", "window", "method"]).aie.idxmax()]
    peaks = peaks.assign(
        method=peaks.method + pd.Series(_marks(peaks), peaks.index),
        layer=peaks.layer.astype(str).where(peaks.aie.notna(), "none"),
    )
    return (
        f"The model completes {counts['known']:,} of the {counts['tried']:,} facts tried "
        f"({result.manifest['samples']['given']:,} given):\n{counts['train']:,} for training, "
        f"{counts['validation']:,} for validation and {counts['test']:,} for testing.\n"
        "The layer with the largest average indirect effect in each panel, with a 95% interval:\n"
        + _written(peaks[["site", "position", "window", "method", "layer", "aie", "low", "high"]])
    )


def _lenses(result: Result) -> str:
    parts = []
    if (kl := result.tables.get("kl")) is not None:
        cells = kl.assign(cell=_estimates(kl.rename(columns={"kl": "gap"})))
        wide = cells.pivot(index="layer", columns="lens", values="cell")[kl.lens.unique()].fillna("")
        parts += [
            f"KL(model ‖ lens) in nats ± standard error on {kl.n[0]:,} windows:",
            _written(wide.reset_index()),
        ]
    if (table := result.tables.get("faithfulness")) is not None:
        means = table.pivot_table("value", ["metric", "intervention"], "lens").reset_index()
        parts += ["Faithfulness, averaged over layers (1 is the model itself):", _written(means)]
    return "\n".join(parts)


def _boosts(result: Result) -> str:
    model = result.table.query("lens == 'model'").drop(columns=["lens", "layer"])
    boosts = result.tables["boosts"].query("picked_on == 'others'").drop(columns="picked_on")
    return (
        f"The model's calibrated accuracy, with a 95% interval:\n{_written(model)}\n"
        f"What each lens adds at its best layer, picked on other prompts:\n{_written(boosts)}"
    )


def _estimates(table: pd.DataFrame) -> list[str]:
    cells = zip(table.gap, table.stderr, _marks(table), strict=True)
    return [f"{gap:.3g} ± {error:.1g}".removesuffix(" ± nan") + mark for gap, error, mark in cells]


def _frontier(result: Result) -> str:
    table = result.table
    shown = table.assign(gap=_estimates(table))[["search", "ablation", "edges", "gap", "circuit"]]
    return f"Loss gap in nats ± standard error on {table.n[0]} test prompts:\n{shown.to_string(index=False)}"


def _gaps(result: Result) -> str:
    assert isinstance(result, AblationResult)
    table, methods = result.table, result.manifest["options"]["methods"]
    ranking = "optimal" if "optimal" in methods else methods[0]
    cells = table.assign(cell=_estimates(table))
    ranked = table[table.method == ranking].sort_values("gap", ascending=False).component
    wide = cells.pivot(index="component", columns="method", values="cell").loc[ranked[:_TOP], methods]
    which = f", for the {_TOP} of {len(ranked)} components with the largest {ranking} gap" * (
        len(ranked) > _TOP
    )
    parts = [
        f"Loss gap in {result._unit} ± standard error on {table.n[0]} test prompts{which}:",
        wide.rename_axis(index=None, columns=None).to_string(),
    ]
    if len(winners := table.winner.value_counts()):
        parts.append(
            "Best on validation prompts: " + ", ".join(f"{name} {n}" for name, n in winners.items()) + "."
        )
    return "\n".join(parts)
