"""The paper's claims, each as one measure of a run, and the rule that judges it. Nothing here needs torch.

The paper's numbers are from the authors' slides and figures for Li and Janson (2024), arXiv:2409.09951.
≈ marks one that we read from a figure, and † one that we have from a third party's summary.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from optablate_lite.api.loading import load_run
from optablate_lite.experiments import measures
from optablate_lite.runs.files import MANIFEST, read_manifest

NOT_RUN = "not run"


@dataclass(frozen=True)
class Claim:
    says: str
    measure: str
    side: str  # "<" or ">": where the claim puts the measure
    bound: float
    paper: float
    mark: str
    runs: tuple[str, ...]  # folders that can test it, from the nearest to the paper's setting
    ours: Callable[[Any], measures.Estimate]  # of one of those runs
    model: str = "gpt2"  # the paper's
    # Why a run cannot refute the claim, if it cannot.
    weakness: Callable[[Any], str] = lambda run: ""
    parts: tuple[str, ...] = ()  # that the run must have
    compares_lenses: bool = False  # those of the folder RUN-lenses; if one is poorly fitted, nothing follows


def verdict(side: str, bound: float, low: float, high: float, refutable: bool) -> str:
    """By the side of `bound` on which the whole 95% interval lies."""
    holds, fails = (high < bound, low > bound) if side == "<" else (low > bound, high < bound)
    return "reproduced" if holds else "differs" if fails and refutable else "inconclusive"


def _spoofing(method: str, name: str, paper: float) -> Claim:
    says, measure = (
        f"Most of {name}'s gap is spoofing",
        f"optimal gap ÷ {method} gap, for the median component on IOI",
    )
    return Claim(says, measure, "<", 0.5, paper, "", ("table1",), partial(measures.median_ratio, method))


def _lower(
    task: str, says: str, measure: str, ours: str, rivals: list[str], paper: float, mark: str
) -> Claim:
    """That the circuit `ours` has a lower gap than each of the `rivals`."""
    circuits = [ours, *rivals]
    curves = tuple("-".join(name.split("-")[:2]) for name in circuits)
    ratio, weak = partial(measures.gap_ratio, circuits), partial(measures.weak_search, task, ours)
    return Claim(
        says, measure, "<", 1, paper, mark, (f"circuits/{task}",), ratio, weakness=weak, parts=curves
    )


def _circuits(task: str, name: str, size: int, manual: float) -> list[Claim]:
    ours, gaps = f"ugs-optimal-{size}", measures.PUBLISHED[task, size]
    others = [ablation for ablation in gaps if ablation != "optimal"]
    return [
        _lower(
            task,
            f"At one size, optimal ablation leaves the smallest gap ({name})",
            f"its gap ÷ the lowest under another ablation, at {size} edges",
            ours,
            [f"ugs-{ablation}-{size}" for ablation in others],
            gaps["optimal"] / min(gaps[ablation] for ablation in others),
            "≈",
        ),
        _lower(
            task,
            f"UGS beats the hand-found circuit with fewer edges ({name})",
            f"optimal gap at {size} edges ÷ the hand-found circuit's",
            ours,
            ["manual-optimal"],
            gaps["optimal"] / manual,
            "≈",
        ),
    ]


def _tracing(says: str, measure: str, name: str, side: str, paper: float) -> Claim:
    runs = tuple(f"tracing/{model}" for model in _MODELS)
    return Claim(says, measure, side, 0, paper, "†", runs, partial(measures.sharpness, name), "gpt2-xl")


def _boost(says: str, measure: str, lens: str, demos: str, paper: float) -> Claim:
    runs = tuple(f"elicitation/{model}" for model in _MODELS)
    ours = partial(measures.boost, lens, demos)
    return Claim(says, measure, ">", 0, paper, "≈", runs, ours, "gpt2-xl", compares_lenses=lens != "oca")


_MODELS = ("gpt2-xl", "gpt2-large", "gpt2-medium", "gpt2")  # a claim takes the first that has been run
_LENSES = tuple(f"lenses/{model}" for model in reversed(_MODELS))
_BOOSTS = "OCA's boost in accuracy − the tuned lens's, averaged over sets"
CLAIMS = [
    _spoofing("zero", "zero ablation", 0.111),
    _spoofing("mean", "mean ablation", 0.330),
    _spoofing("resample", "resampling", 0.177),
    Claim(
        "Optimal ablation ranks components most like CF",
        "its rank correlation with CF − the next best",
        ">",
        0,
        0.907 - 0.833,
        "",
        ("table1",),
        measures.correlation_lead,
    ),
    *_circuits("ioi", "IOI", 500, manual=0.081),
    *_circuits("greater_than", "Greater-Than", 200, manual=0.0155),
    _lower(
        "ioi",
        "UGS beats HCGS, ACDC and EAP (IOI)",
        "its CF gap ÷ the lowest of theirs, at 500 edges",
        "ugs-cf-500",
        [f"{search}-cf-500" for search in ("hcgs", "acdc", "eap")],
        0.17 / 0.35,
        "≈",
    ),
    _lower(
        "ioi",
        "Constants do not make a random circuit good (IOI)",
        "optimal gap of UGS's circuit ÷ a random one's, at 500 edges",
        "ugs-optimal-500",
        ["random-optimal-500"],
        0.07 / 2.723,
        "†",
    ),
    _tracing("OAT has a higher peak", "its largest effect − noise's", "peak", ">", 0.426 - 0.202),
    _tracing(
        "OAT has a lower floor",
        "its middle layers' effect − noise's",
        "floor",
        "<",
        0.017 - 0.070,
    ),
    Claim(
        "The OCA lens predicts better than the tuned lens",
        "its KL ÷ the tuned lens's, summed over layers",
        "<",
        1,
        9.17 / 12.78,
        "≈",
        _LENSES,
        measures.kl_ratio,
    ),
    Claim(
        "The OCA lens is the more faithful",
        "share of layers, interventions and metrics where it is higher",
        ">",
        0.5,
        np.nan,
        "",
        _LENSES,
        measures.share_more_faithful,
    ),
    _boost(
        "After false labels, middle layers know better than the output",
        "OCA's boost in accuracy, averaged over sets",
        "oca",
        "permuted",
        0.48 - 0.42,
    ),
    _boost("OCA elicits more, after true labels", _BOOSTS, "oca - tuned", "correct", 0.57 - 0.55),
    _boost("OCA elicits more, after false labels", _BOOSTS, "oca - tuned", "permuted", 0.48 - 0.465),
]


def scorecard(results: Path) -> pd.DataFrame:
    """A row for each claim, from whichever experiments have finished under `results`."""
    opened, rows = cache(load_run), []
    for claim in CLAIMS:
        row: dict[str, Any] = {"claim": claim.says, "measure": claim.measure, "paper": claim.paper}
        row |= {"mark": claim.mark, "holds_if": f"{claim.side} {claim.bound:g}"}
        folder = next((results / run for run in claim.runs if _finished(results / run, claim.parts)), None)
        rows.append(row | (_judged(claim, folder, opened) if folder else {"verdict": NOT_RUN}))
    if all(row["verdict"] == NOT_RUN for row in rows):
        raise ValueError(f"{results} holds no finished run of `optablate reproduce`, such as table1.")
    columns = ["claim", "measure", "holds_if", "paper", "mark", "ours", "low", "high", "setting", "verdict"]
    return pd.DataFrame(rows, columns=columns).fillna({"setting": ""})


def _finished(folder: Path, parts: tuple[str, ...]) -> bool:
    manifest = read_manifest(folder) if (folder / MANIFEST).exists() else {}
    return bool(manifest.get("complete")) and set(parts) <= set(manifest.get("parts", ()))


def _judged(claim: Claim, folder: Path, opened: Callable[[Path], Any]) -> dict[str, Any]:
    value, low, high = claim.ours(run := opened(folder))
    model, budget = (run.manifest[key]["name"] for key in ("model", "budget"))
    judges_lenses = claim.compares_lenses and Path(model).name == "gpt2-large"
    unfair = measures.weak_lenses(opened(Path(f"{folder}-lenses"))) if judges_lenses else ""
    other = "" if Path(model).name == claim.model else f"{model}, where the paper has {claim.model}"
    weak = [why for why in (other, "a quick run" * (budget == "quick"), claim.weakness(run), unfair) if why]
    setting = "; ".join(weak or [f"the paper's model, at the {budget} budget"])
    judged = "inconclusive" if unfair else verdict(claim.side, claim.bound, low, high, refutable=not weak)
    return {"ours": value, "low": low, "high": high, "setting": setting, "verdict": judged}


def written(card: pd.DataFrame) -> pd.DataFrame:
    """With the columns paper and ours as text."""
    rows = card.to_dict("records")
    paper = ["no number" if np.isnan(row["paper"]) else f"{row['paper']:.3f}" for row in rows]
    paper = [{"≈": f"≈ {x}", "†": f"{x}†"}.get(row["mark"], x) for x, row in zip(paper, rows, strict=True)]
    ours = [f"{r['ours']:.3f} ({r['low']:.3f} to {r['high']:.3f})" * (r["verdict"] != NOT_RUN) for r in rows]
    return card.assign(paper=paper, ours=ours).drop(columns=["mark", "low", "high"])


def report(results: Path) -> str:
    lines = []
    for row in written(scorecard(results)).itertuples():
        lines.append(f"{row.verdict:<14}{row.claim}")
        if row.verdict != NOT_RUN:
            lines += [f"{'':<14}{row.measure} {row.holds_if}: ours {row.ours}, the paper {row.paper}"]
            lines += [f"{'':<14}Setting: {row.setting}"]
    return "\n".join([*lines, "", "Brackets hold 95% intervals. ≈ is read from a figure, and † second-hand."])
