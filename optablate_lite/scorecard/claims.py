"""The paper's claims, each as one measure of a run and a bound on that measure.

The paper's numbers are from the authors' slides and figures for Li and Janson (2024), arXiv:2409.09951.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from optablate_lite.scorecard import measures

Side = Literal["<", ">"]

# The marks of the paper's numbers that the authors did not print.
FROM_FIGURE = "≈"
SECOND_HAND = "†"

# A claim takes the first of its runs that has finished.
LARGEST_FIRST = ("gpt2-xl", "gpt2-large", "gpt2-medium", "gpt2")
LENS_RUNS = tuple(f"lenses/{model}" for model in reversed(LARGEST_FIRST))


@dataclass(frozen=True, kw_only=True)
class Claim:
    """A statement of the paper, which holds if its measure is on one `side` of a `bound`."""

    says: str
    measure: str  # in words
    estimate: Callable[[Any], measures.Estimate]  # computes the measure from a run
    side: Side
    bound: float
    paper: float  # the measure in the paper, or NaN if it gives none
    mark: str = ""
    model: str = "gpt2"  # the paper's
    runs: tuple[str, ...]  # the folders that can test it, starting with the nearest to the paper's setting
    parts: tuple[str, ...] = ()  # what such a run must have finished
    weakness: Callable[[Any], str] = lambda run: ""  # says why a run cannot refute it, if it cannot
    compares_lenses: bool = False  # If so, and either lens is poorly fitted, nothing follows.


def _mostly_spoofing(method: str, name: str, paper: float) -> Claim:
    """Claim that the best constant avoids more than half of the gap under `method`."""
    return Claim(
        says=f"Most of {name}'s gap is spoofing",
        measure=f"optimal gap ÷ {method} gap, for the median component on IOI",
        estimate=partial(measures.median_ratio, method),
        side="<",
        bound=0.5,
        paper=paper,
        runs=("table1",),
    )


def _better_circuit(
    says: str, measure: str, task: str, circuit: str, rivals: list[str], paper: float, mark: str = FROM_FIGURE
) -> Claim:
    """Claim that `circuit` has a lower gap than each of its `rivals`, which are named like "ugs-cf-500"."""
    circuits = [circuit, *rivals]
    return Claim(
        says=says,
        measure=measure,
        estimate=partial(measures.gap_ratio, circuits),
        side="<",
        bound=1,
        paper=paper,
        mark=mark,
        runs=(f"circuits/{task}",),
        # A part of a run is one search under one ablation, such as "ugs-cf".
        parts=tuple("-".join(name.split("-")[:2]) for name in circuits),
        weakness=partial(measures.weak_search, task, circuit),
    )


def _optimal_circuit_claims(task: str, name: str, size: int, hand_found_gap: float) -> list[Claim]:
    """Claim that UGS under optimal ablation beats both the other ablations and the hand-found circuit."""
    gaps = measures.PUBLISHED_GAPS[task, size]
    others = [ablation for ablation in gaps if ablation != "optimal"]
    return [
        _better_circuit(
            says=f"At one size, optimal ablation leaves the smallest gap ({name})",
            measure=f"its gap ÷ the lowest under another ablation, at {size} edges",
            task=task,
            circuit=f"ugs-optimal-{size}",
            rivals=[f"ugs-{ablation}-{size}" for ablation in others],
            paper=gaps["optimal"] / min(gaps[ablation] for ablation in others),
        ),
        _better_circuit(
            says=f"UGS beats the hand-found circuit with fewer edges ({name})",
            measure=f"optimal gap at {size} edges ÷ the hand-found circuit's",
            task=task,
            circuit=f"ugs-optimal-{size}",
            rivals=["manual-optimal"],
            paper=gaps["optimal"] / hand_found_gap,
        ),
    ]


def _sharper_trace(says: str, measure: str, feature: str, side: Side, paper: float) -> Claim:
    """Claim that a `feature` of the effects is higher or lower under OAT than under noise."""
    return Claim(
        says=says,
        measure=measure,
        estimate=partial(measures.sharpness, feature),
        side=side,
        bound=0,
        paper=paper,
        mark=SECOND_HAND,
        model="gpt2-xl",
        runs=tuple(f"tracing/{model}" for model in LARGEST_FIRST),
    )


def _positive_boost(says: str, measure: str, lens: str, demos: str, paper: float) -> Claim:
    """Claim that the boost of the lens "oca", or the difference "oca - tuned", is above zero."""
    return Claim(
        says=says,
        measure=measure,
        estimate=partial(measures.boost, lens, demos),
        side=">",
        bound=0,
        paper=paper,
        mark=FROM_FIGURE,
        model="gpt2-xl",
        runs=tuple(f"elicitation/{model}" for model in LARGEST_FIRST),
        compares_lenses=lens != "oca",
    )


CLAIMS = [
    _mostly_spoofing("zero", "zero ablation", paper=0.111),
    _mostly_spoofing("mean", "mean ablation", paper=0.330),
    _mostly_spoofing("resample", "resampling", paper=0.177),
    Claim(
        says="Optimal ablation ranks components most like CF",
        measure="its rank correlation with CF − the next best",
        estimate=measures.correlation_lead,
        side=">",
        bound=0,
        paper=0.907 - 0.833,
        runs=("table1",),
    ),
    *_optimal_circuit_claims("ioi", "IOI", size=500, hand_found_gap=0.081),
    *_optimal_circuit_claims("greater_than", "Greater-Than", size=200, hand_found_gap=0.0155),
    _better_circuit(
        says="UGS beats HCGS, ACDC and EAP (IOI)",
        measure="its CF gap ÷ the lowest of theirs, at 500 edges",
        task="ioi",
        circuit="ugs-cf-500",
        rivals=["hcgs-cf-500", "acdc-cf-500", "eap-cf-500"],
        paper=0.17 / 0.35,
    ),
    _better_circuit(
        says="Constants do not make a random circuit good (IOI)",
        measure="optimal gap of UGS's circuit ÷ a random one's, at 500 edges",
        task="ioi",
        circuit="ugs-optimal-500",
        rivals=["random-optimal-500"],
        paper=0.07 / 2.723,
        mark=SECOND_HAND,
    ),
    _sharper_trace(
        says="OAT has a higher peak",
        measure="its largest effect − noise's",
        feature="peak",
        side=">",
        paper=0.426 - 0.202,
    ),
    _sharper_trace(
        says="OAT has a lower floor",
        measure="its middle layers' effect − noise's",
        feature="floor",
        side="<",
        paper=0.017 - 0.070,
    ),
    Claim(
        says="The OCA lens predicts better than the tuned lens",
        measure="its KL ÷ the tuned lens's, summed over layers",
        estimate=measures.kl_ratio,
        side="<",
        bound=1,
        paper=9.17 / 12.78,
        mark=FROM_FIGURE,
        runs=LENS_RUNS,
    ),
    Claim(
        says="The OCA lens is the more faithful",
        measure="share of layers, interventions and metrics where it is higher",
        estimate=measures.share_more_faithful,
        side=">",
        bound=0.5,
        paper=math.nan,
        runs=LENS_RUNS,
    ),
    _positive_boost(
        says="After false labels, middle layers know better than the output",
        measure="OCA's boost in accuracy, averaged over sets",
        lens="oca",
        demos="permuted",
        paper=0.48 - 0.42,
    ),
    _positive_boost(
        says="OCA elicits more, after true labels",
        measure="OCA's boost in accuracy − the tuned lens's, averaged over sets",
        lens="oca - tuned",
        demos="correct",
        paper=0.57 - 0.55,
    ),
    _positive_boost(
        says="OCA elicits more, after false labels",
        measure="OCA's boost in accuracy − the tuned lens's, averaged over sets",
        lens="oca - tuned",
        demos="permuted",
        paper=0.48 - 0.465,
    ),
]
