"""A circuit job as stages of units: means, attributions, searches, constants, then scores."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from optablate_lite.ablation.methods import Replacement, counterfactual
from optablate_lite.api.circuit_report import (
    Curve,
    Point,
    by_source,
    curves_table,
    fits_table,
    frontier_table,
)
from optablate_lite.api.job import SubtaskJob, checked_prompts
from optablate_lite.circuits.acdc import acdc
from optablate_lite.circuits.constants import fit_constants, with_shift
from optablate_lite.circuits.control import random_circuits
from optablate_lite.circuits.eap import eap, keep_top
from optablate_lite.circuits.eap_ig import eap_ig
from optablate_lite.circuits.frontier import Frontier
from optablate_lite.circuits.gates import Gates, search_gates
from optablate_lite.circuits.graph import Circuit, Graph
from optablate_lite.circuits.hcgs import HardConcreteGates
from optablate_lite.circuits.problem import Evaluator, Problem
from optablate_lite.circuits.replacements import source_statistics, widths
from optablate_lite.circuits.stages import Network
from optablate_lite.circuits.ugs import UniformGates
from optablate_lite.engine.forward import Engine
from optablate_lite.engine.memory import GB, Footprint
from optablate_lite.engine.models import checked_engine
from optablate_lite.engine.weights import Model
from optablate_lite.formats.circuits import circuit_document
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.runs.budgets import CIRCUIT_PLATEAU, CircuitBudget, choose
from optablate_lite.runs.files import Results
from optablate_lite.runs.runner import Runner
from optablate_lite.runs.timetable import Work
from optablate_lite.runs.units import Tensors
from optablate_lite.tasks.task import Task

ABLATIONS = dict.fromkeys(["zero", "mean", "resample", "optimal", "cf"])
# Each search, and the attributions that it starts from.
SEARCHES = {"ugs": eap_ig, "hcgs": eap_ig, "eap": eap, "eap_ig": eap_ig, "acdc": None, "random": None}
_EDGE_BYTES = 32  # for each token, of the indices by which an edge's gradient is found
_ROOM = 2.5 * GB  # for one prompt's masked run, unless the budget has a memory limit
_SHORT_PROMPT = 64  # tokens, which are allowed however large the model is
# For a forecast of the time: a masked prompt and its gradient, in clean runs, and the steps of a fit.
_MASKED_RUN, _USUAL_FIT_STEPS = 2.0, 1000


class CircuitJob(SubtaskJob[Engine]):
    searches = SEARCHES

    def __init__(self, model: Model, task: Task, budget: CircuitBudget, seed: int) -> None:
        engine = checked_engine(model, checked_prompts(model, task))
        super().__init__("circuit", model, engine, task, budget, seed)
        self.budget = budget
        self.graph = Graph(engine.n_layers, engine.n_heads, engine.parallel, engine.device)
        self.cfg = {
            "n_layers": engine.n_layers,
            "n_heads": engine.n_heads,
            "parallel_attn_mlp": engine.parallel,
            "d_model": engine.d_model,
        }

    def plan(self, curves: Sequence[Curve] = (), given: Sequence[Point] = ()) -> None:
        """Say which searches to run, and which other circuits to score."""
        self.curves, self.given = curves, given
        for curve in curves:
            choose("search", curve.search, self.searches)
            self._require(curve.ablation, trains=True)
            if not curve.sizes or not all(1 <= size <= self.graph.n_edges for size in curve.sizes):
                raise ValueError(
                    f"Ask for circuits of 1 to {self.graph.n_edges:,} edges, all that there are."
                )
        for point in given:
            self._require(point.ablation, trains=point.ablation == "optimal")
        self.settings["options"] = {
            "curves": [asdict(curve) for curve in curves],
            "given": {f"{p.name}/{p.ablation}": self.graph.fingerprint(p.circuit) for p in given},
        }

    def _require(self, ablation: str, trains: bool) -> None:
        choose("ablation", ablation, ABLATIONS)
        if trains and not self.validation:
            raise ValueError(
                "There are too few training prompts to keep any for validation. Give at least 3."
            )
        used = [self.train[0], *self.validation, *self.test] if trains else self.test
        if ablation == "cf" and any(prompt.counterfactual is None for prompt in used):
            raise ValueError("The ablation 'cf' needs a counterfactual for every prompt.")
        if ablation == "resample":
            for prompt in used:
                self.donor(prompt)

    def footprint(self) -> Footprint:
        """A masked run holds a stream for each source. With gradients, each destination has one too."""
        footprint, (destinations, sources) = super().footprint(), self.graph.possible.shape
        stream = 4 * self.engine.d_model
        per_token = stream * 2 * sources
        if self.curves or any(point.ablation == "optimal" for point in self.given):
            per_token += stream * destinations + _EDGE_BYTES * self.graph.n_edges + footprint.per_token
        return replace(footprint, per_token=per_token, usual_room=max(_ROOM, _SHORT_PROMPT * per_token))

    def forecast(self) -> dict[str, Work]:
        budget, clean_run = self.budget, self.operations.forward(self.mean_length)
        masked = _MASKED_RUN * clean_run
        points = [curve.ablation for curve in self.curves for _ in curve.sizes]
        points += [point.ablation for point in self.given]
        attributed = [curve for curve in self.curves if self.searches[curve.search]]
        fits, fit = points.count("optimal"), budget.constants
        fitted = fit.schedule.likely_steps(_USUAL_FIT_STEPS) * min(fit.prompts, len(self.train))
        attributions = min(budget.attribution_prompts, len(self.train))
        return {
            "means": Work(1, len(self.pool) * clean_run),
            "attribute": Work(len(attributed), 2 * len(attributed) * attributions * masked, flexible=True),
            "search": Work(len(self.curves), sum(map(self._masked_prompts, self.curves)) * masked, True),
            "constants": Work(fits, fits * fitted * masked, flexible=True),
            "score": Work(len(points), len(points) * len(self.test) * masked),
        }

    def _masked_prompts(self, curve: Curve) -> float:
        """Roughly how many the search will run."""
        if curve.search == "acdc":  # most edges are dropped untried, and a trial reruns only a few nodes
            return self.graph.n_edges * self.budget.acdc_prompts / 10
        if curve.search in ("eap", "eap_ig", "random"):
            return len(curve.sizes) * len(self.validation)
        gates = self.budget.gates[curve.ablation]
        return (len(curve.sizes) + gates.first_times - 1) * gates.steps * gates.prompts * gates.masks

    @cached_property
    def exact(self) -> Evaluator:
        return Evaluator(Network(self.engine))

    @cached_property
    def rough(self) -> Evaluator:
        dtype = self.engine.search_dtype
        return self.exact if dtype == torch.float32 else Evaluator(Network(self.engine, dtype))

    @cached_property
    def _statistics(self) -> Tensors:
        return source_statistics(self.engine, self.donor.pool)

    def work(self, runner: Runner) -> Results:
        means = runner.stage("means", {"prompts": lambda _: self._statistics})["prompts"]
        frontiers = self.search(runner, means)
        points = [
            point
            for curve, found in frontiers.items()
            for point in curve.points(found, self.graph, self.seed)
        ]
        points += self.given
        fitting = {p.name: partial(self._fit, means, p.circuit) for p in points if p.ablation == "optimal"}
        fits = runner.stage("constants", fitting)

        def score(point: Point, _: Checkpoint) -> Tensors:
            replacement = self._replacement(means, point.ablation)
            if point.ablation == "optimal":
                replacement = with_shift(replacement, fits[point.name]["shift"])
            return {"gaps": self.exact.gaps(self.test, point.circuit, replacement)}

        scores = runner.stage("score", {f"{p.name}.{p.ablation}": partial(score, p) for p in points})
        losses = {point: scores[f"{point.name}.{point.ablation}"]["gaps"].cpu().numpy() for point in points}
        constants = {name: with_shift(means["start"], fit["shift"]) for name, fit in fits.items()}
        if any(point.ablation == "mean" for point in points):
            constants["mean"] = means["mean"]
        model = self.settings["model"]
        frontier = frontier_table(losses, {name: self._converged(fit) for name, fit in fits.items()})
        return Results(
            {"frontier": frontier, "curves": curves_table(frontiers), "fits": fits_table(fits)},
            {
                "constants": by_source(constants, self.graph.sources, widths(self.engine)),
                "losses": {f"{point.name}/{point.ablation}": gaps for point, gaps in losses.items()},
            },
            {p.file: circuit_document(p.edges(self.graph), self.cfg, model) for p in points},
        )

    def search(self, runner: Runner, means: Tensors) -> dict[Curve, Frontier]:
        def attribution(curve: Curve) -> str:
            method = self.searches[curve.search]
            return f"{method.__name__}-{curve.fixed_ablation}-seed{curve.seed}" if method else ""

        def attribute(curve: Curve, state: Checkpoint) -> Tensors:
            method, problem = (
                self.searches[curve.search],
                self._problem(means, curve.fixed_ablation, curve.seed),
            )
            assert method is not None
            return {"means": method(problem, min(self.budget.attribution_prompts, problem.pool), state)}

        def search(curve: Curve, state: Checkpoint) -> Tensors:
            attributions = attributed.get(attribution(curve), {}).get("means", torch.empty(0))
            return self._search(means, curve, attributions, state).result()

        attributing = {attribution(c): partial(attribute, c) for c in self.curves if attribution(c)}
        attributed = runner.stage("attribute", attributing)
        found = runner.stage("search", {str(curve): partial(search, curve) for curve in self.curves})
        return {curve: Frontier(found[str(curve)]) for curve in self.curves}

    def _search(self, means: Tensors, curve: Curve, attributions: Tensor, state: Checkpoint) -> Frontier:
        budget, problem = self.budget, self._problem(means, curve.fixed_ablation, curve.seed)
        if curve.search == "acdc":
            return acdc(problem, curve.sizes, budget.acdc_prompts, state)
        if curve.search == "random":
            return random_circuits(problem, curve.sizes)
        if curve.search in ("eap", "eap_ig"):
            return keep_top(problem, attributions, curve.sizes, min(budget.attribution_prompts, problem.pool))
        schedule = budget.gates[curve.ablation]
        gates: Gates = UniformGates(schedule.window) if curve.search == "ugs" else HardConcreteGates()
        problem = replace(problem, replacement=self._replacement(means, curve.ablation))
        return search_gates(problem, gates, attributions[1], means["spread"], curve.sizes, schedule, state)

    def _fit(self, means: Tensors, circuit: Circuit, state: Checkpoint) -> Tensors:
        problem = self._problem(means, "optimal", self.seed)
        shift, curve = fit_constants(problem, circuit, means["spread"], self.budget.constants, state)
        return {"shift": shift, "curve": curve}

    def _converged(self, fit: Tensors) -> bool:
        batch = min(self.budget.constants.prompts, self.budget.train_prompts, len(self.train))
        return CIRCUIT_PLATEAU.reached([(prompts / batch, gap) for prompts, gap in fit["curve"].tolist()])

    def _replacement(self, means: Tensors, ablation: str) -> Replacement:
        """For optimal ablation, where its constants start."""
        start = means["start"]
        known: dict[str, Replacement] = {
            "zero": torch.stack([start[0], torch.zeros_like(start[0])]),
            "mean": means["mean"],
            "resample": self.donor,
            "optimal": start,
            "cf": counterfactual,
        }
        return known[ablation]

    def _problem(self, means: Tensors, ablation: str, seed: int) -> Problem:
        train, replacement = self.train, self._replacement(means, ablation)
        pool = min(self.budget.train_prompts, len(train))
        return Problem(self.exact, self.rough, replacement, train, pool, self.validation, seed)
