"""The rule that judges a claim, and the scorecard that it gives."""

import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from optablate_lite.loading import load_run
from optablate_lite.runs.folder import MANIFEST, read_manifest
from optablate_lite.scorecard.claims import CLAIMS, FROM_FIGURE, Claim, Side
from optablate_lite.scorecard.measures import weak_lenses

NOT_RUN = "not run"
COLUMNS = ["claim", "measure", "holds_if", "paper", "mark", "ours", "low", "high", "setting", "verdict"]


def verdict(side: Side, bound: float, low: float, high: float, refutable: bool) -> str:
    """Judge the claim that a measure is on one `side` of `bound` by its interval, from `low` to `high`.

    The claim is "reproduced" if the whole interval is on that side, which is "<" or ">". It "differs" if the
    whole interval is on the other side and the setting is strong enough to make it `refutable`. Otherwise it
    is "inconclusive".
    """
    below = high < bound
    above = low > bound
    holds = below if side == "<" else above
    fails = above if side == "<" else below
    if holds:
        return "reproduced"
    if fails and refutable:
        return "differs"
    return "inconclusive"


def judge(results: str | Path) -> pd.DataFrame:
    """Return the scorecard: a row for each claim, judged by the finished runs in the folder `results`.

    The columns are the claim, its measure, the bound on it (holds_if), the paper's number and its mark, our
    number (ours) with its 95% interval from low to high, our setting, and the verdict. The mark ≈ is on a
    number read from a figure, and † on one from a third party's summary.
    """
    open_run = cache(load_run)  # Several claims share each run.
    rows = []
    for claim in CLAIMS:
        row = {
            "claim": claim.says,
            "measure": claim.measure,
            "holds_if": f"{claim.side} {claim.bound:g}",
            "paper": claim.paper,
            "mark": claim.mark,
            "setting": "",
            "verdict": NOT_RUN,
        }
        folder = _first_finished(claim, Path(results))
        if folder is not None:
            row |= _outcome(claim, folder, open_run)
        rows.append(row)
    if all(row["verdict"] == NOT_RUN for row in rows):
        raise ValueError(f"{results} holds no finished run of `optablate reproduce`, such as table1.")
    return pd.DataFrame(rows, columns=COLUMNS)


def _first_finished(claim: Claim, results: Path) -> Path | None:
    """Return the folder of the first of the claim's runs that is complete and has all the parts it needs."""
    for name in claim.runs:
        folder = results / name
        if not (folder / MANIFEST).exists():
            continue
        manifest = read_manifest(folder)
        if manifest.get("complete") and set(claim.parts) <= set(manifest.get("parts", ())):
            return folder
    return None


def _outcome(claim: Claim, folder: Path, open_run: Callable[[Path], Any]) -> dict[str, Any]:
    """Return our side of a claim's row, from the run in `folder`."""
    run = open_run(folder)
    value, low, high = claim.estimate(run)
    model = run.manifest["model"]["name"]
    budget = run.manifest["budget"]["name"]

    weaknesses = []
    if Path(model).name != claim.model:
        weaknesses.append(f"{model}, where the paper has {claim.model}")
    if budget == "quick":
        weaknesses.append("a quick run")
    own_weakness = claim.weakness(run)
    if own_weakness:
        weaknesses.append(own_weakness)
    conclusion = verdict(claim.side, claim.bound, low, high, refutable=not weaknesses)

    # The paper's KL that we hold our lenses against is GPT-2 large's.
    if claim.compares_lenses and Path(model).name == "gpt2-large":
        weak_lens = weak_lenses(open_run(Path(f"{folder}-lenses")))
        if weak_lens:
            weaknesses.append(weak_lens)
            conclusion = "inconclusive"

    setting = "; ".join(weaknesses) or f"the paper's model, at the {budget} budget"
    return {"ours": value, "low": low, "high": high, "setting": setting, "verdict": conclusion}


def as_text(card: pd.DataFrame) -> pd.DataFrame:
    """Return the table of `judge` with text in the columns paper and ours, in place of mark, low and high."""
    paper = []
    ours = []
    for row in card.to_dict("records"):
        paper.append(_with_mark(row["paper"], row["mark"]))
        if row["verdict"] == NOT_RUN:
            ours.append("")
        else:
            ours.append(f"{row['ours']:.3f} ({row['low']:.3f} to {row['high']:.3f})")
    return card.assign(paper=paper, ours=ours).drop(columns=["mark", "low", "high"])


def _with_mark(number: float, mark: str) -> str:
    if math.isnan(number):
        return "no number"
    return f"{mark} {number:.3f}" if mark == FROM_FIGURE else f"{number:.3f}{mark}"


def report(results: str | Path) -> str:
    """Return the scorecard of the runs in the folder `results` as the text that `optablate claims` prints."""
    width = 14  # of the column of verdicts
    indent = " " * width
    lines = []
    for row in as_text(judge(results)).itertuples():
        lines.append(f"{row.verdict:<{width}}{row.claim}")
        if row.verdict != NOT_RUN:
            lines.append(f"{indent}{row.measure} {row.holds_if}: ours {row.ours}, the paper {row.paper}")
            lines.append(f"{indent}Setting: {row.setting}")
    return "\n".join([*lines, "", "Brackets hold 95% intervals. ≈ is read from a figure, and † second-hand."])
