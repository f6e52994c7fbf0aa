"""The loop that UGS and HCGS share: Adam on a logit for each edge, to lower gap + λ · size.

λ, the *price* of an edge, is not given. Each step takes the price that moves the expected size as planned.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.circuits.constants import ConstantSteps, with_shift
from optablate_lite.circuits.frontier import Frontier
from optablate_lite.circuits.graph import Graph, Scores
from optablate_lite.circuits.problem import Problem
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.plateau import Plateau
from optablate_lite.optimize.steps import running_mean

Logits = Float[Tensor, " edge"]
_CAP = 8.0  # on a logit, so that no edge is ever beyond recall
_PRICES = (1e-9, 10.0)
_MOMENTUM = 0.9
_SMOOTHING = 0.97  # of the constants with which circuits are compared
_PACE = 0.4  # of the fastest that Adam could shrink the circuit; any faster, and all edges fall alike
_MOST_CHECKS = 16  # of one size that is held until it converges
SEARCH_PLATEAU = Plateau(steps=100, gain=0.05)


class Gates(Protocol):
    def sample(self, logits: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """α from uniform noise, and the factor that makes ∂L/∂α an estimate of ∂L/∂logit."""

    def cost(self, logits: Tensor) -> Tensor:
        """How much of the price each edge pays."""


@dataclass(frozen=True)
class GateSchedule:
    steps: int  # for each size
    check_every: int
    prompts: int = 15
    masks: int = 1  # for each prompt
    window: float = 2.0  # UGS's
    start: tuple[float, float] = (0.0, 2.0)  # logits start at a + b · log(size / rank)
    # A smaller size goes on from the last one's logits, cut down to this. With None, it starts afresh.
    loosened: float | None = 4.0
    rates: tuple[tuple[float, float], ...] = ((_PRICES[1], 0.25),)  # Adam's rate at prices up to each bound
    memory: float = 0.999  # Adam's β₂
    clip: float | None = None  # on the gradient's norm
    head_price: float = 0.0  # each head in use costs this much, or half an edge's price if that is less
    constants: ConstantSteps | None = None  # under optimal ablation, how they are trained alongside
    # Steps in which only the constants learn. Their first gaps are huge, and Adam would long remember that.
    warm_up: int = 0
    # The first size has to learn the constants, and the later ones only to adapt them.
    first_times: int = 1  # as many steps, and as many between checks
    later_share: float = 1.0  # of the constants' rate
    # Hold each size for further checks until it has converged by this rule.
    plateau: Plateau | None = None

    def exactly(self, steps: int) -> "GateSchedule":
        """The same schedule with so many steps for each size, and no more."""
        steps = max(steps, 1)  # the first step sets the logits
        return replace(
            self,
            steps=steps,
            check_every=min(self.check_every, max(1, steps // 4)),
            warm_up=min(self.warm_up, steps // 4),
            first_times=1,
            plateau=None,
        )


def search_gates(
    problem: Problem,
    gates: Gates,
    ranking: Scores,
    spread: Tensor,
    sizes: Sequence[int],
    schedule: GateSchedule,
    state: Checkpoint,
) -> Frontier:
    """From the largest size to the smallest. A circuit is the edges with the highest logits."""
    graph, frontier, sizes = problem.graph, Frontier(state), sorted(sizes, reverse=True)
    replacement, extra = problem.replacement, (schedule.first_times - 1) * schedule.steps
    total, began = extra + len(sizes) * schedule.steps, time.monotonic()
    # Holding a size takes `done` back by one check's steps, and those are `repeated` on new batches.
    done, repeated = int(state.get("done", 0)), int(state.get("repeated", 0))
    while done < total:
        index = max(0, done - extra) // schedule.steps
        size, times = sizes[index], 1 if index else schedule.first_times
        steps, left = times * schedule.steps, extra + (index + 1) * schedule.steps - done
        if left == steps and index and schedule.loosened is not None:
            state["logits"] = state["logits"].clamp(max=schedule.loosened)
        elif left == steps:
            ranks, (offset, slope) = graph.ranks(ranking)[graph.possible], schedule.start
            logits = (offset + slope * (size / ranks).log()).clamp(-_CAP, _CAP)
            found = frontier.result()
            state.clear()
            state.update(found, logits=logits, shift=torch.zeros_like(spread))
            state.update(age=torch.tensor(0), price=torch.tensor(0.0))
        state["age"] = state["age"] + 1
        logits, age = state["logits"], int(state["age"])

        prompts = problem.batch(done + repeated, schedule.prompts) * schedule.masks
        # One prompt's masks space their noise evenly, so that they seldom try the same edge.
        generator = problem.generator(done + repeated)
        noise = torch.rand(len(prompts) // schedule.masks, graph.n_edges, generator=generator)
        noise = torch.cat([(noise + turn / schedule.masks).frac() for turn in range(schedule.masks)])
        mask, factor = map(graph.matrix, gates.sample(logits, noise.to(logits.device)))
        kept, learning = graph.prune(mask > 0), age > schedule.warm_up
        sampled = problem.rough.gradients(
            prompts,
            mask * kept,
            with_shift(replacement, state["shift"]),
            edges=kept & (factor != 0) if learning else None,
            constants=schedule.constants is not None,
        )
        if schedule.constants is not None:
            pull, share = schedule.constants.gradient(sampled), schedule.later_share if index else 1
            step = schedule.constants.step(state["shift"], spread, pull, age, state, share)
            state["shift"] = state["shift"] - step
        smooth = running_mean(state, "smooth", state["shift"], _SMOOTHING, age)
        if learning:
            gradient = (sampled.edges * factor).mean(0)[graph.possible]
            # The size falls at a steady relative pace over the first half of the steps, and is then held.
            _step(graph, gates, gradient, size, max(left - steps // 2, 5), schedule, state)

        # Each size has an equal part of a time limit.
        hurried = time.monotonic() >= began + (state.deadline - began) * (index + 1) / len(sizes)
        if hurried or (left - 1) % (times * schedule.check_every) == 0:
            circuit = graph.top(scores := graph.matrix(state["logits"]), size)
            gap = problem.validate(circuit, with_shift(replacement, smooth))
            frontier.offer(
                size, circuit, scores, gap, (done + repeated + 1) * len(prompts), float(state["price"])
            )
        if hurried or left == 1:
            checks = [(seen / len(prompts), gap) for seen, gap in frontier.checks(size)]
            converged = left == 1 and (schedule.plateau or SEARCH_PLATEAU).reached(checks)
            frontier.conclude(size, converged)
            if hurried:
                done += left - 1
                repeated -= left - 1
            elif schedule.plateau and not converged and len(checks) < _MOST_CHECKS:
                done -= times * schedule.check_every
                repeated += times * schedule.check_every
        done += 1
        state.update(done=torch.tensor(done), repeated=torch.tensor(repeated))
        state.reached(done / total)
    return frontier


def _step(
    graph: Graph,
    gates: Gates,
    gradient: Logits,
    size: int,
    steps: int,
    schedule: GateSchedule,
    state: Checkpoint,
) -> None:
    """One step of Adam, at the price that would bring the expected size to `size` in so many `steps`."""
    logits, age, usual = state["logits"], int(state["age"]) - schedule.warm_up, float(state["price"])
    slope = torch.func.grad(lambda x: gates.cost(x).sum())(logits)
    if weight := min(usual / 2, schedule.head_price):
        gradient = gradient + weight * torch.func.grad(_heads_in_use)(logits, graph)
    if not gradient.isfinite().all():
        raise ValueError("The gradient of the loss is NaN or infinite for some edge.")
    if schedule.clip is not None:
        gradient = gradient * (schedule.clip / gradient.norm()).clamp(max=1)
    drift = running_mean(state, "drift", gradient, _MOMENTUM, age)
    rate = next((rate for bound, rate in schedule.rates if usual <= bound), schedule.rates[-1][1])

    def moved(price: float, memory: dict[str, Tensor]) -> Logits:
        scatter = running_mean(memory, "scatter", (gradient + price * slope) ** 2, schedule.memory, age)
        way = (drift + price * slope) / (scatter.sqrt() + 1e-15)
        return (logits - rate * way.clamp(-2, 2)).clamp(-_CAP, _CAP)

    theta = logits.sigmoid()
    now, fastest = float(theta.sum()), rate * float((theta * (1 - theta)).sum())
    wanted = max(now * (size / now) ** (1 / steps), now - _PACE * fastest)
    low, high = _PRICES
    for _ in range(12):
        price = math.sqrt(low * high)
        low, high = (price, high) if moved(price, dict(state)).sigmoid().sum() > wanted else (low, price)
    state["logits"] = moved(price, state)
    state["price"] = running_mean(state, "prices", logits.new_tensor(price), _MOMENTUM, age)


def _heads_in_use(logits: Logits, graph: Graph) -> Tensor:
    """A count that saturates with each head's expected number of edges."""
    theta = graph.matrix(logits.sigmoid())
    edges = torch.cat([theta.sum(0), theta.new_zeros(1)]).index_add(0, graph.owners, theta.sum(1))
    return torch.cat([edges[stage.nodes] for stage in graph.stages if stage.kind == "heads"]).tanh().sum()
