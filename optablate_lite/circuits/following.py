"""How constants follow a circuit that is still changing, in a search under optimal ablation.

A constant has two jobs. It stands in for its source, and all the constants together give each later sublayer
the bias that suits it best. For the second job they move far from their sources' values. Then to open or shut
a gate jolts its destination's bias, and the search judges the edge by that jolt, and not by what it carries.

So a search keeps the two jobs apart:

- each constant follows its source's mean, over the tokens at which that source matters;
- gradient steps train *biases*, which reach the later sublayers whatever the gates do.

A circuit's own constants are then fitted afresh, with no biases. None of this is in the paper.
"""

from collections.abc import Sequence

import torch

from optablate_lite.circuits.constants import with_shift
from optablate_lite.circuits.masked import WeightedDeviations
from optablate_lite.circuits.network import Network
from optablate_lite.circuits.replacements import Biased, Constants
from optablate_lite.optimize.optimizers import Point

_FOLLOWING_RATE = 0.05  # the share of the way to its source's mean that a constant goes in a step
_REACH = 2.5  # of a sublayer's biases, in units of its spread
_TINY = 1e-20


def biased(start: Constants, shift: Point, biases: Point) -> Biased:
    """The constants at `shift` from their start, with these biases at every position but BOS."""
    return Biased(with_shift(start, shift), with_shift(torch.zeros_like(start), biases))


def step_towards_sources(network: Network, parts: Sequence[WeightedDeviations]) -> Point:
    """How far each constant moves after one batch. It stays put if the loss did not depend on its source."""
    sums = torch.stack([part.sums for part in parts]).sum(0)
    weights = torch.stack([part.weights for part in parts]).sum(0)
    mean_deviations = sums / (weights[:, None] + _TINY)
    return _FOLLOWING_RATE * network.as_constants(mean_deviations)


def within_reach(biases: Point, spread: Point, widths: list[int]) -> Point:
    """Scale each sublayer's biases down, if need be, to _REACH times its spread.

    The gates' noise never fades, so the biases wander wherever the gap is flat. Layer norm hides their
    growth, and after some thousand steps they would drown the circuit's edges.

    Args:
        widths: How many of the unknowns belong to each sublayer.
    """
    limited = []
    for own_biases, own_spread in zip(biases.split(widths), spread.split(widths), strict=True):
        reach = _REACH * own_spread.norm()
        length = own_biases.norm()
        limited.append(torch.where(length > reach, own_biases * (reach / length), own_biases))
    return torch.cat(limited)
