"""The paper's claims, each as one measure of a run and a bound on that measure.

The paper's numbers are from the authors' slides, figures and raw results for Li and Janson (2024),
arXiv:2409.09951.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from optablate_lite.scorecard import measures, published
from optablate_lite.scorecard.contests import HAND_FOUND, Contest

Side = Literal["<", ">"]

# The marks of the paper's numbers that the authors did not print.
FROM_FIGURE = "≈"
SECOND_HAND = "†"

# A claim takes the first of its runs that has finished.
LARGEST_FIRST = ("gpt2-xl", "gpt2-large", "gpt2-medium", "gpt2")
LENS_RUNS = tuple(f"lenses/{model}" for model in reversed(LARGEST_FIRST))

# The chapters that test claims, each with its file and the topic that the scorecard lists it under.
CHAPTERS = {
    4: ("04_table_1.ipynb", "Single components"),
    7: ("07_circuit_curves.ipynb", "Circuits"),
    8: ("08_causal_tracing.ipynb", "Causal tracing"),
    9: ("09_lenses.ipynb", "Lenses"),
    10: ("10_faithfulness.ipynb", "Lenses"),
    11: ("11_elicitation.ipynb", "Elicitation"),
}
ABBREVIATIONS = {
    "ACDC": "automatic circuit discovery",
    "CF": "counterfactual ablation",
    "EAP": "edge attribution patching",
    "HCGS": "hard-concrete gradient sampling",
    "IOI": "indirect object identification",
    "KL": "Kullback-Leibler divergence",
    "OAT": "optimal ablation tracing",
    "OCA": "optimal constant attention",
    "UGS": "uniform gradient sampling",
}


@dataclass(frozen=True, kw_only=True)
class Claim:
    """A statement of the paper, which holds if its measure is on one `side` of a `bound`."""

    says: str
    measure: str  # in words
    estimate: Callable[[Any], measures.Estimate]  # computes the measure from a run
    side: Side
    bound: float
    paper: float  # the measure in the paper
    paper_for: Callable[[Any], float] | None = None  # the same, over no more than a given run covers
    mark: str = ""
    model: str = "gpt2"  # the paper's
    runs: tuple[str, ...]  # the folders that can test it, starting with the nearest to the paper's setting
    testable: Callable[[Any], bool] = lambda run: True  # whether such a run has what the measure needs
    weakness: Callable[[Any], str] = lambda run: ""  # says why a run cannot refute it, if it cannot
    compares_lenses: bool = False  # If so, and either lens is poorly fitted, nothing follows.
    chapter: int

    @property
    def topic(self) -> str:
        """The heading that the scorecard lists this claim under."""
        _, topic = CHAPTERS[self.chapter]
        return topic

    @property
    def evidence(self) -> str:
        """A link to the section of the book that shows this claim's numbers."""
        file, _ = CHAPTERS[self.chapter]
        return f"{file}#compared-with-the-paper"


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
        chapter=4,
    )


def _wins(says: str, measure: str, contest: Contest) -> Claim:
    """Claim that a curve of circuits wins a `contest`, as it does in the paper."""
    return Claim(
        says=says,
        measure=measure,
        estimate=contest.estimate,
        side="<",
        bound=1,
        paper=contest.published(contest.sizes),
        paper_for=lambda run: contest.published(contest.stored_sizes(run)),
        runs=(f"circuits/{contest.task}",),
        testable=contest.is_stored,
        weakness=contest.weakness,
        chapter=7,
    )


def _smallest_gap(task: str, name: str, sizes: tuple[int, ...]) -> Claim:
    """Claim that UGS's circuits have a lower gap under optimal ablation than under the three others."""
    return _wins(
        says=f"At every size, optimal ablation leaves the smallest gap ({name})",
        measure=f"optimal gap ÷ the lowest under another ablation, at the least favourable size, on {name}",
        contest=Contest(task, "ugs-optimal", ("ugs-cf", "ugs-mean", "ugs-resample"), sizes),
    )


def _beats_hand_found(task: str, name: str, size: int) -> Claim:
    """Claim that UGS's circuit of `size` edges has a lower optimal gap than the larger, hand-found one."""
    return _wins(
        says=f"UGS beats the hand-found circuit with fewer edges ({name})",
        measure=f"optimal gap of UGS's {size} edges ÷ the hand-found circuit's, on {name}",
        contest=Contest(task, "ugs-optimal", (HAND_FOUND,), (size,)),
    )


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
        chapter=8,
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
        chapter=11,
    )


CLAIMS = [
    _mostly_spoofing("zero", "zero ablation", paper=0.111),
    _mostly_spoofing("mean", "mean ablation", paper=0.330),
    _mostly_spoofing("resample", "resampling", paper=0.177),
    Claim(
        says="Optimal ablation ranks components most like CF",
        measure="optimal ablation's rank correlation with CF, minus the next best method's",
        estimate=measures.correlation_lead,
        side=">",
        bound=0,
        paper=0.907 - 0.833,
        runs=("table1",),
        chapter=4,
    ),
    _smallest_gap("ioi", "IOI", sizes=(100, 250, 500, 1000)),
    _smallest_gap("greater_than", "Greater-Than", sizes=(100, 200, 400)),
    _beats_hand_found("ioi", "IOI", size=500),
    _beats_hand_found("greater_than", "Greater-Than", size=200),
    _wins(
        says="UGS beats HCGS, ACDC and EAP (IOI)",
        measure="UGS's CF gap ÷ the lowest of HCGS, ACDC and EAP, at the least favourable size, on IOI",
        contest=Contest("ioi", "ugs-cf", ("hcgs-cf", "acdc-cf", "eap-cf"), (250, 500)),
    ),
    Claim(
        says="Constants do not make a random circuit good (IOI)",
        measure="optimal gap of UGS's circuit ÷ random circuits' mean gap, on IOI, after equally short fits",
        estimate=measures.control_ratio,
        side="<",
        bound=1,
        paper=published.CONTROL_GAPS["ugs"] / published.CONTROL_GAPS["random"],
        mark=SECOND_HAND,
        runs=("circuits/ioi-control",),
        testable=measures.has_fitted_control,
        weakness=measures.weak_control,
        chapter=7,
    ),
    _sharper_trace(
        says="OAT has a higher peak than noise",
        measure="the largest effect under OAT − that under noise",
        feature="peak",
        side=">",
        paper=0.426 - 0.202,
    ),
    _sharper_trace(
        says="OAT has a lower floor than noise",
        measure="the middle layers' effect under OAT − that under noise",
        feature="floor",
        side="<",
        paper=0.017 - 0.070,
    ),
    Claim(
        says="The OCA lens predicts better than the tuned lens",
        measure="the OCA lens's KL ÷ the tuned lens's, each summed over layers",
        estimate=measures.kl_ratio,
        side="<",
        bound=1,
        paper=published.SUMMED_KL["oca"] / published.SUMMED_KL["tuned"],
        runs=LENS_RUNS,
        chapter=9,
    ),
    Claim(
        says="The OCA lens is the more faithful",
        measure="the share of comparisons in which the OCA lens is more faithful than the tuned lens",
        estimate=measures.share_more_faithful,
        side=">",
        bound=0.5,
        paper=published.FAITHFULNESS_WINS / published.FAITHFULNESS_COMPARISONS,
        runs=LENS_RUNS,
        chapter=10,
    ),
    _positive_boost(
        says="After false labels, middle layers know better than the output",
        measure="the OCA lens's boost in accuracy, after false labels",
        lens="oca",
        demos="permuted",
        paper=0.48 - 0.42,
    ),
    _positive_boost(
        says="The OCA lens elicits more than the tuned lens, after true labels",
        measure="the OCA lens's boost − the tuned lens's, after true labels",
        lens="oca - tuned",
        demos="correct",
        paper=0.57 - 0.55,
    ),
    _positive_boost(
        says="The OCA lens elicits more than the tuned lens, after false labels",
        measure="the OCA lens's boost − the tuned lens's, after false labels",
        lens="oca - tuned",
        demos="permuted",
        paper=0.48 - 0.465,
    ),
]
