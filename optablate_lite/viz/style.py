"""How each ablation method and each search looks, through the whole book."""

from collections.abc import Iterable
from typing import NamedTuple


class Style(NamedTuple):
    label: str
    color: str
    marker: str
    replacement: str
    total: bool = True


# Okabe and Ito's palette, which colour-blind readers can tell apart.
STYLES = {
    "zero": Style("Zero", "#E69F00", "s", "zeros"),
    "mean": Style("Mean", "#0072B2", "o", "its mean"),
    "resample": Style("Resample", "#CC79A7", "^", "its value on a random prompt"),
    "cf_mean": Style("CF-mean", "#56B4E9", "v", "its mean on twin prompts"),
    "optimal": Style("Optimal", "#D55E00", "D", "the best constant"),
    "cf": Style("CF", "#009E73", "P", "its value on a twin prompt", total=False),
}
TRACERS = {
    "gnt": Style("Gaussian noise (GNT)", "#4B5563", "o", "itself plus noise", total=False),
    "oat": STYLES["optimal"]._replace(label="Optimal ablation (OAT)"),
}
LENSES = {
    "logit": STYLES["zero"]._replace(label="Logit"),
    "tuned": Style("Tuned", "#4B5563", "P", "an affine map"),
    "mean": STYLES["mean"],
    "resample": STYLES["resample"],
    "oca": STYLES["optimal"]._replace(label="OCA"),
}
DEMOS = {"correct": "True labels", "permuted": "False labels"}


class SearchStyle(NamedTuple):
    label: str
    marker: str
    line: str = ""
    size: float = 5


# Colour is taken by the ablation, so searches differ in marker and line.
SEARCHES = {
    "ugs": SearchStyle("UGS", "o", "-"),
    "ugs_round2": SearchStyle("UGS, round 2", "P", "--", size=7),
    "hcgs": SearchStyle("HCGS", "s", "--"),
    "acdc": SearchStyle("ACDC", "D", "-."),
    "eap_ig": SearchStyle("EAP-IG", "^", ":"),
    "eap": SearchStyle("EAP", "v", "-"),
    "manual": SearchStyle("Hand-found", "*", size=12),
    "given": SearchStyle("Given circuit", "*", size=12),
    "random": SearchStyle("Random", "x", size=7),
}
INK, GREY, PALE = "#222832", "#6B7280", "#E5E7EB"


def in_order(methods: Iterable[str]) -> list[str]:
    """The distinct `methods`, in the order of the paper's Table 1."""
    present = set(methods)
    if not present:
        raise ValueError("There is nothing to show: the table is empty.")
    if unknown := present - set(STYLES):
        raise ValueError(f"Unknown method {min(unknown)!r}. The methods are {', '.join(STYLES)}.")
    return [method for method in STYLES if method in present]
