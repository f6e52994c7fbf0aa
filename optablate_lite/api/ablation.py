"""`ablate`: the loss gap of each component under each method."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import pandas as pd
from torch import Tensor

from optablate_lite.ablation.constants import Constant, count_slots, mean_constants
from optablate_lite.ablation.losses import Loss, kl_divergence
from optablate_lite.ablation.methods import METHODS, RandomDonor, Replacement, Sources, counterfactual, select_methods
from optablate_lite.ablation.scoring import Scorer
from optablate_lite.engine.batch import Tokens
from optablate_lite.engine.components import Component, select_components
from optablate_lite.engine.models import checked_engine, describe
from optablate_lite.engine.weights import Model
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.runs import budgets
from optablate_lite.runs.files import Run
from optablate_lite.runs.runner import Results, Runner, run_job
from optablate_lite.runs.units import Tensors
from optablate_lite.stats import standard_error
from optablate_lite.tasks.task import Task


class Sweep:
    """One ablation job. Making it checks every argument; `work` is the long part."""

    def __init__(
        self,
        model: Model,
        task: Task,
        components: Iterable[str] | None = None,
        methods: Iterable[str] | None = None,
        constants: str = "per_position",
        loss: Loss = kl_divergence,
        budget: str = "quick",
        seed: int = 0,
    ) -> None:
        self.budget = budgets.choose("budget", budget, budgets.ABLATION)
        self.methods = select_methods(methods, task.train[0], task.test[0])
        self.engine = checked_engine(model)
        self.components = select_components(components, self.engine.n_layers, self.engine.n_heads)
        self.task, self.loss, self.seed = task, loss, seed
        self.pool = [*task.train, *task.validation] if task.given_test else task.train[: self.budget.mean_prompts]
        self.test = task.test if task.given_test else task.test[: self.budget.test_prompts]
        self.donor = RandomDonor([prompt.tokens for prompt in self.pool], seed)
        self.slots = count_slots(constants, self.donor.pool)
        self.settings = {
            "job": "ablate",
            "model": describe(self.engine),
            "data": task.name,
            "seed": seed,
            "budget": asdict(self.budget),
            "options": {"components": list(map(str, self.components)), "methods": self.methods},
            "samples": {"means": len(self.pool), "test": len(self.test)},
        }

    def work(self, runner: Runner) -> Results:
        pools = {"prompts": self.donor.pool}
        if "cf_mean" in self.methods:
            pools["counterfactuals"] = [counterfactual(prompt) for prompt in self.pool]
        means = runner.stage("means", {name: partial(self._means, pool) for name, pool in pools.items()})
        found = {name: {c: tensors[str(c)] for c in self.components} for name, tensors in means.items()}
        sources = Sources(found["prompts"], found.get("counterfactuals", {}), {}, self.donor)
        scorer = Scorer(self.engine, self.test, self.loss)
        replacements = {(c, method): METHODS[method](sources, c) for c in self.components for method in self.methods}
        units = {f"{c}.{method}": partial(_score, scorer, c, value) for (c, method), value in replacements.items()}
        scores = runner.stage("score", units)
        losses = {f"{c}/{method}": scores[f"{c}.{method}"]["gaps"].cpu().numpy() for c, method in replacements}
        rows = [(*key.split("/"), x.mean(dtype=float), standard_error(x), len(x)) for key, x in losses.items()]
        gaps = pd.DataFrame(rows, columns=["component", "method", "gap", "stderr", "n"])
        return {"gaps": gaps}, {"losses": losses}

    def _means(self, pool: Sequence[Tokens], _: Checkpoint) -> Tensors:
        return {str(c): mean for c, mean in mean_constants(self.engine, self.components, pool, self.slots).items()}


def _score(scorer: Scorer, component: Component, replacement: Replacement, _: Checkpoint) -> Tensors:
    return {"gaps": scorer.gaps(component, replacement)}
