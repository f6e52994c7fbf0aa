"""`screen`: an estimate of every gap at once, from one backward pass for each prompt.

By the expansion in `optimize/fisher.py`, replacing a value A by a gives a gap of about ½ E[y²], where
y = Σ over positions of gᵀ(A − a), and g is a probe's gradient. One pass gives g for every head, MLP, neuron
and feature. The members of a family, such as a layer's neurons, are handled together as one tensor.
"""

import math
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from optablate_lite.ablation.budgets import SCREEN_BUDGETS, ScreenBudget
from optablate_lite.ablation.fast_start import CHUNK, pack_apart, probe_batches, probe_run
from optablate_lite.ablation.groups import FamilyConstant, Probed, grouped
from optablate_lite.ablation.manifest import (
    as_flags,
    describe_targets,
    dictionaries_of,
    dictionary_signatures,
    with_directions,
)
from optablate_lite.ablation.methods import (
    count_slots,
    counterfactual,
    in_constant,
    usual_constants,
)
from optablate_lite.ablation.positions import Positions
from optablate_lite.ablation.result import ScreenResult
from optablate_lite.ablation.samples import TaskSamples, checked_prompts, task_flags
from optablate_lite.arguments import select
from optablate_lite.data.task import Prompt, Task, describe_task, stable_hash
from optablate_lite.engine.batch import Batch
from optablate_lite.engine.models import engine_for_members
from optablate_lite.engine.names import Components, Shape, listed, select_targets
from optablate_lite.engine.resources import Footprint, Operations
from optablate_lite.engine.targets import Location, Member, Target
from optablate_lite.engine.torch_state import default_torch_state
from optablate_lite.engine.transformer import KeptRows, Site
from optablate_lite.engine.weights import Model
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.fisher import Regressions
from optablate_lite.runs.binding import bind
from optablate_lite.runs.budget import Budget, resolve
from optablate_lite.runs.folder import Contents
from optablate_lite.runs.job import Job, job_settings, within_memory
from optablate_lite.runs.runner import Runner, Work

METHODS = ("zero", "mean", "optimal", "cf")
# In nats. On GPT-2 small, smaller estimates are near their gaps, and that of m0 is 11 times too small.
TOO_LARGE = 0.1
SAMPLE_BYTES = 700_000_000  # for the regression's samples; past this, a constant has one shift for all slots
_MOST_PROBES = 8  # for one prompt, where there are few prompts
_UNIT_PROMPTS = 210  # test prompts


@default_torch_state()
def screen(
    model: Model,
    task: Task,
    components: Components | None = None,
    methods: str | Iterable[str] | None = None,
    *,
    constants: str | None = None,
    score_at: str = "last",
    budget: str | Budget = "auto",
    seed: int = 0,
    out: str | Path | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> ScreenResult:
    """Estimate the KL gap of many components at once, to find those that are worth measuring with `ablate`.

    Args:
        components: As for `ablate`, but no sets or hook points. "m*.n*" is every neuron. By default, every
            head and MLP.
        methods: Any of zero, mean, optimal and cf. By default, all that the task allows.

    The other arguments are those of `ablate`.
    """
    limits = resolve(budget, SCREEN_BUDGETS)
    screening = Screening(model, task, limits, components, methods, constants, score_at, seed)
    result = screening.job().run(out, progress, scheduler)
    return bind(result, model, task, screening.engine, dictionaries_of(screening.members))


@dataclass(frozen=True)
class Moments:
    """Sums over some test prompts of ½y² and of its square, by method and by member in the groups' order."""

    total: Float[Tensor, "method member"]
    squares: Float[Tensor, "method member"]


class Screening:
    """Some members, each under some methods. Making one checks the arguments, which are those of `screen`."""

    def __init__(
        self,
        model: Model,
        task: Task,
        budget: ScreenBudget,
        components: Components | None,
        method_names: str | Iterable[str] | None,
        constants: str | None,
        score_at: str,
        seed: int,
    ) -> None:
        prompts = checked_prompts(model, task)
        components = None if components is None else listed(components)
        self.budget = budget
        self.seed = operator.index(seed)
        self.members = _single(select_targets(components, Shape.of(model)))
        self.methods = _select_methods(method_names, task)
        self.samples = TaskSamples.choose(task, budget, seed)
        used = self.samples.listed(task)
        self.positions = Positions.checked(score_at, self.members, task.encoder, used)
        self.operations = Operations.of(model, prompts, self.positions.mean_scored(used))
        constants = usual_constants(score_at) if constants is None else constants
        slots = count_slots(constants, self.samples.donor.pool)

        engine = engine_for_members(model, self.members, prompts)
        self.groups = grouped(self.members, slots, engine.device)
        self.fit_samples = min(budget.fit_samples, _MOST_PROBES * len(self.samples.train))
        self.engine = within_memory(engine, Footprint.of(model, engine, prompts), budget)

        choices = {"methods": self.methods, "constants": constants, "score_at": score_at}
        # A wildcard can stand for a vast number of names, so the options hold only their hash.
        given = None if components is None else [each for each in components if isinstance(each, str)] or None
        options = describe_targets(engine, self.members, self.positions, used) | choices
        options["components"] = f"{stable_hash(options['components']):016x}"
        self.settings = job_settings(
            ScreenResult,
            model,
            engine,
            prompts,
            budget,
            seed,
            command=f"screen {task_flags(task)}",
            flags={"components": given, **as_flags(choices)},
            data=describe_task(task),
            options=options,
            samples=self.samples.counts(),
            signatures=dictionary_signatures(self.members),
        )

    def job(self) -> Job[ScreenResult]:
        """The screening as a job that can be run."""
        samples = self.samples
        one_pass = self.operations.forward()
        forecast = {
            "means": Work(1, len(samples.for_means) * one_pass),
            "estimate": Work(len(self._test_parts()), 3 * self._probes * len(samples.test) * one_pass),
        }
        if "optimal" in self.methods:
            forecast["fit"] = Work(
                1, 2 * (self.fit_samples + len(samples.validation)) * one_pass, flexible=True
            )
        return Job(ScreenResult, self.settings, self.engine, self.work, forecast)

    def work(self, runner: Runner) -> Contents:
        """Take the means and fit the constants on training prompts, then estimate on the test prompts."""
        constants = {"mean": runner.single("means", "prompts", list[Tensor], self._means)}
        if "optimal" in self.methods:
            constants["optimal"] = runner.single(
                "fit", "all", list[Tensor], partial(self._fit, constants["mean"])
            )
        units = {start: partial(self._estimate, constants, start) for start in self._test_parts()}
        parts = list(runner.stage("estimate", Moments, units).values())
        return with_directions(Contents({"estimates": self._table(parts)}, {}), self.members)

    @torch.no_grad()
    def _means(self, checkpoint: Checkpoint) -> list[FamilyConstant]:
        """Each group's mean over the training prompts, slot by slot."""
        sums: list[Any] = [0.0] * len(self.groups)
        counts: list[Any] = [0.0] * len(self.groups)
        for batch in self.positions.packed(self.engine, self.samples.for_means):
            # How many prompts share each row, in each slot.
            shares = torch.bincount(batch.grid[batch.real], minlength=len(batch.tokens))
            activations = self._activations(batch)
            for index, group in enumerate(self.groups):
                slot = batch.positions.clamp(max=group.slots - 1)
                weights = (
                    functional.one_hot(slot, group.slots) * shares[:, None] * in_constant(group.first, batch)
                )
                values = group.values(activations[group.first.location])
                sums[index] += torch.einsum("rs,rmw->smw", weights, values).double()
                counts[index] += weights.sum(0)[:, None, None]
        return [(total / count).float() for total, count in zip(sums, counts, strict=True)]

    def _fit(self, means: list[FamilyConstant], checkpoint: Checkpoint) -> list[FamilyConstant]:
        """Each group's best constants by the fast start's regression, where validation bears it out."""
        needed = sum(
            Regressions.nbytes(mean.shape[1], mean[1:, 0].numel(), self.fit_samples) for mean in means
        )
        by_slot = needed <= self.engine.memory_scale * SAMPLE_BYTES
        train = self.samples.train
        prompts = [train[number % len(train)] for number in range(self.fit_samples)]
        regressions = [Regressions() for _ in self.groups]
        seen = 0
        for batch, probed in self._probed(prompts, "fit"):
            for regression, mean, each in zip(regressions, means, probed, strict=True):
                g = each.gradients_by_slot(len(mean) if by_slot else 2)
                regression.add(g, each.effects_of(mean).T)
            seen += len(batch)
            checkpoint.reached(seen / (len(prompts) + len(self.samples.validation)))
            if checkpoint.out_of_time():
                break

        fitted = []
        for regression, mean in zip(regressions, means, strict=True):
            shifts = regression.best_shifts(prompts=min(seen, len(train)))
            by_member = shifts.unflatten(1, (-1, mean.shape[2])).transpose(0, 1)
            fitted.append(torch.cat([mean[:1], mean[1:] + by_member]))
        del regressions  # and the samples that they hold
        return self._better(means, fitted)

    def _better(self, means: list[FamilyConstant], fitted: list[FamilyConstant]) -> list[FamilyConstant]:
        """Keep each member's fitted constant only if its estimate on the validation prompts is the lower."""
        gains = [mean.new_zeros(mean.shape[1]) for mean in means]
        for _, probed in self._probed(self.samples.validation, "validation"):
            for gain, mean, constant, each in zip(gains, means, fitted, probed, strict=True):
                gain += (each.effects_of(mean).square() - each.effects_of(constant).square()).sum(0)
        return [
            torch.where(gain[:, None] > 0, constant, mean)
            for gain, mean, constant in zip(gains, means, fitted, strict=True)
        ]

    def _estimate(
        self, constants: Mapping[str, list[FamilyConstant]], start: int, checkpoint: Checkpoint
    ) -> Moments:
        """The sums for some test prompts. If there are few, each one's estimate is a mean over probes."""
        test = self.samples.test[start : start + _UNIT_PROMPTS]
        with self.engine.device:
            total, squares = torch.zeros(2, len(self.methods), len(self.members), dtype=torch.float64)
        passes = [self._probed(test, (start, repeat)) for repeat in range(self._probes)]
        done = 0
        for first in passes[0]:
            prompts = first[0]
            donated = self._counterfactual_activations(prompts)
            estimates = self._estimates(first[1], constants, donated)
            for later in passes[1:]:
                estimates += self._estimates(next(later)[1], constants, donated)
            estimates = (estimates / self._probes).double()
            total += estimates.sum(1)
            squares += estimates.square().sum(1)
            done += len(prompts)
            checkpoint.reached(done / len(test))
        if not squares.isfinite().all():
            raise ValueError("Some estimate is NaN or infinite.")
        return Moments(total, squares)

    def _estimates(
        self,
        probed: Iterator[Probed],
        constants: Mapping[str, list[FamilyConstant]],
        donated: Mapping[Location, Tensor],
    ) -> Float[Tensor, "method prompt member"]:
        """Compute ½y² under each method."""
        by_group = []
        for index, (group, each) in enumerate(zip(self.groups, probed, strict=True)):
            effects = []
            for method in self.methods:
                if method in constants:
                    effects.append(each.effects_of(constants[method][index]))
                elif method == "cf":
                    effects.append(each.effects(group.values(donated[group.first.location])))
                else:
                    effects.append(each.effects(0.0))
            by_group.append(torch.stack(effects))
        return torch.cat(by_group, dim=2).square() / 2

    def _probed(
        self, prompts: Sequence[Prompt], label: Hashable
    ) -> Iterator[tuple[list[Prompt], Iterator[Probed]]]:
        """Yield batches of the prompts, with their groups' values and gradients. `label` seeds probes."""
        for start in range(0, len(prompts), CHUNK):
            generator = torch.Generator().manual_seed(stable_hash(self.seed, "screen", label, start))
            for chosen in probe_batches(self.engine, self.positions, prompts[start : start + CHUNK]):
                yield chosen, self._probe(chosen, generator)

    def _probe(self, prompts: Sequence[Prompt], generator: torch.Generator) -> Iterator[Probed]:
        batch = pack_apart(self.engine, self.positions, prompts)
        found = probe_run(self.engine, batch, self._locations, generator)
        for group in self.groups:
            activation, gradient = found[group.first.location]
            yield Probed(batch, group.values(activation), group.gradients(gradient, batch))

    def _counterfactual_activations(self, prompts: Sequence[Prompt]) -> dict[Location, Tensor]:
        if "cf" not in self.methods:
            return {}
        donors = [counterfactual(prompt) for prompt in prompts]
        return self._activations(pack_apart(self.engine, self.positions, prompts, donors))

    @torch.no_grad()
    def _activations(self, batch: Batch) -> dict[Location, Tensor]:
        """Run a batch, and return the activations at every row of the groups' locations."""
        activations = {}
        locations = self._locations

        def record(layer: int, site: Site, activation: Tensor, kept: KeptRows) -> Tensor:
            if (layer, site) in locations:
                activations[Location(layer, site)] = activation
            return activation

        stop = 1 + max(location.layer for location in locations)
        self.engine.run(batch, self.engine.embed(batch), stop=stop, edit=record)
        return activations

    def _table(self, parts: Sequence[Moments]) -> pd.DataFrame:
        n = len(self.samples.test)
        mean = torch.stack([part.total for part in parts]).sum(0).cpu().numpy() / n
        mean_square = torch.stack([part.squares for part in parts]).sum(0).cpu().numpy() / n
        stderr = np.sqrt((mean_square - mean**2).clip(min=0) / (n - 1 if n > 1 else np.nan))
        too_large = mean > TOO_LARGE
        if {"mean", "optimal"} <= set(self.methods):  # the constant was fitted to the mean's expansion
            too_large[self.methods.index("optimal")] |= too_large[self.methods.index("mean")]

        column_of = {
            member: column for column, member in enumerate(m for group in self.groups for m in group.members)
        }
        columns = [column_of[member] for member in self.members]
        index = pd.MultiIndex.from_product(
            [list(map(str, self.members)), self.methods], names=["component", "method"]
        )
        estimate, stderr, too_large = (each[:, columns].T.flatten() for each in (mean, stderr, too_large))
        return pd.DataFrame(
            {"estimate": estimate, "stderr": stderr, "n": n, "too_large": too_large}, index
        ).reset_index()

    def _test_parts(self) -> range:
        return range(0, len(self.samples.test), _UNIT_PROMPTS)

    @property
    def _probes(self) -> int:
        """How many probes each test prompt gets, so that a few prompts still give the budget's samples."""
        return min(_MOST_PROBES, math.ceil(self.budget.test_prompts / len(self.samples.test)))

    @property
    def _locations(self) -> set[Location]:
        return {group.first.location for group in self.groups}


def _single(targets: Sequence[Target]) -> list[Member]:
    members = []
    for target in targets:
        if not isinstance(target, Member):
            raise ValueError(f"`screen` takes components one at a time. Give the set {target} to `ablate`.")
        members.append(target)
    return members


def _select_methods(names: str | Iterable[str] | None, task: Task) -> list[str]:
    has_counterfactuals = task.test[0].counterfactual is not None
    chosen = select("method", names, METHODS)
    if names is not None and "cf" in chosen and not has_counterfactuals:
        raise ValueError("The method 'cf' needs a counterfactual for every prompt.")
    return [method for method in chosen if method != "cf" or has_counterfactuals]
