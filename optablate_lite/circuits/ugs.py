"""Uniform gradient sampling, or UGS (Li and Janson 2024), and the same search with hard-concrete gates.

Each edge is kept with probability θ = sigmoid(logit). What it is worth, L(kept) − L(ablated), is the mean of
∂L/∂α over a uniform α. So now and then UGS gives an edge a uniform α, and reads its gradient there.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from optablate_lite.circuits.eap import eap_ig
from optablate_lite.circuits.gates import Gates, GateSearch, Logits, Noise, gate_prompts
from optablate_lite.circuits.search import Frontier, Search, SearchInputs
from optablate_lite.optimize.checkpoint import Checkpoint


@dataclass(frozen=True)
class UniformGates:
    """α is uniform with probability w = window · θ(1 − θ), is 1 with probability θ − w/2, and is otherwise 0.

    The paper's window is 1, and 2 is the widest possible.
    """

    window: float = 1.0

    def sample(self, logits: Logits, noise: Noise) -> tuple[Tensor, Tensor]:
        theta = logits.sigmoid()
        width = self.window * theta * (1 - theta)
        alpha = (0.5 + (theta - noise) / width).clamp(0, 1)
        # The chain rule asks for dθ/dlogit = θ(1 − θ), and a uniform α comes `window` times as often as that.
        return alpha, ((alpha > 0) & (alpha < 1)) / self.window

    def cost(self, logits: Logits) -> Tensor:
        return logits.sigmoid()


@dataclass(frozen=True)
class HardConcreteGates:
    """The gates of Louizos et al. (2018): a noisy sigmoid, stretched to (low, high) and cut to [0, 1]."""

    temperature: float = 2 / 3
    low: float = -0.1
    high: float = 1.1

    def sample(self, logits: Logits, noise: Noise) -> tuple[Tensor, Tensor]:
        """Here α is a function of the logit, so the factor is dα/dlogit."""
        stretch = self.high - self.low
        soft = ((logits - noise.logit()) / self.temperature).sigmoid()
        alpha = (self.low + stretch * soft).clamp(0, 1)
        return alpha, ((alpha > 0) & (alpha < 1)) * stretch * soft * (1 - soft) / self.temperature

    def cost(self, logits: Logits) -> Tensor:
        """The probability that α is above 0."""
        return (logits - self.temperature * math.log(-self.low / self.high)).sigmoid()


def ugs(inputs: SearchInputs, checkpoint: Checkpoint) -> Frontier:
    """Search with uniform gates."""
    window = inputs.budget.gates[inputs.curve.ablation].window
    return _from_attributions(UniformGates(window), inputs, checkpoint)


def hcgs(inputs: SearchInputs, checkpoint: Checkpoint) -> Frontier:
    """Search with hard-concrete gates, which is hard-concrete gradient sampling (HCGS)."""
    return _from_attributions(HardConcreteGates(), inputs, checkpoint)


def _from_attributions(gates: Gates, inputs: SearchInputs, checkpoint: Checkpoint) -> Frontier:
    assert inputs.attributions is not None
    ranking = inputs.attributions.mean_absolute
    schedule = inputs.budget.gates[inputs.curve.ablation]
    sizes = inputs.curve.sizes
    return GateSearch(inputs.problem, gates, ranking, inputs.spread, sizes, schedule, checkpoint).run()


UGS = Search(ugs, gate_prompts, attribute=eap_ig, trains_constants=True)
HCGS = Search(hcgs, gate_prompts, attribute=eap_ig, trains_constants=True)
