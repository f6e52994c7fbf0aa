"""A finished run in a few lines of text."""

import pandas as pd

from optablate_lite.api.circuit_results import CircuitResult
from optablate_lite.api.results import AblationResult

_TOP = 10


def summarize(result: AblationResult | CircuitResult) -> str:
    return _gaps(result) if isinstance(result, AblationResult) else _frontier(result.table)


def _estimates(table: pd.DataFrame) -> list[str]:
    pairs = zip(table.gap, table.stderr, strict=True)
    return [f"{gap:.3g} ± {error:.1g}".removesuffix(" ± nan") for gap, error in pairs]


def _frontier(table: pd.DataFrame) -> str:
    shown = table.assign(gap=_estimates(table))[["search", "ablation", "edges", "gap", "circuit"]]
    return f"Loss gap in nats ± standard error on {table.n[0]} test prompts:\n{shown.to_string(index=False)}"


def _gaps(result: AblationResult) -> str:
    table, methods = result.table, result.manifest["options"]["methods"]
    ranking = "optimal" if "optimal" in methods else methods[0]
    cells = table.assign(cell=_estimates(table))
    ranked = table[table.method == ranking].sort_values("gap", ascending=False).component
    wide = cells.pivot(index="component", columns="method", values="cell").loc[ranked[:_TOP], methods]
    which = f", for the {_TOP} of {len(ranked)} components with the largest {ranking} gap" * (
        len(ranked) > _TOP
    )
    parts = [
        f"Loss gap in nats ± standard error on {table.n[0]} test prompts{which}:",
        wide.rename_axis(index=None, columns=None).to_string(),
    ]
    if len(winners := table.winner.value_counts()):
        parts.append(
            "Best on validation prompts: " + ", ".join(f"{name} {n}" for name, n in winners.items()) + "."
        )
    for name, extra in result.tables.items():
        if name in ("table1", "optimizers"):
            parts.append("\n" + extra.to_string(index=False, float_format="{:.3g}".format))
    return "\n".join(parts)
