"""How much work a circuit job does under each named budget, and the settings of its searches and fits."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from optablate_lite.ablation.samples import TaskBudget
from optablate_lite.optimize.loop import Plateau, Schedule

# The rules by which `auto` stops. Under any budget, a result is reported as converged if it meets its rule.
SEARCH_PLATEAU = Plateau(steps=100, gain=0.05)
CONSTANTS_PLATEAU = Plateau(steps=300, gain=0.05)

_LEAST_RATE_SHARE = 0.05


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
    """The settings of the loop in `gates.py`, which UGS and HCGS share."""

    steps: int  # for each size
    check_every: int
    prompts: int = 15  # in each step
    masks: int = 1  # for each prompt
    window: float = 2.0  # UGS's
    start: tuple[float, float] = (0.0, 2.0)  # with (a, b), logits start at a + b · log(size / rank)
    # A smaller size goes on from the last one's logits, cut down to this. With None, it starts afresh.
    max_carried_logit: float | None = field(default=4.0, metadata={"saved_as": "loosened"})
    rates: tuple[tuple[float, float], ...] = ((10.0, 0.25),)  # pairs of a price, and Adam's rate up to it
    beta2: float = field(default=0.999, metadata={"saved_as": "memory"})
    max_gradient_norm: float | None = field(default=None, metadata={"saved_as": "clip"})
    head_price: float = 0.0  # each head in use costs this much, or half an edge's price if that is less
    constants: ConstantSteps | None = None  # under optimal ablation, how they are trained with the gates
    # Steps in which only the constants learn. Their first gaps are huge, and Adam would long remember that.
    warmup_steps: int = field(default=0, metadata={"saved_as": "warm_up"})
    # The first size has to learn the constants, and the later ones only to adapt them. So the first takes
    # this many times the steps, and the later ones this share of the constants' rate.
    first_size_factor: int = field(default=1, metadata={"saved_as": "first_times"})
    later_rate_share: float = field(default=1.0, metadata={"saved_as": "later_share"})
    plateau: Plateau | None = None  # hold each size for further checks, until it has converged by this rule

    def total_steps(self, n_sizes: int) -> int:
        """The steps for so many sizes, if none is held."""
        return (self.first_size_factor + n_sizes - 1) * self.steps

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
            first_size_factor=1,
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

    def with_steps(self, steps: int) -> Self:
        gates = {ablation: schedule.exactly(steps) for ablation, schedule in self.gates.items()}
        constants = replace(self.constants, schedule=self.constants.schedule.exactly(steps), fade_steps=None)
        return replace(self, gates=gates, constants=constants)


_WITH_THE_GATES = ConstantSteps("fast", 0.3)
_FOR_A_FIXED_CIRCUIT = ConstantSteps("fast", 0.45)


def _our_gates(
    steps: int, optimal_steps: int, first_size_factor: int, plateau: Plateau | None = None
) -> dict[str, GateSchedule]:
    """Several masks share a prompt's full run and its donor's. But constants learn more from new prompts."""
    plain = GateSchedule(steps, check_every=steps // 4, prompts=5, masks=3, plateau=plateau)
    optimal = GateSchedule(
        optimal_steps,
        check_every=optimal_steps // 4,
        constants=_WITH_THE_GATES,
        warmup_steps=50,
        first_size_factor=first_size_factor,
        later_rate_share=0.5,
        plateau=plateau,
    )
    return dict.fromkeys(["zero", "mean", "resample", "cf"], plain) | {"optimal": optimal}


def _authors_gates(
    slower: int = 1, steps: int = 3000, constants: ConstantSteps | None = None
) -> GateSchedule:
    """The paper's settings, with its rates divided by `slower`."""
    return GateSchedule(
        steps,
        check_every=500,
        prompts=5,
        masks=12,
        window=1.0,
        start=(1.0, 0.0),
        max_carried_logit=None,
        rates=((1e-4, 0.15 / slower), (5e-4, 0.1 / slower), (10.0, 0.05 / slower)),
        beta2=0.995,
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
        attribution_prompts=480,
        acdc_prompts=15,
        gates=_our_gates(400, optimal_steps=600, first_size_factor=2, plateau=SEARCH_PLATEAU),
        constants=ConstantFit(
            _FOR_A_FIXED_CIRCUIT,
            Schedule(6000, check_every=100, plateau=CONSTANTS_PLATEAU),
            fading=True,
            fade_steps=900,
        ),
        all_own_test_prompts=True,
    ),
    "quick": CircuitBudget(
        "quick",
        mean_prompts=240,
        validation_prompts=60,
        test_prompts=120,
        train_prompts=3600,
        attribution_prompts=240,
        acdc_prompts=5,
        gates=_our_gates(240, optimal_steps=240, first_size_factor=1),
        constants=ConstantFit(_FOR_A_FIXED_CIRCUIT, Schedule(120, check_every=40), fading=True),
    ),
    "book": CircuitBudget(
        "book",
        mean_prompts=1200,
        validation_prompts=240,
        test_prompts=420,
        train_prompts=36_000,
        attribution_prompts=960,
        acdc_prompts=30,
        gates=_our_gates(600, optimal_steps=900, first_size_factor=2),
        constants=ConstantFit(_FOR_A_FIXED_CIRCUIT, Schedule(2400, check_every=300), fading=True),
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
    ),
}
