"""How much work a circuit job does under each named budget, and the settings of its searches and fits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from optablate_lite.ablation.samples import TaskBudget
from optablate_lite.optimize.loop import Plateau, Schedule

# The rules by which `auto` stops. Under any budget, a result is reported as converged if it meets its rule.
SEARCH_PLATEAU = Plateau(steps=100, gain=0.05)
CONSTANTS_PLATEAU = Plateau(steps=300, gain=0.05)

_LEAST_RATE_SHARE = 0.05
_HALF_OF_ANY_GRAPH = 10**6  # edges for each source


@dataclass(frozen=True)
class ConstantSteps:
    """The optimiser that trains a circuit's constants."""

    optimizer: str  # "fast" or "adam"
    rate: float


@dataclass(frozen=True)
class ConstantFit:
    """How the constants of a fixed circuit are fitted."""

    steps: ConstantSteps
    schedule: Schedule
    prompts: int = 15  # in each step
    fading: bool = False  # the rate falls in a straight line to zero
    fade_steps: int | None = None  # for a fit of unknown length: it falls over so many, and then stays low

    def rate_share(self, step: int) -> float:
        """The share of the full rate that a step takes. Steps count from 1."""
        if self.fade_steps is not None:
            return max(_LEAST_RATE_SHARE, 1 - (step - 1) / self.fade_steps)
        return 1 - (step - 1) / self.schedule.steps if self.fading else 1.0


@dataclass(frozen=True)
class GateSchedule:
    """The settings of the loop in `walk.py`, which UGS and HCGS share."""

    steps: int  # for each size, of which the last half only trades edges
    check_every: int
    halving_steps: int = 0  # more steps for a size, for each time that the circuit must halve to reach it
    # A search starts with so many edges for each source, or twice its size if that is more, but with no more
    # than half the graph. With None, it starts at its size.
    start_edges_per_source: int | None = 16
    prompts: int = 15  # in each step
    masks: int = 1  # for each prompt
    window: float = 2.0  # UGS's
    slope: float = 4.0  # logits start at slope · log(start size / rank)
    pull: float = 0.1  # by which each step draws them back towards that shape
    start_logit: float | None = None  # if given, every size starts afresh, with this logit for all edges
    rates: tuple[tuple[float, float], ...] = ((10.0, 0.25),)  # pairs of a price, and Adam's rate up to it
    last_rate_share: float = 0.3  # to which the rates fall by the end of each size
    beta2: float = 0.98
    scouts: bool = True  # see `scouting.py`
    prices_dangling_edges: bool = False
    max_gradient_norm: float | None = None
    head_price: float = 0.0  # each head in use costs this much, or half an edge's price if that is less
    constants: ConstantSteps | None = None  # under optimal ablation, how they are trained with the gates
    # Steps in which only the constants learn. Their first gaps are huge, and Adam would long remember that.
    warmup_steps: int = 0
    plateau: Plateau | None = None  # hold each size for further checks, until it has converged by this rule

    def steps_between(self, origin: int, size: int) -> int:
        """The steps from a circuit of `origin` edges to the end of this size's turn, if it is not held."""
        return self.steps + round(self.halving_steps * math.log2(origin / size))

    def rate_at(self, price: float) -> float:
        """Adam's rate while an edge has this price."""
        return next((rate for highest, rate in self.rates if price <= highest), self.rates[-1][1])

    def exactly(self, steps: int) -> Self:
        """The same schedule with so many steps for each size, and no more."""
        steps = max(steps, 1)  # a size's circuit is checked after a step
        return replace(
            self,
            steps=steps,
            check_every=min(self.check_every, max(1, steps // 4)),
            warmup_steps=min(self.warmup_steps, steps // 4),
            halving_steps=0,
            plateau=None,
        )


@dataclass(frozen=True)
class CircuitBudget(TaskBudget):
    """The prompts and the steps of one circuit job."""

    train_prompts: int  # searches and fits go round so many
    attribution_prompts: int
    acdc_prompts: int  # on which each edge is tried
    gates: Mapping[str, GateSchedule]  # by ablation
    constants: ConstantFit
    ranking: GateSchedule  # of UGS, when it ranks every edge
    edition: int | None = field(default=2, kw_only=True)  # of these settings; see `runs/reuse.py`

    def with_steps(self, steps: int) -> Self:
        gates = {ablation: schedule.exactly(steps) for ablation, schedule in self.gates.items()}
        constants = replace(self.constants, schedule=self.constants.schedule.exactly(steps), fade_steps=None)
        ranking = self.ranking.exactly(steps)
        return replace(self, gates=gates, constants=constants, ranking=ranking, edition=None)


_WITH_THE_GATES = ConstantSteps("fast", 0.17)
_FOR_A_FIXED_CIRCUIT = ConstantSteps("fast", 0.25)


def _our_gates(
    steps: int, halving_steps: int, optimal_factor: float, plateau: Plateau | None = None
) -> dict[str, GateSchedule]:
    """The constants have to follow the gates, so optimal ablation takes `optimal_factor` times the steps."""
    plain = GateSchedule(steps, steps // 6, halving_steps, plateau=plateau)
    optimal = replace(
        plain,
        steps=round(optimal_factor * steps),
        check_every=round(optimal_factor * steps) // 6,
        halving_steps=round(optimal_factor * halving_steps),
        constants=_WITH_THE_GATES,
        warmup_steps=50,
    )
    return dict.fromkeys(["zero", "mean", "resample", "cf"], plain) | {"optimal": optimal}


def _at_a_high_rate(gates: Mapping[str, GateSchedule]) -> dict[str, GateSchedule]:
    """Let the logits move four times as fast, so that a short search trades more edges.

    Zero ablation keeps the lower rate, since the higher one leaves a larger gap there. So does optimal
    ablation, whose constants' steps were chosen with it.
    """
    faster = {
        ablation: replace(gates[ablation], rates=((10.0, 1.0),), last_rate_share=0.15)
        for ablation in ("mean", "resample", "cf")
    }
    return dict(gates) | faster


def _ranking(halving_steps: int) -> GateSchedule:
    """A search that starts with half the graph, and ends soon after it reaches its size."""
    return GateSchedule(20, 20, halving_steps, start_edges_per_source=_HALF_OF_ANY_GRAPH)


def _authors_gates(
    slower: int = 1, steps: int = 3000, constants: ConstantSteps | None = None
) -> GateSchedule:
    """The paper's settings, with its rates divided by `slower`."""
    return GateSchedule(
        steps,
        check_every=500,
        start_edges_per_source=None,
        prompts=5,
        masks=12,
        window=1.0,
        pull=0.0,
        start_logit=1.0,
        rates=((1e-4, 0.15 / slower), (5e-4, 0.1 / slower), (10.0, 0.05 / slower)),
        last_rate_share=1.0,
        beta2=0.995,
        scouts=False,
        prices_dangling_edges=True,
        max_gradient_norm=5.0,
        head_price=2e-4,
        constants=constants,
    )


BUDGETS = {
    "auto": CircuitBudget(
        "auto",
        mean_prompts=600,
        validation_prompts=120,
        test_prompts=420,
        train_prompts=36_000,
        attribution_prompts=240,
        acdc_prompts=15,
        gates=_at_a_high_rate(_our_gates(180, halving_steps=60, optimal_factor=1.5, plateau=SEARCH_PLATEAU)),
        ranking=_ranking(120),
        constants=ConstantFit(
            _FOR_A_FIXED_CIRCUIT,
            Schedule(6000, check_every=100, plateau=CONSTANTS_PLATEAU),
            fading=True,
            fade_steps=900,
        ),
        all_own_test_prompts=True,
        edition=3,
    ),
    "quick": CircuitBudget(
        "quick",
        mean_prompts=240,
        validation_prompts=60,
        test_prompts=120,
        train_prompts=3600,
        attribution_prompts=240,
        acdc_prompts=5,
        gates=_at_a_high_rate(_our_gates(120, halving_steps=50, optimal_factor=1.0)),
        ranking=_ranking(25),
        constants=ConstantFit(_FOR_A_FIXED_CIRCUIT, Schedule(120, check_every=40), fading=True),
        edition=3,
    ),
    "book": CircuitBudget(
        "book",
        mean_prompts=1200,
        validation_prompts=240,
        test_prompts=420,
        train_prompts=72_000,
        attribution_prompts=960,
        acdc_prompts=30,
        gates=_our_gates(420, halving_steps=180, optimal_factor=1.5),
        ranking=_ranking(120),
        constants=ConstantFit(_FOR_A_FIXED_CIRCUIT, Schedule(2400, check_every=300), fading=True),
        edition=4,
    ),
    "paper": CircuitBudget(
        "paper",
        mean_prompts=10_000,
        validation_prompts=1200,
        test_prompts=10_000,
        train_prompts=750_000,
        attribution_prompts=10_000,
        acdc_prompts=100,
        gates={
            "zero": _authors_gates(),
            "mean": _authors_gates(),
            "resample": _authors_gates(slower=2),
            "cf": _authors_gates(slower=5),
            "optimal": _authors_gates(steps=6000, constants=ConstantSteps("adam", 0.002)),
        },
        constants=ConstantFit(ConstantSteps("adam", 0.01), Schedule(10_000, check_every=500), prompts=75),
        ranking=_ranking(1000),
    ),
}
