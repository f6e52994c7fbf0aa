"""An ablation job as stages of units: means, the fast start, a fit for each component, then scores."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
from torch import Tensor

from optablate_lite.ablation.constants import Constant, count_slots, mean_constants
from optablate_lite.ablation.losses import Loss, describe_loss, kl_divergence, require_gradient
from optablate_lite.ablation.methods import (
    METHODS,
    Replacement,
    Sources,
    counterfactual,
    select_methods,
)
from optablate_lite.ablation.optimal import BATCH_SIZES, CANDIDATES, Search, TrainingBatches
from optablate_lite.ablation.scoring import Scorer
from optablate_lite.ablation.sensitivity import expansion_of, gather_statistics, spans
from optablate_lite.api.job import SubtaskJob
from optablate_lite.engine.batch import Tokens
from optablate_lite.engine.clean import AnyEngine
from optablate_lite.engine.components import Component
from optablate_lite.engine.forward import Engine
from optablate_lite.engine.models import engine_for, require_usable
from optablate_lite.engine.targets import Target, members, select_targets
from optablate_lite.engine.weights import Model
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.loop import Schedule
from optablate_lite.runs.budgets import AblationBudget, choose
from optablate_lite.runs.files import Arrays, Results
from optablate_lite.runs.runner import Runner
from optablate_lite.runs.units import Tensors, Unit
from optablate_lite.stats import standard_error
from optablate_lite.tasks.task import Task

_PASSES = 8  # over a small training set, in the fast start; each pass draws new probes

Means = Mapping[Target, Constant]
Fits = Mapping[Target, Tensors]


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

    def gaps(self, losses: Arrays, fits: Fits, method: str = "optimal") -> pd.DataFrame:
        """A row for each of `losses`. Those of `method` say what came of their fit."""
        notes = {
            f"{c}/{method}": (int(fit["prompts"]) or len(self.pool), CANDIDATES[int(fit["winner"])])
            for c, fit in fits.items()
        }
        rows = [
            (*key.split("/"), x.mean(dtype=float), standard_error(x), len(x), *notes.get(key, (None, None)))
            for key, x in losses.items()
        ]
        columns = ["component", "method", "gap", "stderr", "n", "train_prompts", "winner"]
        return pd.DataFrame(rows, columns=columns).astype({"train_prompts": "Int64"})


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
        require_usable(model)
        self.components = select_targets(components, model.cfg.n_layers, model.cfg.n_heads)
        super().__init__("ablate", model, engine_for(model, self.components), task, budget, seed)
        self.budget, self.loss, engine = budget, loss, self.engine
        self.optimizer = budget.optimizer if optimizer is None else optimizer
        choose("optimizer", self.optimizer, BATCH_SIZES)
        self.methods = select_methods(methods, task.train[0], task.test[0])
        self.samples = min(budget.start_samples, _PASSES * len(task.train))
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
        tables = {"gaps": self.gaps(losses, fits), "curves": _curves(fits)}
        return Results(tables, {"constants": constants, "losses": losses})

    def means(self, runner: Runner, prompts: Sequence[Tokens], name: str) -> Means:
        def unit(_: Checkpoint) -> Tensors:
            found = mean_constants(self.engine, self.components, prompts, self.slots)
            return {str(component): mean for component, mean in found.items()}

        found = runner.stage("means", {name: unit})[name]
        return {component: found[str(component)] for component in self.components}

    def fit(self, runner: Runner, means: Means, optimizer: str) -> Fits:
        train, engine, budget = self.task.train, self.engine, self.budget
        validation = Scorer(engine, self.validation, self.loss)

        def search(schedule: Schedule, first: int, apart: bool = False) -> Search:
            batches = TrainingBatches(engine, train, BATCH_SIZES[optimizer], first, self.seed, apart)
            # The expansion is of KL, so under another loss it cannot tell where steps are needless.
            return Search(
                batches, validation, schedule, budget.min_gap if self.loss is kl_divergence else 0.0
            )

        if optimizer == "adam":
            fit = search(budget.adam, self.samples).adam
        else:  # with no fast start, it takes as many steps as Adam does
            fit = search(
                replace(budget.adam, averaged=True, min_gain=budget.fast.min_gain), 0, apart=True
            ).stepwise
        units: dict[str, Unit] = {str(c): partial(fit, c, means[c]) for c in self.components}
        single = {c: means[c] for c in self.components if isinstance(c, Component)}
        if optimizer == "fast" and single and isinstance(engine, Engine):
            gather = partial(gather_statistics, engine, single, train, self.samples, self.seed)
            parts = {str(span.start): partial(gather, span) for span in spans(self.samples)}
            gathered, fast = runner.stage("start", parts), search(budget.fast, self.samples).fast

            def unit(component: Component, state: Checkpoint) -> Tensors:
                expansion = expansion_of([gathered[name] for name in parts], component)
                return fast(component, means[component], expansion, state)

            units |= {str(c): partial(unit, c) for c in single}
        found = runner.stage("adam" if optimizer == "adam" else "fit", units)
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
