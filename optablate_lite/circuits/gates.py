"""The step that UGS and HCGS share: gradient descent on a logit for each edge, to lower gap + λ · size.

Each edge has a random *gate* α, which is open with a probability of about θ = sigmoid(logit). The circuit
itself is the edges with the highest logits. There are two parts, which `walk.py` puts in a loop:

1. `gate_step` takes one step of Adam on the logits, at a given λ, which is the *price* of an edge.
   After it, `softened` keeps the gates from growing sure too soon.
2. The user asks for a size and not for a price. So before each step, `planned_size` says what the expected
   size should be after it, and `find_price` finds the λ at which the step gets there.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.circuits.budgets import GateSchedule
from optablate_lite.circuits.graph import Graph
from optablate_lite.optimize.optimizers import Adam, AdamState, debiased, moving_average

Logits = Float[Tensor, " edge"]
Noise = Float[Tensor, "prompt edge"]

MAX_LOGIT = 7.0  # in either direction, so that no edge is ever beyond recall
_PRICE_RANGE = (1e-9, 10.0)
_BISECTIONS = 12
_LEAST_SIZE = 1e-3  # so that ratios of sizes are finite
_PRICE_DECAY = 0.9  # of the moving average of λ
_MAX_PACE = 0.4  # of the fastest that Adam could shrink the circuit; any faster, and all edges fall alike


class Gates(Protocol):
    """A kind of random gate, which is all that UGS and HCGS differ in."""

    def sample(self, logits: Logits, noise: Noise) -> tuple[Tensor, Tensor]:
        """Return α from uniform noise, and the factor that turns ∂gap/∂α into an estimate of ∂gap/∂logit."""

    def cost(self, logits: Logits) -> Tensor:
        """Return the share of the price that each edge pays."""


# 1. The step on the gates.


@dataclass(frozen=True)
class GateState:
    """The logits, with what Adam and the control of the price remember."""

    logits: Logits
    adam: AdamState
    price_average: Float[Tensor, ""]

    @classmethod
    def at(cls, logits: Logits) -> Self:
        """The state before the first step."""
        return cls(logits, Adam().init(logits), logits.new_zeros(()))

    @property
    def recent_price(self) -> float:
        """The moving average of λ, which is noisy from step to step. It is 0 before the first."""
        return float(debiased(self.price_average, _PRICE_DECAY, self.adam.count)) if self.adam.count else 0.0


def gate_step(state: GateState, adam: Adam, gradient: Logits, cost_slope: Logits, price: float) -> GateState:
    """Take one step down gap + λ · Σ cost, whose slope in the logits is gradient + λ · cost_slope.

    The gap's `gradient` is a noisy estimate, which Adam's first moment averages over steps. The second term
    is exact, and joins that moment unaveraged, as Adam's `penalty`. So a new λ has its effect at once.
    """
    step, adam_state = adam.update(gradient[None], state.adam, state.logits, penalty=price * cost_slope)
    price_average = moving_average(state.price_average, step.new_tensor(price), _PRICE_DECAY)
    return GateState(state.logits - step, adam_state, price_average)


def logits_by_rank(scores: Logits, size: float, slope: float) -> Logits:
    """Give each edge the logit slope · log(size / rank), which is 0 for the last of the top `size` edges."""
    ranks = scores.argsort(descending=True, stable=True).argsort() + 1
    return (slope * (size / ranks).log()).clamp(-MAX_LOGIT, MAX_LOGIT)


def softened(logits: Logits, pull: float, slope: float) -> Logits:
    """Move the logits a share `pull` of the way to `logits_by_rank`. That keeps their order and their signs.

    Left to Adam, nearly every logit soon reaches a limit, and few gates still learn. This keeps the edges at
    the border of the circuit unsure, however long the search takes.
    """
    within_limits = logits.clamp(-MAX_LOGIT, MAX_LOGIT)
    if not pull:
        return within_limits
    return within_limits.lerp(logits_by_rank(logits, int((logits > 0).sum()) + 0.5, slope), pull)


# 2. The control of the price.


@dataclass(frozen=True)
class ExpectedSize:
    """The number of edges that the gates keep on average, and its slope in each θ."""

    theta: Float[Tensor, " edge"]
    value: float
    slopes: Float[Tensor, " edge"]

    @classmethod
    def of_all_edges(cls, logits: Logits) -> Self:
        """Σθ, which is what the paper's price is paid on."""
        theta = logits.sigmoid()
        return cls(theta, float(theta.sum()), torch.ones_like(theta))

    @classmethod
    def after_pruning(cls, logits: Logits, graph: Graph) -> Self:
        """Count only the edges that do not dangle, as a circuit's size does.

        So a head's last edge out pays for all its edges in, and a head has to be worth all that it takes.
        """
        theta = logits.sigmoid()
        slopes, value = torch.func.grad_and_value(graph.expected_size)(graph.matrix(theta))
        return cls(theta, float(value), graph.values(slopes))

    def at(self, logits: Logits) -> float:
        """The expected size at nearby logits."""
        return self.value + float(self.slopes @ (logits.sigmoid() - self.theta))


def one_step_nearer(now: float, size: float, horizon: float) -> float:
    """The first of `horizon` steps that lead from `now` to `size`, each by the same ratio."""
    now = max(now, _LEAST_SIZE)
    ratio: float = (size / now) ** (1 / max(horizon, 1))
    return now * ratio


def planned_size(expected: ExpectedSize, size: float, horizon: float, rate: float) -> float:
    """The expected size to aim for in this step, on the way from S to `size` in `horizon` steps.

    Adam moves a logit by about `rate` at most, and so S by rate · Σ slope · θ(1 − θ). S may fall by only a
    share of that.
    """
    fastest_fall = rate * float(expected.slopes @ (expected.theta * (1 - expected.theta)))
    return max(one_step_nearer(expected.value, size, horizon), expected.value - _MAX_PACE * fastest_fall)


def find_price(size_after: Callable[[float], float], planned: float) -> float:
    """Solve size_after(λ) = planned, by bisection on log λ. A higher λ leaves fewer edges.

    If no λ in the range gets there, this gives the nearer end, and later steps make up the difference.
    """
    low, high = _PRICE_RANGE
    for _ in range(_BISECTIONS):
        price = math.sqrt(low * high)
        if size_after(price) > planned:
            low = price
        else:
            high = price
    return price


# The paper's two further terms.


def regularized(gradient: Logits, state: GateState, graph: Graph, schedule: GateSchedule) -> Logits:
    """Add the price of heads to the gap's gradient, and clip it. Only the paper's schedule does either."""
    head_price = min(state.recent_price / 2, schedule.head_price)
    if head_price:
        gradient = gradient + head_price * torch.func.grad(_heads_in_use)(state.logits, graph)
    if not gradient.isfinite().all():
        raise ValueError("The gradient of the loss is NaN or infinite for some edge.")
    if schedule.max_gradient_norm is not None:
        gradient = gradient * (schedule.max_gradient_norm / gradient.norm()).clamp(max=1)
    return gradient


def _heads_in_use(logits: Logits, graph: Graph) -> Tensor:
    """Count the heads softly, as Σ over heads of tanh(the expected number of its edges, in and out)."""
    theta = graph.matrix(logits.sigmoid())
    edges_out = torch.cat([theta.sum(0), theta.new_zeros(1)])  # the model's output is a node with none
    edges = edges_out.index_add(0, graph.node_of, theta.sum(1))
    of_heads = [edges[sublayer.nodes] for sublayer in graph.sublayers if sublayer.kind == "heads"]
    return torch.cat(of_heads).tanh().sum()
