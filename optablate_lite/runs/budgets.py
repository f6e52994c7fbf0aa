"""How much work a job does. A budget is data: every one of them runs the same code."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self, TypeVar

from optablate_lite.circuits.constants import ConstantFit, ConstantSteps
from optablate_lite.circuits.gates import SEARCH_PLATEAU, GateSchedule
from optablate_lite.lenses.fit import LensFit
from optablate_lite.optimize.loop import Schedule
from optablate_lite.optimize.plateau import Plateau
from optablate_lite.runs.limits import Budget
from optablate_lite.tracing.oat import VectorFit

Choice = TypeVar("Choice")


# The rules by which `auto` stops. Under any budget, a fit is reported as converged if it meets its rule.
COMPONENT_PLATEAU = Plateau(steps=20, gain=0.03)
SET_PLATEAU = Plateau(steps=60, gain=0.03)  # with no fast start, the first steps are the least sure
ADAM_PLATEAU = Plateau(steps=500, gain=0.02)
CIRCUIT_PLATEAU = Plateau(steps=300, gain=0.05)
FIRST_VECTOR_PLATEAU = Plateau(steps=150, gain=0.01)
VECTOR_PLATEAU = Plateau(steps=30, gain=0.02)  # of the loss with nothing restored
LENS_PLATEAUS = {"tuned": Plateau(steps=160, gain=0.015), "oca": Plateau(steps=40, gain=0.015)}


@dataclass(frozen=True)
class JobBudget:
    """Upper limits: a job with less data uses all that it has."""

    name: str
    asked: Budget = field(default=Budget(), kw_only=True)  # the limits that the user changed

    def with_steps(self, steps: int) -> Self:
        """The same budget, with so many steps for each fit or search."""
        return self

    def with_test_prompts(self, count: int) -> Self:
        raise NotImplementedError


@dataclass(frozen=True)
class AblationBudget(JobBudget):
    mean_prompts: int
    validation_prompts: int
    test_prompts: int
    optimizer: str  # unless the user names the other
    start_samples: int
    min_gap: float  # in nats; where the mean costs less, the fast start is left as it is
    fast: Schedule
    adam: Schedule
    stepwise: Schedule | None = None  # for sets and plain hooks; by default, as many steps as Adam's
    # The start serves all components at once, so it pays to take this many samples for each, if that is more.
    start_samples_each: int | None = None
    all_own_test_prompts: bool | None = None  # `test_prompts` limits only a built-in task

    def with_steps(self, steps: int) -> Self:
        fast = self.fast.exactly(steps)
        return replace(self, fast=fast, adam=self.adam.exactly(steps), stepwise=fast, min_gap=0.0)

    def with_test_prompts(self, count: int) -> Self:
        return replace(self, test_prompts=count)


ABLATION = {
    "auto": AblationBudget(
        "auto",
        mean_prompts=600,
        validation_prompts=120,
        test_prompts=420,
        optimizer="fast",
        start_samples=1200,
        min_gap=0.0,
        fast=Schedule(1000, check_every=20, averaged=True, plateau=COMPONENT_PLATEAU),
        adam=Schedule(10_000, check_every=250, plateau=ADAM_PLATEAU),
        stepwise=Schedule(2000, check_every=20, averaged=True, plateau=SET_PLATEAU),
        start_samples_each=77,
        all_own_test_prompts=True,
    ),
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
class CircuitBudget(JobBudget):
    mean_prompts: int
    validation_prompts: int
    test_prompts: int
    train_prompts: int  # searches and fits go round so many
    attribution_prompts: int
    acdc_prompts: int
    gates: Mapping[str, GateSchedule]  # of UGS and HCGS, by ablation
    constants: ConstantFit
    all_own_test_prompts: bool | None = None  # `test_prompts` limits only a built-in task

    def with_steps(self, steps: int) -> Self:
        gates = {ablation: schedule.exactly(steps) for ablation, schedule in self.gates.items()}
        constants = replace(self.constants, schedule=self.constants.schedule.exactly(steps), fade_steps=None)
        return replace(self, gates=gates, constants=constants)

    def with_test_prompts(self, count: int) -> Self:
        return replace(self, test_prompts=count)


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
    "auto": CircuitBudget(
        "auto",
        mean_prompts=600,
        validation_prompts=120,
        test_prompts=420,
        train_prompts=36_000,
        attribution_prompts=480,
        acdc_prompts=15,
        gates={
            ablation: replace(schedule, plateau=SEARCH_PLATEAU)
            for ablation, schedule in _our_gates(400, optimal_steps=600, first_times=2).items()
        },
        constants=ConstantFit(
            _AFRESH, Schedule(6000, check_every=100, plateau=CIRCUIT_PLATEAU), fading=True, fade_steps=900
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
class TracingBudget(JobBudget):
    facts: int  # that the model knows
    validation_facts: int
    test_facts: int
    draws: int  # of the noise
    start: VectorFit  # from the mean, with nothing restored
    vectors: VectorFit  # from the better of the two, for each window and for restoring nothing alike

    def with_steps(self, steps: int) -> Self:
        """The first vector keeps its own schedule, so that more steps go to every window alike."""
        return replace(self, vectors=replace(self.vectors, schedule=self.vectors.schedule.exactly(steps)))

    def with_test_prompts(self, count: int) -> Self:
        return replace(self, test_facts=count)


TRACING = {
    "auto": TracingBudget(
        "auto",
        facts=2000,
        validation_facts=160,
        test_facts=200,
        draws=5,
        start=VectorFit(
            Schedule(2000, check_every=50, averaged=True, plateau=FIRST_VECTOR_PLATEAU), 0.1, "scaled_adam"
        ),
        vectors=VectorFit(Schedule(600, check_every=30, averaged=True, plateau=VECTOR_PLATEAU), 0.012),
    ),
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
class LensBudget(JobBudget):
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

    def with_steps(self, steps: int) -> Self:
        fits = {lens: replace(fit, schedule=fit.schedule.exactly(steps)) for lens, fit in self.fits.items()}
        return replace(self, fits=fits)

    def with_test_prompts(self, count: int) -> Self:
        return replace(self, test_windows=count)


def _lens_fits(oca: int, tuned: int, checks: int, samples: int) -> dict[str, LensFit]:
    """A step of the tuned lens is much the cheaper, so it takes more of them."""
    return {
        lens: LensFit(Schedule(n, check_every=n // checks, averaged=True), unknowns, 16 * samples, samples)
        for lens, n, unknowns in (("tuned", tuned, 3.0), ("oca", oca, 0.4))
    }


def _converging_lens_fits() -> dict[str, LensFit]:
    fits = {}
    for lens, fit in _lens_fits(1200, 9600, 1, 3072).items():
        plateau = LENS_PLATEAUS[lens]
        schedule = replace(fit.schedule, check_every=plateau.steps // 2, plateau=plateau)
        fits[lens] = replace(fit, schedule=schedule)
    return fits


LENSES = {
    "auto": LensBudget("auto", 12_800, 24, 384, 4096, 2048, 512, 1024, _converging_lens_fits(), 64, 64),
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
class ElicitBudget(JobBudget):
    prefixes: int
    queries: int  # that share each

    def with_test_prompts(self, count: int) -> Self:
        """Intervals are over prefixes, so it is their queries that become fewer."""
        prefixes = max(2, min(self.prefixes, count))
        queries = max(1, min(self.queries, count // prefixes))
        return replace(self, prefixes=max(2, count // queries), queries=queries)


ELICITATION = {
    "auto": ElicitBudget("auto", prefixes=20, queries=20),
    "quick": ElicitBudget("quick", prefixes=12, queries=10),
    "book": ElicitBudget("book", prefixes=20, queries=20),
    "paper": ElicitBudget("paper", prefixes=2000, queries=1),
}

Chosen = TypeVar("Chosen", bound=JobBudget)


def resolve(budget: str | Budget, known: Mapping[str, Chosen]) -> Chosen:
    """One of a job's `known` budgets, with the limits that the user changed."""
    if not isinstance(budget, str | Budget):
        raise ValueError(f"A budget is a name ({', '.join(known)}) or a `Budget`, not {budget!r}.")
    asked = Budget(budget) if isinstance(budget, str) else budget
    chosen = replace(choose("budget", asked.base, known), asked=asked)
    if asked.steps is not None:
        chosen = chosen.with_steps(int(asked.steps))
    if asked.test_prompts is not None:
        chosen = chosen.with_test_prompts(int(asked.test_prompts))
    return chosen


def describe_budget(budget: JobBudget) -> dict[str, Any]:
    """For the manifest. The memory limit is left out, so that a run can be resumed under another."""
    described = asdict(budget)
    del described["asked"]
    if budget.asked.seconds is not None:
        described["seconds"] = float(budget.asked.seconds)
    return described


def choose(kind: str, name: str, known: Mapping[str, Choice]) -> Choice:
    if name not in known:
        raise ValueError(f"Unknown {kind} {name!r}. Choose from: {', '.join(known)}.")
    return known[name]
