"""The loop of UGS and HCGS. It draws the gates, measures the gradient, and walks down through the sizes.

It starts well above the largest size, and shrinks slowly. A head that lacks some of its inputs does more harm
than good, so a search that starts small drops it, and never finds the whole mechanism that it is part of.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from optablate_lite.ablation.losses import kl_divergence
from optablate_lite.circuits import following, scouting
from optablate_lite.circuits.budgets import SEARCH_PLATEAU, GateSchedule
from optablate_lite.circuits.constants import constant_gradients, constant_optimizer, with_shift
from optablate_lite.circuits.gates import (
    ExpectedSize,
    Gates,
    GateState,
    Logits,
    Noise,
    find_price,
    gate_step,
    logits_by_rank,
    one_step_nearer,
    planned_size,
    regularized,
    softened,
)
from optablate_lite.circuits.graph import Graph, Scores
from optablate_lite.circuits.masked import Mask
from optablate_lite.circuits.problem import MaskedGradients, Problem
from optablate_lite.circuits.replacements import Carried, sublayer_widths
from optablate_lite.circuits.search import Frontier
from optablate_lite.data.task import Prompt
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.loop import Check
from optablate_lite.optimize.optimizers import Adam, Point, debiased, moving_average

_MAX_STEP = 2.0  # of one logit, in units of Adam's rate
_ADAM_EPSILON = 1e-15  # most edges' gradients are far below the usual ε
_MENDING_STEPS = 5  # over which a miss of the size that is due is mended
_TRADING_SHARE = 0.3  # of a size's time, which a search with a time limit keeps for after it has shrunk
_SETTLING_SHARE = 0.1  # of a schedule's `steps`
_TRAINED_DECAY = 0.97  # of the moving average of the biases or constants, under which circuits are compared
_MAX_CHECKS = 16  # of one size that is held until it converges


@dataclass
class Walk:
    """How far a search has come on its way through the sizes."""

    frontier: Frontier
    steps_left: int  # for the current size
    survival: Logits  # each edge's θ, summed over the steps
    size_index: int = 0
    due_size: float | None = None  # the expected size that it should have by now
    is_held: bool = False  # past its planned steps
    steps_taken: int = 0  # for all sizes together; it picks each step's prompts and noise


@dataclass
class Learned:
    """What a search has learned since it last started from the ranking."""

    gates: GateState
    curvatures: Logits  # for scouting
    # These three stay 0 unless the schedule trains constants.
    trained: Point  # by gradient steps: the biases or, under the paper's schedule, the constants' shift
    trained_average: Point
    followed: Point  # where there are biases, the constants' shift towards their sources' means
    steps: int = 0


def planned_steps(schedule: GateSchedule, sizes: Sequence[int], graph: Graph) -> list[int]:
    """The steps for each of these sizes from the largest down, if none is held."""
    sizes = sorted(sizes, reverse=True)
    origins = [start_size(schedule, sizes[0], graph), *sizes[:-1]]
    return [schedule.steps_between(origin, size) for origin, size in zip(origins, sizes, strict=True)]


def masked_prompts(schedule: GateSchedule, sizes: Sequence[int], graph: Graph) -> float:
    """The masked prompts of a search that holds no size, with those that scouting runs again."""
    runs_per_step = 1 + 1 / scouting.PROBE_EVERY if schedule.scouts else 1
    return sum(planned_steps(schedule, sizes, graph)) * runs_per_step * schedule.prompts * schedule.masks


def start_size(schedule: GateSchedule, size: int, graph: Graph) -> int:
    """How many edges a search keeps at first, on its way to this size."""
    if schedule.start_edges_per_source is None:
        return size
    roomy = max(2 * size, schedule.start_edges_per_source * len(graph.sources))
    return max(size, min(roomy, graph.n_edges // 2))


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
        self.steps = planned_steps(schedule, sizes, problem.graph)
        self.prompts_per_step = min(schedule.prompts, problem.n_train) * schedule.masks

        learned = self._from_the_ranking(self.sizes[0])
        optimizer_state = self._new_optimizer_state()
        first_walk = Walk(Frontier(), self.steps[0], torch.zeros_like(learned.gates.logits))
        self.walk = checkpoint.restore("walk", Walk) or first_walk
        self.learned = checkpoint.restore("learned", Learned) or learned
        saved_state = checkpoint.restore("constants_optimizer", type(optimizer_state))
        self.optimizer_state = saved_state or optimizer_state
        self.clock = self._clock()

    def run(self) -> Frontier:
        """Train for each size in turn, and offer a circuit at every check once the size is reached."""
        walk = self.walk
        while walk.size_index < len(self.sizes):
            self._train()
            walk.steps_taken += 1
            walk.steps_left -= 1
            self.clock.note_step()

            out_of_time = self.clock.share_left() <= 0
            has_shrunk = walk.steps_left <= self.schedule.steps // 2
            if out_of_time or (has_shrunk and walk.steps_left % self.schedule.check_every == 0):
                self._offer_circuit()
            if out_of_time or walk.steps_left == 0:
                converged = walk.steps_left == 0 and self._has_converged()
                walk.frontier.converged[self._size] = converged
                if converged or out_of_time or not self._may_hold():
                    self._begin_next_size()
                else:
                    walk.is_held = True
                    walk.steps_left = self.schedule.check_every

            self.checkpoint.keep(walk=walk, learned=self.learned, constants_optimizer=self.optimizer_state)
            self.checkpoint.reached(1 - self._steps_to_come() / sum(self.steps))
        return walk.frontier

    def _train(self) -> None:
        """Draw gates for one batch, run it, and update the constants and the logits from that one run."""
        graph = self.problem.graph
        schedule = self.schedule
        learned = self.learned
        learned.steps += 1
        warmed_up = learned.steps > schedule.warmup_steps

        batch = self.problem.batch(self.walk.steps_taken, schedule.prompts)
        prompts = batch * schedule.masks
        alpha, factor = self.gates.sample(learned.gates.logits, self._noise(len(batch)))
        kept = graph.prune(graph.matrix(alpha > 0))  # as in the final circuit, a dangling edge is ablated
        mask = graph.matrix(alpha) * kept
        wanted = graph.possible.expand_as(kept) if schedule.scouts else kept & graph.matrix(factor != 0)
        measured = self.problem.low_precision.gradients(
            prompts,
            mask,
            self._carried(learned.trained),
            edges=wanted if warmed_up else None,
            constants=schedule.constants is not None,
        )
        self._update_constants(measured)
        if not warmed_up:
            return

        slopes = graph.values(measured.edges)
        gradient = (slopes * factor * graph.values(kept)).mean(0)
        gradient = regularized(gradient, learned.gates, graph, schedule)
        cost_slope = torch.func.grad(lambda logits: self.gates.cost(logits).sum())(learned.gates.logits)
        if schedule.scouts:
            # The two estimates must be in one unit, which is the change of the gap for each edge's cost.
            self._probe_if_due(prompts, mask)
            scouted = scouting.scouted_changes(slopes, graph.values(mask), learned.curvatures)
            gradient = scouting.own_or_scouted(learned.gates.logits, gradient / cost_slope, scouted)
            cost_slope = torch.ones_like(cost_slope)
        self._update_gates(gradient, cost_slope)

    def _noise(self, n_prompts: int) -> Noise:
        """Draw uniform noise. One prompt's masks space theirs evenly, so they seldom try the same edge."""
        masks = self.schedule.masks
        generator = self.problem.generator(self.walk.steps_taken)
        noise = torch.rand(n_prompts, self.problem.graph.n_edges, generator=generator)
        spaced = torch.cat([(noise + mask / masks).frac() for mask in range(masks)])
        return spaced.to(self.learned.gates.logits.device)

    def _probe_if_due(self, prompts: Sequence[Prompt], mask: Mask) -> None:
        """Measure the curvatures. They are KL's, so under another loss they stay 0."""
        problem = self.problem
        learned = self.learned
        earlier_probes, steps_since = divmod(learned.gates.adam.count, scouting.PROBE_EVERY)
        if steps_since or problem.exact.loss is not kl_divergence:
            return
        replacement = self._carried(learned.trained)
        generator = problem.generator(self.walk.steps_taken, "probe")
        measured = problem.graph.values(problem.low_precision.fisher(prompts, mask, replacement, generator))
        learned.curvatures = scouting.updated_curvatures(learned.curvatures, measured, earlier_probes)

    def _update_constants(self, measured: MaskedGradients) -> None:
        steps = self.schedule.constants
        if steps is None:
            return
        learned = self.learned
        optimizer = constant_optimizer(steps, self.spread, self._rate_share)
        gradients = constant_gradients(steps, measured)
        step, self.optimizer_state = optimizer.update(gradients, self.optimizer_state, learned.trained)
        learned.trained = learned.trained - step
        if self._has_biases:
            network = self.problem.exact.network
            widths = sublayer_widths(network.engine)
            learned.trained = following.within_reach(learned.trained, self.spread, widths)
            learned.followed = learned.followed + following.step_towards_sources(network, measured.deviations)
        learned.trained_average = moving_average(learned.trained_average, learned.trained, _TRAINED_DECAY)

    def _carried(self, trained: Point) -> Carried:
        """What the edges carry, with these values for whatever the gradient steps train."""
        start = self.problem.replacement
        if self._has_biases:
            assert isinstance(start, torch.Tensor)
            return following.biased(start, self.learned.followed, biases=trained)
        return with_shift(start, trained)

    def _update_gates(self, gradient: Logits, cost_slope: Logits) -> None:
        """Find this step's price, and take the step at that price."""
        schedule = self.schedule
        state = self.learned.gates
        if schedule.prices_dangling_edges:
            expected = ExpectedSize.of_all_edges(state.logits)
        else:
            expected = ExpectedSize.after_pruning(state.logits, self.problem.graph)
        rate = self._rate_share * schedule.rate_at(state.recent_price)
        adam = Adam(rate, beta2=schedule.beta2, epsilon=_ADAM_EPSILON, max_step=_MAX_STEP)

        def after_step(price: float) -> GateState:
            return gate_step(state, adam, gradient, expected.slopes * cost_slope, price)

        self.walk.due_size = self._next_due_size(expected)
        planned = planned_size(expected, self.walk.due_size, _MENDING_STEPS, rate)
        price = find_price(lambda price: expected.at(after_step(price).logits), planned)
        state = after_step(price)
        self.learned.gates = replace(state, logits=softened(state.logits, self._pull, schedule.slope))
        self.walk.survival += expected.theta

    def _next_due_size(self, expected: ExpectedSize) -> float:
        """Go on from the size that was due, and not from the size that the gates have.

        Each step misses its plan a little, and mostly to the same side. If the plan gave way, the misses
        would add up, and all the shrinking would be left to the last few steps.
        """
        last_due = expected.value if self.walk.due_size is None else self.walk.due_size
        # The last half of the schedule's steps only trades edges, so the size is to be reached before.
        horizon = min(self.walk.steps_left - self.schedule.steps // 2, self.clock.steps_to_shrink())
        return one_step_nearer(last_due, self._size, horizon)

    def _offer_circuit(self) -> None:
        """Validate the edges with the highest logits, under the recent average of what is trained."""
        graph = self.problem.graph
        learned = self.learned
        scores = graph.matrix(learned.gates.logits)
        circuit = graph.top(scores, self._size)
        trained = debiased(learned.trained_average, _TRAINED_DECAY, learned.steps)
        gap = self.problem.validate(circuit, self._carried(trained))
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
        """Go on from the present logits and constants. Only the paper's schedule starts again for each size.

        The constants' optimiser does start again. Its state is nearly all of a checkpoint, so without it the
        start of each size is a milestone that is small enough to take to another machine.
        """
        self.walk.size_index += 1
        self.walk.due_size = None
        self.walk.is_held = False
        if self.walk.size_index == len(self.sizes):
            self.walk.steps_left = 0
            return
        self.walk.steps_left = self.steps[self.walk.size_index]
        self.clock = self._clock()
        if self.schedule.start_logit is not None:
            self.learned = self._from_the_ranking(self._size)
        self.optimizer_state = self._new_optimizer_state()
        self.checkpoint.milestone(walk=self.walk, learned=self.learned)

    def _from_the_ranking(self, size: int) -> Learned:
        """Set the first logits, with the constants at their start."""
        graph = self.problem.graph
        schedule = self.schedule
        logits = logits_by_rank(graph.values(self.ranking), start_size(schedule, size, graph), schedule.slope)
        if schedule.start_logit is not None:
            logits = torch.full_like(logits, schedule.start_logit)
        no_shift = torch.zeros_like(self.spread)
        return Learned(GateState.at(logits), torch.zeros_like(logits), no_shift, no_shift, no_shift)

    def _new_optimizer_state(self) -> Any:
        steps = self.schedule.constants
        no_shift = torch.zeros_like(self.spread)
        return None if steps is None else constant_optimizer(steps, self.spread).init(no_shift)

    def _clock(self) -> "_Clock":
        """Give the current size its share of the time that is left."""
        share = max(self.walk.steps_left, 1) / max(self._steps_to_come(), 1)
        return _Clock(share * (self.checkpoint.deadline - time.monotonic()))

    def _steps_to_come(self) -> int:
        return self.walk.steps_left + sum(self.steps[self.walk.size_index + 1 :])

    @property
    def _has_biases(self) -> bool:
        """The paper's schedule has none, and trains the constants themselves with Adam."""
        steps = self.schedule.constants
        return steps is not None and steps.optimizer != "adam"

    @property
    def _size(self) -> int:
        return self.sizes[self.walk.size_index]

    @property
    def _cooling_left(self) -> float:
        """It falls to ½ as the size is reached and to 0 by its end, by the steps or else by the time."""
        if self.walk.is_held:
            return 0.0
        by_steps = self.walk.steps_left / self.schedule.steps
        by_time = 0.5 * max(0, self.clock.share_left()) / _TRADING_SHARE
        return min(1, by_steps, by_time)

    @property
    def _rate_share(self) -> float:
        """Of the gates' rate and the constants'."""
        last = self.schedule.last_rate_share
        return last + (1 - last) * self._cooling_left

    @property
    def _pull(self) -> float:
        """It is whole until the size is reached, and gone for the last steps, in which the gates settle."""
        share = (self._cooling_left - _SETTLING_SHARE) / (0.5 - _SETTLING_SHARE)
        return self.schedule.pull * min(1, max(0, share))


class _Clock:
    """Keeps one size to its seconds, which are infinite unless the user has set a limit."""

    def __init__(self, seconds: float) -> None:
        self._seconds = max(seconds, 1e-9)
        self._began = time.monotonic()
        self._steps = 0

    def note_step(self) -> None:
        self._steps += 1

    def share_left(self) -> float:
        return 1 - (time.monotonic() - self._began) / self._seconds

    def steps_to_shrink(self) -> float:
        """At the pace so far, the steps that there is time for before the size is to be reached."""
        share_left = self.share_left()
        if share_left == 1 or self._steps == 0:
            return math.inf
        return self._steps * (share_left - _TRADING_SHARE) / (1 - share_left)
