"""A finished run in a few lines of text."""

from optablate_lite.api.results import AblationResult

_TOP = 10


def summarize(result: AblationResult) -> str:
    table, methods = result.table, result.manifest["options"]["methods"]
    ranking = "optimal" if "optimal" in methods else methods[0]
    cells = table.assign(
        cell=[
            f"{gap:.3g} ± {error:.1g}".removesuffix(" ± nan")
            for gap, error in zip(table.gap, table.stderr, strict=True)
        ]
    )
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
