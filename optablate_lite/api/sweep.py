"""An ablation job as stages of units: means, the fast start, a fit for each component, then scores."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
from torch import Tensor

from optablate_lite.ablation.constants import Constant, count_slots, mean_constants
from optablate_lite.ablation.losses import (
    Loss,
    describe_loss,
    kl_divergence,
    loss_signature,
    require_gradient,
)
from optablate_lite.ablation.methods import (
    METHODS,
    Replacement,
    Sources,
    counterfactual,
    select_methods,
)
from optablate_lite.ablation.optimal import BATCH_SIZES, CANDIDATES, Search, TrainingBatches, has_converged
from optablate_lite.ablation.scoring import Scorer
from optablate_lite.ablation.sensitivity import expansion_of, gather_statistics, spans, statistics_bytes
from optablate_lite.api.job import SubtaskJob, checked_prompts
from optablate_lite.engine.batch import Tokens
from optablate_lite.engine.clean import AnyEngine
from optablate_lite.engine.components import Component
from optablate_lite.engine.forward import Engine
from optablate_lite.engine.memory import Footprint
from optablate_lite.engine.models import engine_for
from optablate_lite.engine.targets import Target, components, members, select_targets
from optablate_lite.engine.weights import Model
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.loop import Schedule
from optablate_lite.runs import budgets
from optablate_lite.runs.budgets import AblationBudget, choose
from optablate_lite.runs.files import Arrays, Results
from optablate_lite.runs.runner import Runner
from optablate_lite.runs.timetable import Work
from optablate_lite.runs.units import Tensors, Unit
from optablate_lite.stats import standard_error
from optablate_lite.tasks.task import Task

_PASSES = 8  # over a small training set, in the fast start; each pass draws new probes
_STAGES = {"fast": "fit", "adam": "adam"}  # of each optimiser's fits
_FEW, _USUAL_STEPS_OF_FEW, _USUAL_STEPS_OF_MANY = 12, 120, 40  # for a forecast of the time

Means = Mapping[Target, Constant]
Fits = Mapping[Target, Tensors]


class FitNote(NamedTuple):
    """The columns of `gaps.csv` that only a fitted constant has."""

    train_prompts: int | None = None
    winner: str | None = None
    converged: bool | None = None


class Scoring(SubtaskJob[AnyEngine]):
    """A job that ends in `gaps.csv`."""

    loss: Loss

    def score(self, runner: Runner, values: Mapping[tuple[Target, str], Replacement]) -> Arrays:
        """Each test prompt's gap, by `component/method`."""
        scorer = Scorer(self.engine, self.test, self.loss)

        def unit(component: Target, value: Replacement, _: Checkpoint) -> Tensors:
            return {"gaps": scorer.gaps(component, value)}

        found = runner.stage(
            "score", {f"{c}.{m}": partial(unit, c, value) for (c, m), value in values.items()}
        )
        return {f"{c}/{m}": found[f"{c}.{m}"]["gaps"].cpu().numpy() for c, m in values}

    def sign_loss(self) -> None:
        """Record what the user's loss gives, so that a folder is not reused after the loss has changed."""
        if self.loss is not kl_divergence:
            prompts = [*self.test, *self.validation]
            self.settings["signatures"]["loss"] = loss_signature(self.loss, prompts, self.sample_predictions)

    def ablated_run(self, target: Target) -> float:
        """The operations for one prompt with `target` ablated. The engine starts at the target's layer."""
        if not isinstance(self.engine, Engine):
            return 2 * self.operations.forward(self.mean_length)
        later = self.engine.n_layers - 1 - min(part.layer for part in components(target))
        return self.operations.forward(self.mean_length, later)

    def scoring_work(self, targets: Sequence[Target], methods: int) -> Work:
        each_prompt = methods * sum(map(self.ablated_run, targets))
        clean_runs = 2 * self.operations.forward(self.mean_length)
        return Work(methods * len(targets), len(self.test) * (each_prompt + clean_runs))

    def gaps(self, losses: Arrays, notes: Mapping[str, FitNote]) -> pd.DataFrame:
        """A row for each of `losses`. Those that have `notes` say what came of their fit."""
        rows = [
            (*key.split("/"), x.mean(dtype=float), standard_error(x), len(x), *notes.get(key, FitNote()))
            for key, x in losses.items()
        ]
        columns = ["component", "method", "gap", "stderr", "n", *FitNote._fields]
        return pd.DataFrame(rows, columns=columns).astype({"train_prompts": "Int64", "converged": "boolean"})


class Sweep(Scoring):
    def __init__(
        self,
        model: Model,
        task: Task,
        budget: AblationBudget,
        components: Iterable[str] | None = None,
        methods: Iterable[str] | None = None,
        constants: str = "per_position",
        loss: Loss = kl_divergence,
        optimizer: str | None = None,
        seed: int = 0,
    ) -> None:
        prompts = checked_prompts(model, task)
        self.components = select_targets(components, model.cfg.n_layers, model.cfg.n_heads)
        super().__init__("ablate", model, engine_for(model, self.components, prompts), task, budget, seed)
        self.budget, self.loss, engine = budget, loss, self.engine
        self.optimizer = budget.optimizer if optimizer is None else optimizer
        choose("optimizer", self.optimizer, BATCH_SIZES)
        self.methods = select_methods(methods, task.train[0], task.test[0])
        shared = (budget.start_samples_each or 0) * len(self.single_components())
        self.samples = min(max(budget.start_samples, shared), _PASSES * len(self.train))
        self.slots = count_slots(constants, self.donor.pool)
        if "resample" in self.methods:
            for prompt in self.test:
                self.donor(prompt)
        trial = loss, task.train[:2], engine.d_vocab, engine.device
        if "optimal" in self.methods:
            require_gradient(*trial)
        self.settings["options"] = {
            **describe_targets(engine, self.components),
            "methods": self.methods,
            "constants": constants,
            "optimizer": self.optimizer,
            "loss": describe_loss(*trial),
        }
        self.sign_loss()

    def single_components(self) -> list[Component]:
        """The targets that get a fast start: single heads and MLPs, on the engine."""
        if self.optimizer != "fast" or not isinstance(self.engine, Engine) or "optimal" not in self.methods:
            return []
        return [target for target in self.components if isinstance(target, Component)]

    def footprint(self) -> Footprint:
        footprint = super().footprint()
        if not isinstance(self.engine, Engine):
            return footprint
        start = statistics_bytes(self.engine, self.single_components(), self.slots, self.samples)
        return replace(footprint, weights=footprint.weights + start)

    def forecast(self) -> dict[str, Work]:
        clean_run, passes = self.operations.forward(self.mean_length), 1 + ("cf_mean" in self.methods)
        plan = {
            "means": Work(passes, passes * len(self.pool) * clean_run),
            "score": self.scoring_work(self.components, len(self.methods)),
        }
        if "optimal" not in self.methods:
            return plan
        if self.single_components():
            plan["start"] = Work(len(spans(self.samples)), 2 * self.samples * clean_run, flexible=True)
        # Most of a model's components need few steps, but those that a user picks out seldom do.
        usual = _USUAL_STEPS_OF_MANY if len(self.components) > _FEW else _USUAL_STEPS_OF_FEW
        schedule = self.budget.adam if self.optimizer == "adam" else self.budget.fast
        steps = schedule.likely_steps(usual * BATCH_SIZES["fast"] // BATCH_SIZES[self.optimizer])
        trained = steps * BATCH_SIZES[self.optimizer]
        runs = 2 * trained + (2 + steps / schedule.check_every) * len(self.validation)
        operations = runs * sum(map(self.ablated_run, self.components)) + trained * clean_run
        return plan | {_STAGES[self.optimizer]: Work(len(self.components), operations, flexible=True)}

    def notes(self, fits: Fits, optimizer: str, method: str) -> dict[str, FitNote]:
        """What came of each fit, by `component/method`."""
        notes = {}
        for target, fit in fits.items():
            fast = budgets.COMPONENT_PLATEAU if target in self.single_components() else budgets.SET_PLATEAU
            notes[f"{target}/{method}"] = FitNote(
                train_prompts=int(fit["prompts"]) or len(self.pool),
                winner=CANDIDATES[int(fit["winner"])],
                converged=has_converged(fit, budgets.ADAM_PLATEAU if optimizer == "adam" else fast),
            )
        return notes

    def work(self, runner: Runner) -> Results:
        means = self.means(runner, self.donor.pool, "prompts")
        fits = self.fit(runner, means, self.optimizer) if "optimal" in self.methods else {}
        return self.report(runner, means, fits)

    def report(self, runner: Runner, means: Means, fits: Fits) -> Results:
        cf_means: Means = {}
        if "cf_mean" in self.methods:
            cf_means = self.means(runner, [counterfactual(prompt) for prompt in self.pool], "counterfactuals")
        sources = Sources(means, cf_means, {c: fit["constant"] for c, fit in fits.items()}, self.donor)
        values = {
            (c, method): METHODS[method](sources, c) for c in self.components for method in self.methods
        }
        losses = self.score(runner, values)
        constants = {
            f"{c}/{m}": value.cpu().numpy() for (c, m), value in values.items() if isinstance(value, Tensor)
        }
        tables = {
            "gaps": self.gaps(losses, self.notes(fits, self.optimizer, "optimal")),
            "curves": _curves(fits),
        }
        return Results(tables, {"constants": constants, "losses": losses})

    def means(self, runner: Runner, prompts: Sequence[Tokens], name: str) -> Means:
        def unit(_: Checkpoint) -> Tensors:
            found = mean_constants(self.engine, self.components, prompts, self.slots)
            return {str(component): mean for component, mean in found.items()}

        found = runner.stage("means", {name: unit})[name]
        return {component: found[str(component)] for component in self.components}

    def fit(self, runner: Runner, means: Means, optimizer: str) -> Fits:
        train, engine, budget = self.train, self.engine, self.budget
        validation = Scorer(engine, self.validation, self.loss)

        def search(schedule: Schedule, first: int, apart: bool = False) -> Search:
            batches = TrainingBatches(engine, train, BATCH_SIZES[optimizer], first, self.seed, apart)
            # The expansion is of KL, so under another loss it cannot tell where steps are needless.
            return Search(
                batches, validation, schedule, budget.min_gap if self.loss is kl_divergence else 0.0
            )

        if optimizer == "adam":
            fit = search(budget.adam, self.samples).adam
        else:
            as_adam = replace(budget.adam, averaged=True, min_gain=budget.fast.min_gain)
            fit = search(budget.stepwise or as_adam, 0, apart=True).stepwise
        units: dict[str, Unit] = {str(c): partial(fit, c, means[c]) for c in self.components}
        single = {c: means[c] for c in self.single_components()}
        if optimizer == "fast" and single and isinstance(engine, Engine):
            gather = partial(gather_statistics, engine, single, train, self.samples, self.seed)
            parts = {str(span.start): partial(gather, span) for span in spans(self.samples)}
            gathered, fast = runner.stage("start", parts), search(budget.fast, self.samples).fast

            def unit(component: Component, state: Checkpoint) -> Tensors:
                expansion = expansion_of([gathered[name] for name in parts], component)
                return fast(component, means[component], expansion, state)

            units |= {str(c): partial(unit, c) for c in single}
        found = runner.stage(_STAGES[optimizer], units)
        return {component: found[str(component)] for component in self.components}


def describe_targets(engine: AnyEngine, targets: Sequence[Target]) -> dict[str, Any]:
    """For the manifest: what it takes to turn the run's constants into hooks."""
    described: dict[str, Any] = {"components": list(map(str, targets))}
    if any(len(members(target)) > 1 for target in targets):
        described["widths"] = {
            str(part): engine.width(part) for target in targets for part in members(target)
        }
    return described if isinstance(engine, Engine) else described | {"plain_hooks": True}


def _curves(fits: Fits) -> pd.DataFrame:
    """The validation gap of every candidate."""
    rows: list[tuple[str, str, int, float]] = []
    for c, fit in fits.items():
        rows += [
            (str(c), name, 0, gap) for name, gap in zip(CANDIDATES, fit["starts"].tolist(), strict=False)
        ]
        rows += [(str(c), CANDIDATES[-1], int(step), gap) for step, gap, _ in fit["curve"].tolist()]
    return pd.DataFrame(rows, columns=["component", "candidate", "step", "validation"])
