"""How much work a job does. A budget is data: every one of them runs the same code."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from optablate_lite.circuits.constants import ConstantFit, ConstantSteps
from optablate_lite.circuits.gates import GateSchedule
from optablate_lite.lenses.fit import LensFit
from optablate_lite.optimize.loop import Schedule
from optablate_lite.tracing.oat import VectorFit

Choice = TypeVar("Choice")


@dataclass(frozen=True)
class AblationBudget:
    """Upper limits: a task with fewer prompts uses all that it has."""

    name: str
    mean_prompts: int
    validation_prompts: int
    test_prompts: int
    optimizer: str  # unless the user names the other
    start_samples: int
    min_gap: float  # in nats; where the mean costs less, the fast start is left as it is
    fast: Schedule
    adam: Schedule


ABLATION = {
    "quick": AblationBudget(
        "quick",
        mean_prompts=240,
        validation_prompts=30,
        test_prompts=30,
        optimizer="fast",
        start_samples=1200,
        min_gap=0.01,
        fast=Schedule(24, check_every=8, averaged=True, min_gain=0.02),
        adam=Schedule(100, check_every=25),
    ),
    "book": AblationBudget(
        "book",
        mean_prompts=1200,
        validation_prompts=240,
        test_prompts=420,
        optimizer="fast",
        start_samples=48_000,
        min_gap=0.0,
        fast=Schedule(200, check_every=40, averaged=True, min_gain=0.01),
        adam=Schedule(2000, check_every=250),
    ),
    "paper": AblationBudget(
        "paper",
        mean_prompts=10_000,
        validation_prompts=1200,
        test_prompts=10_000,
        optimizer="adam",
        start_samples=120_000,
        min_gap=0.0,
        fast=Schedule(2000, check_every=200, averaged=True),
        adam=Schedule(10_000, check_every=1000),
    ),
}


@dataclass(frozen=True)
class CircuitBudget:
    name: str
    mean_prompts: int
    validation_prompts: int
    test_prompts: int
    train_prompts: int  # searches and fits go round so many
    attribution_prompts: int
    acdc_prompts: int
    gates: Mapping[str, GateSchedule]  # of UGS and HCGS, by ablation
    constants: ConstantFit


_ALONGSIDE, _AFRESH = ConstantSteps("fast", 0.3), ConstantSteps("fast", 0.45)


def _our_gates(steps: int, optimal_steps: int, first_times: int) -> dict[str, GateSchedule]:
    """Several masks share a prompt's full run and its donor's. Constants learn more from fresh prompts."""
    plain = GateSchedule(steps, check_every=steps // 4, prompts=5, masks=3)
    optimal = GateSchedule(
        optimal_steps,
        optimal_steps // 4,
        constants=_ALONGSIDE,
        warm_up=50,
        first_times=first_times,
        later_share=0.5,
    )
    return dict.fromkeys(["zero", "mean", "resample", "cf"], plain) | {"optimal": optimal}


def _authors_gates(
    slower: int = 1, steps: int = 3000, constants: ConstantSteps | None = None
) -> GateSchedule:
    return GateSchedule(
        steps,
        check_every=500,
        prompts=5,
        masks=12,
        window=1.0,
        start=(1.0, 0.0),
        loosened=None,
        rates=((1e-4, 0.15 / slower), (5e-4, 0.1 / slower), (10.0, 0.05 / slower)),
        memory=0.995,
        clip=5.0,
        head_price=2e-4,
        constants=constants,
    )


CIRCUITS = {
    "quick": CircuitBudget(
        "quick",
        mean_prompts=240,
        validation_prompts=60,
        test_prompts=120,
        train_prompts=3600,
        attribution_prompts=240,
        acdc_prompts=5,
        gates=_our_gates(240, optimal_steps=240, first_times=1),
        constants=ConstantFit(_AFRESH, Schedule(120, check_every=40), fading=True),
    ),
    "book": CircuitBudget(
        "book",
        mean_prompts=1200,
        validation_prompts=240,
        test_prompts=420,
        train_prompts=36_000,
        attribution_prompts=960,
        acdc_prompts=30,
        gates=_our_gates(600, optimal_steps=900, first_times=2),
        constants=ConstantFit(_AFRESH, Schedule(2400, check_every=300), fading=True),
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


@dataclass(frozen=True)
class TracingBudget:
    name: str
    facts: int  # that the model knows
    validation_facts: int
    test_facts: int
    draws: int  # of the noise
    start: VectorFit  # from the mean, with nothing restored
    vectors: VectorFit  # from the better of the two, for each window and for restoring nothing alike


TRACING = {
    "quick": TracingBudget(
        "quick",
        facts=480,
        validation_facts=60,
        test_facts=100,
        draws=5,
        start=VectorFit(Schedule(100, check_every=25, averaged=True), 0.1, "scaled_adam"),
        vectors=VectorFit(Schedule(16, check_every=8, averaged=True), 0.012),
    ),
    "book": TracingBudget(
        "book",
        facts=2000,
        validation_facts=160,
        test_facts=200,
        draws=5,
        start=VectorFit(Schedule(400, check_every=50, averaged=True), 0.1, "scaled_adam"),
        vectors=VectorFit(Schedule(60, check_every=30, averaged=True), 0.012),
    ),
    "paper": TracingBudget(
        "paper",
        facts=100_000,
        validation_facts=500,
        test_facts=40_000,
        draws=5,
        start=VectorFit(Schedule(0, check_every=1), 0.0, "adam"),
        vectors=VectorFit(Schedule(1000, check_every=100), 0.001, "adam"),
    ),
}


@dataclass(frozen=True)
class LensBudget:
    name: str
    train_windows: int  # steps go round so many
    positions: int  # the last so many of each window are samples
    batch: int
    shortlist: int  # tokens of the vocabulary that a step reads
    mean_windows: int
    validation_windows: int
    test_windows: int
    fits: Mapping[str, LensFit]
    directions: int  # of each intervention
    intervened_windows: int


def _lens_fits(oca: int, tuned: int, checks: int, samples: int) -> dict[str, LensFit]:
    """A step of the tuned lens is much the cheaper, so it takes more of them."""
    return {
        lens: LensFit(Schedule(n, check_every=n // checks, averaged=True), unknowns, 16 * samples, samples)
        for lens, n, unknowns in (("tuned", tuned, 3.0), ("oca", oca, 0.4))
    }


LENSES = {
    "quick": LensBudget("quick", 384, 24, 256, 4096, 256, 128, 256, _lens_fits(32, 72, 2, 1024), 16, 16),
    "book": LensBudget("book", 12_800, 24, 384, 4096, 2048, 512, 1024, _lens_fits(120, 960, 6, 3072), 64, 64),
    "paper": LensBudget(
        "paper",
        3_000_000,
        1,
        128,
        10**6,
        10_000,
        1024,
        10_000,
        _lens_fits(30_000, 60_000, 30, 12_800),
        256,
        256,
    ),
}


@dataclass(frozen=True)
class ElicitBudget:
    name: str
    prefixes: int
    queries: int  # that share each


ELICITATION = {
    "quick": ElicitBudget("quick", prefixes=12, queries=10),
    "book": ElicitBudget("book", prefixes=20, queries=20),
    "paper": ElicitBudget("paper", prefixes=2000, queries=1),
}

Budget = AblationBudget | CircuitBudget | TracingBudget | LensBudget | ElicitBudget


def choose(kind: str, name: str, known: Mapping[str, Choice]) -> Choice:
    if name not in known:
        raise ValueError(f"Unknown {kind} {name!r}. Choose from: {', '.join(known)}.")
    return known[name]
