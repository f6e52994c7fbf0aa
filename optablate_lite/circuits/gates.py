"""The loop that UGS and HCGS share: gradient descent on a logit for each edge, to lower gap + λ · size.

Each edge has a random *gate* α, which is open with a probability of about θ = sigmoid(logit). So Σθ is the
circuit's expected size, and the circuit itself is the edges with the highest logits. There are three parts:

1. `gate_step` takes one step of Adam on the logits, at a given λ, which is the *price* of an edge.
2. The user asks for a size and not for a price. So before each step, `planned_size` says what Σθ should be
   after it, and `find_price` finds the λ at which the step gets there.
3. `GateSearch` draws the gates, measures the gradient, and walks from the largest size to the smallest.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.circuits.budgets import SEARCH_PLATEAU, CircuitBudget, GateSchedule
from optablate_lite.circuits.constants import constant_gradients, constant_optimizer, with_shift
from optablate_lite.circuits.graph import Graph, Scores
from optablate_lite.circuits.problem import MaskedGradients, Problem
from optablate_lite.circuits.search import Curve, Frontier
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.loop import Check
from optablate_lite.optimize.optimizers import Adam, AdamState, Point, debiased, moving_average

Logits = Float[Tensor, " edge"]
Noise = Float[Tensor, "prompt edge"]

MAX_LOGIT = 8.0  # in either direction, so that no edge is ever beyond recall
_MAX_STEP = 2.0  # of one logit, in units of Adam's rate
_ADAM_EPSILON = 1e-15  # most edges' gradients are far below the usual ε
_PRICE_RANGE = (1e-9, 10.0)
_BISECTIONS = 12
_PRICE_DECAY = 0.9  # of the moving average of λ
_MAX_PACE = 0.4  # of the fastest that Adam could shrink the circuit; any faster, and all edges fall alike
_MIN_HORIZON = 5  # steps, over which a miss of the size is mended
_SHIFT_DECAY = 0.97  # of the moving average of the constants, under which circuits are compared
_MAX_CHECKS = 16  # of one size that is held until it converges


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
    logits = (state.logits - step).clamp(-MAX_LOGIT, MAX_LOGIT)
    price_average = moving_average(state.price_average, logits.new_tensor(price), _PRICE_DECAY)
    return GateState(logits, adam_state, price_average)


# 2. The control of the price.


def planned_size(logits: Logits, size: int, horizon: int, rate: float) -> float:
    """The expected size to aim for in this step, on the way from S = Σθ to `size` in `horizon` steps.

    Every step is to change S by the same ratio, which gives S · (size / S)^(1 / horizon). But Adam moves a
    logit by about `rate` at most, and so S by rate · Σθ(1 − θ). S may fall by only a share of that.
    """
    theta = logits.sigmoid()
    expected_size = float(theta.sum())
    fastest_fall = rate * float((theta * (1 - theta)).sum())
    at_steady_ratio = expected_size * (size / expected_size) ** (1 / horizon)
    return max(at_steady_ratio, expected_size - _MAX_PACE * fastest_fall)


def find_price(logits_after: Callable[[float], Logits], planned: float) -> float:
    """Solve Σ sigmoid(logits_after(λ)) = planned, by bisection on log λ. A higher λ leaves fewer edges.

    If no λ in the range gets there, this gives the nearer end, and later steps make up the difference.
    """
    low, high = _PRICE_RANGE
    for _ in range(_BISECTIONS):
        price = math.sqrt(low * high)
        if logits_after(price).sigmoid().sum() > planned:
            low = price
        else:
            high = price
    return price


# 3. The search.


@dataclass
class Walk:
    """How far a search has come on its way through the sizes."""

    frontier: Frontier
    steps_left: int  # for the current size
    size_index: int = 0
    steps_taken: int = 0  # for all sizes together; it picks each step's prompts and noise


@dataclass
class Learned:
    """What a search has learned since it last started from the ranking."""

    gates: GateState
    shift: Point  # of the constants, which stays 0 unless the schedule trains them
    shift_average: Point
    steps: int = 0


class GateSearch:
    """Finds a circuit of each size, from the largest to the smallest.

    Args:
        ranking: Sets the first logits, by the order of its scores.
        spread: Of the sources' values, for the constants' optimiser.
        checkpoint: It keeps the states `walk`, `learned` and `constants_optimizer`.
    """

    def __init__(
        self,
        problem: Problem,
        gates: Gates,
        ranking: Scores,
        spread: Point,
        sizes: Sequence[int],
        schedule: GateSchedule,
        checkpoint: Checkpoint,
    ) -> None:
        self.problem = problem
        self.gates = gates
        self.ranking = ranking
        self.spread = spread
        self.sizes = sorted(sizes, reverse=True)
        self.schedule = schedule
        self.checkpoint = checkpoint
        self.prompts_per_step = min(schedule.prompts, problem.n_train) * schedule.masks

        self.walk = checkpoint.restore("walk", Walk) or Walk(Frontier(), schedule.total_steps(1))
        learned, optimizer_state = self._from_the_ranking(self.sizes[0])
        self.learned = checkpoint.restore("learned", Learned) or learned
        saved_state = checkpoint.restore("constants_optimizer", type(optimizer_state))
        self.optimizer_state = saved_state or optimizer_state

    def run(self) -> Frontier:
        """Train for each size in turn, and offer a circuit at every check."""
        walk = self.walk
        began = time.monotonic()
        seconds_per_size = (self.checkpoint.deadline - began) / len(self.sizes)
        while walk.size_index < len(self.sizes):
            self._train()
            walk.steps_taken += 1
            walk.steps_left -= 1

            out_of_time = time.monotonic() >= began + (walk.size_index + 1) * seconds_per_size
            if out_of_time or walk.steps_left % self._check_every == 0:
                self._offer_circuit()
            if out_of_time or walk.steps_left == 0:
                converged = walk.steps_left == 0 and self._has_converged()
                walk.frontier.converged[self._size] = converged
                if converged or out_of_time or not self._may_hold():
                    self._begin_next_size()
                else:
                    walk.steps_left = self._check_every  # hold this size for one more check

            self.checkpoint.keep(walk=walk, learned=self.learned, constants_optimizer=self.optimizer_state)
            self.checkpoint.reached(self._share_done())
        return walk.frontier

    def _train(self) -> None:
        """Draw gates for one batch, run it, and update the constants and the logits from that one run."""
        graph = self.problem.graph
        learned = self.learned
        learned.steps += 1
        warmed_up = learned.steps > self.schedule.warmup_steps

        prompts = self.problem.batch(self.walk.steps_taken, self.schedule.prompts)
        alpha, factor = map(graph.matrix, self.gates.sample(learned.gates.logits, self._noise(len(prompts))))
        kept = graph.prune(alpha > 0)  # as in the final circuit, an edge on no whole path is ablated
        measured = self.problem.low_precision.gradients(
            prompts * self.schedule.masks,
            alpha * kept,
            with_shift(self.problem.replacement, learned.shift),
            edges=kept & (factor != 0) if warmed_up else None,
            constants=self.schedule.constants is not None,
        )
        self._update_constants(measured)
        if warmed_up:
            self._update_gates((measured.edges * factor).mean(0)[graph.possible])

    def _noise(self, n_prompts: int) -> Noise:
        """Draw uniform noise. One prompt's masks space theirs evenly, so they seldom try the same edge."""
        masks = self.schedule.masks
        generator = self.problem.generator(self.walk.steps_taken)
        noise = torch.rand(n_prompts, self.problem.graph.n_edges, generator=generator)
        spaced = torch.cat([(noise + mask / masks).frac() for mask in range(masks)])
        return spaced.to(self.learned.gates.logits.device)

    def _update_constants(self, measured: MaskedGradients) -> None:
        steps = self.schedule.constants
        if steps is None:
            return
        learned = self.learned
        rate_share = self.schedule.later_rate_share if self.walk.size_index else 1.0
        optimizer = constant_optimizer(steps, self.spread, rate_share)
        gradients = constant_gradients(steps, measured)
        step, self.optimizer_state = optimizer.update(gradients, self.optimizer_state, learned.shift)
        learned.shift = learned.shift - step
        learned.shift_average = moving_average(learned.shift_average, learned.shift, _SHIFT_DECAY)

    def _update_gates(self, gap_gradient: Logits) -> None:
        """Find this step's price, and take the step at that price."""
        schedule = self.schedule
        state = self.learned.gates
        gradient = _regularized(gap_gradient, state, self.problem.graph, schedule)
        cost_slope = torch.func.grad(lambda logits: self.gates.cost(logits).sum())(state.logits)
        rate = schedule.rate_at(state.recent_price)
        adam = Adam(rate, beta2=schedule.beta2, epsilon=_ADAM_EPSILON, max_step=_MAX_STEP)

        # The size is to be reached in the first half of its steps. The second half only trades edges.
        second_half = self._size_factor * schedule.steps // 2
        horizon = max(self.walk.steps_left - second_half, _MIN_HORIZON)
        planned = planned_size(state.logits, self._size, horizon, rate)
        price = find_price(lambda price: gate_step(state, adam, gradient, cost_slope, price).logits, planned)
        self.learned.gates = gate_step(state, adam, gradient, cost_slope, price)

    def _offer_circuit(self) -> None:
        """Validate the edges with the highest logits, under the recent average of the constants."""
        graph = self.problem.graph
        learned = self.learned
        scores = graph.matrix(learned.gates.logits)
        circuit = graph.top(scores, self._size)
        shift = debiased(learned.shift_average, _SHIFT_DECAY, learned.steps)
        gap = self.problem.validate(circuit, with_shift(self.problem.replacement, shift))
        prompts = self.walk.steps_taken * self.prompts_per_step
        self.walk.frontier.offer(self._size, circuit, scores, gap, prompts, learned.gates.recent_price)

    def _has_converged(self) -> bool:
        candidates = self.walk.frontier.candidates(self._size)
        checks = [Check(each.prompts // self.prompts_per_step, each.validation) for each in candidates]
        return (self.schedule.plateau or SEARCH_PLATEAU).reached(checks)

    def _may_hold(self) -> bool:
        checks = len(self.walk.frontier.candidates(self._size))
        return self.schedule.plateau is not None and checks < _MAX_CHECKS

    def _begin_next_size(self) -> None:
        """Go on from the present logits, with the surest edges loosened, or start again from the ranking."""
        self.walk.size_index += 1
        self.walk.steps_left = self.schedule.steps
        if self.walk.size_index == len(self.sizes):
            return
        if self.schedule.max_carried_logit is None:
            self.learned, self.optimizer_state = self._from_the_ranking(self._size)
        else:
            logits = self.learned.gates.logits.clamp(max=self.schedule.max_carried_logit)
            self.learned.gates = replace(self.learned.gates, logits=logits)

    def _from_the_ranking(self, size: int) -> tuple[Learned, Any]:
        """Start at logit = offset + slope · log(size / rank), with a new optimiser for the constants."""
        graph = self.problem.graph
        offset, slope = self.schedule.start
        ranks = graph.ranks(self.ranking)[graph.possible]
        logits = (offset + slope * (size / ranks).log()).clamp(-MAX_LOGIT, MAX_LOGIT)
        no_shift = torch.zeros_like(self.spread)
        steps = self.schedule.constants
        optimizer_state = None if steps is None else constant_optimizer(steps, self.spread).init(no_shift)
        return Learned(GateState.at(logits), no_shift, no_shift), optimizer_state

    def _share_done(self) -> float:
        later_sizes = len(self.sizes) - 1 - self.walk.size_index
        steps_left = self.walk.steps_left + later_sizes * self.schedule.steps
        return 1 - steps_left / self.schedule.total_steps(len(self.sizes))

    @property
    def _size(self) -> int:
        return self.sizes[self.walk.size_index]

    @property
    def _size_factor(self) -> int:
        """How many times the schedule's steps the current size takes."""
        return 1 if self.walk.size_index else self.schedule.first_size_factor

    @property
    def _check_every(self) -> int:
        return self._size_factor * self.schedule.check_every


def gate_prompts(curve: Curve, budget: CircuitBudget, graph: Graph) -> float:
    """The masked prompts of a `GateSearch` that holds no size."""
    schedule = budget.gates[curve.ablation]
    return schedule.total_steps(len(curve.sizes)) * schedule.prompts * schedule.masks


def _regularized(gradient: Logits, state: GateState, graph: Graph, schedule: GateSchedule) -> Logits:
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
