"""`find_circuit` and `score_circuit`, and their job's stages: means, attributions, searches, fits, scores."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from optablate_lite.ablation.losses import Loss
from optablate_lite.ablation.metrics import Metrics
from optablate_lite.ablation.samples import task_flags
from optablate_lite.ablation.scoring import Scores
from optablate_lite.arguments import choose, split_names, whole_numbers
from optablate_lite.circuits import acdc, eap, ugs
from optablate_lite.circuits.budgets import BUDGETS
from optablate_lite.circuits.constants import FittedShift, fit_constants, with_shift
from optablate_lite.circuits.files import CircuitFile, RankingFile, circuit_document, read_circuit
from optablate_lite.circuits.graph import Circuit
from optablate_lite.circuits.problem import Setup
from optablate_lite.circuits.replacements import SourceStatistics, source_widths
from optablate_lite.circuits.result import CircuitResult
from optablate_lite.circuits.scoring import Scoring
from optablate_lite.circuits.search import RANDOM, Attributions, Curve, Frontier, Search, SearchInputs
from optablate_lite.circuits.tables import (
    Entry,
    by_source,
    candidates_table,
    entries_of,
    fits_table,
    frontier_table,
)
from optablate_lite.data.task import Task, describe_task
from optablate_lite.engine.identity import describe, same_model
from optablate_lite.engine.torch_state import default_torch_state
from optablate_lite.engine.transformer import Engine
from optablate_lite.engine.weights import Model
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.runs.binding import bind
from optablate_lite.runs.budget import Budget, resolve
from optablate_lite.runs.folder import Contents
from optablate_lite.runs.job import Job, job_settings
from optablate_lite.runs.runner import Runner, Work

# Every search. To add one, add its line.
SEARCHES: dict[str, Search] = {
    "ugs": ugs.UGS,
    "hcgs": ugs.HCGS,
    "eap": eap.EAP,
    "eap_ig": eap.EAP_IG,
    "acdc": acdc.ACDC,
    "random": RANDOM,
}

# For a forecast.
_CLEAN_RUNS_PER_MASKED_PROMPT = 2.0  # with its gradient
_USUAL_FIT_STEPS = 1000


@default_torch_state()
def find_circuit(
    model: Model,
    task: Task,
    ablation: str,
    edges: int | str | Iterable[int] = 500,
    *,
    search: str = "ugs",
    metrics: Metrics | None = None,
    loss: str | Loss | None = None,
    budget: str | Budget = "auto",
    seed: int = 0,
    out: str | Path | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> CircuitResult:
    """Search for a circuit of each size, and measure its loss gap on the test prompts.

    Args:
        model: A TransformerLens model. It is left as it was.
        task: From `ioi`, `greater_than` or `Task.from_prompts`.
        ablation: What the edges outside the circuit carry: zero, mean, resample, optimal or cf.
        edges: The most edges that the circuit may have, or several such sizes.
        search: ugs, hcgs, eap, eap_ig, acdc, or random for a control.
        metrics: As for `ablate`: reported for each circuit, and never searched for.
        loss: What the search, the constants and the gap go by. It is a function as for `ablate`, or one of
            kl, logit_diff and cross_entropy. By default, KL(full ‖ ablated).
        budget: "auto", "quick" for a first look, "book", "paper", or a `Budget`.
        seed: Fixes the donors, batches and masks. The task has a seed of its own, for its prompts.
        out: A folder to save the run in. The same call again resumes it.
        scheduler: The address of a Dask scheduler, whose workers then do the work.
        progress: Show progress bars on standard error.
    """
    sizes = whole_numbers("Sizes", "250,500", edges)
    setup = Setup(model, task, resolve(budget, BUDGETS), seed, loss=loss)
    curve = Curve(_tidy(search), _tidy(ablation), tuple(sizes), setup.seed)
    flags = {"ablation": curve.ablation, "search": curve.search, "edges": sizes}
    job = circuit_job(model, task, setup, curves=[curve], metrics=metrics, flags=flags)
    return bind(job.run(out, progress, scheduler), model, task, setup.engine)


@default_torch_state()
def score_circuit(
    model: Model,
    task: Task,
    circuit: str | Path | Iterable[str],
    ablation: str | Iterable[str],
    *,
    metrics: Metrics | None = None,
    loss: str | Loss | None = None,
    budget: str | Budget = "auto",
    seed: int = 0,
    out: str | Path | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> CircuitResult:
    """Measure a circuit's loss gap on the test prompts. Under optimal ablation, fit its constants first.

    Args:
        circuit: A list of edge names, or the path of a circuit's JSON file. Dangling edges are dropped.
        ablation: One or more of zero, mean, resample, optimal and cf.

    The other arguments are those of `find_circuit`.
    """
    if isinstance(circuit, str | Path):
        file = read_circuit(circuit)
        where = Path(circuit).name
    else:
        file = CircuitFile(list(circuit))
        where = "The circuit"
    # An empty list is refused as an unknown ablation.
    ablations = list(dict.fromkeys(map(_tidy, split_names(ablation)))) or [""]
    setup = Setup(model, task, resolve(budget, BUDGETS), seed, trains="optimal" in ablations, loss=loss)
    require_same_model(file, where, setup.engine)
    listed = setup.graph.parse(file.edges, where)
    kept = setup.graph.prune(listed)
    given = [Entry("given", "given", name, kept) for name in ablations]
    flags = {"ablation": ablations}
    job = circuit_job(
        model, task, setup, given=given, metrics=metrics, command="circuit score FILE", flags=flags
    )

    dangling = setup.graph.names(listed & ~kept)
    if dangling:
        warnings.warn(
            f"{len(dangling)} edge(s) lie on no path from input to logits, and are dropped (first: "
            f"{dangling[0]}).",
            stacklevel=3,
        )
    return bind(job.run(out, progress, scheduler), model, task, setup.engine)


def circuit_job(
    model: Model,
    task: Task,
    setup: Setup,
    *,
    curves: Sequence[Curve] = (),
    scored_sizes: Sequence[int] | None = None,
    given: Sequence[Entry] = (),
    searches: Mapping[str, Search] = SEARCHES,
    metrics: Metrics | None = None,
    command: str = "circuit find",
    flags: Mapping[str, object] | None = None,
) -> Job[CircuitResult]:
    """Check and make the job that searches for the `curves`' circuits, and scores those and the `given`.

    Args:
        setup: Of this model and task. Jobs that share one share the full model's cached runs.
        scored_sizes: If given, the searches only pass through their other sizes, and keep no circuit of them.
        command: With `flags`, the command line that does the same, for the manifest.
    """
    graph = setup.graph
    for curve in curves:
        search = choose("search", curve.search, searches)
        if search.attribute is not None or search.trains_constants:
            setup.require_gradient(f"The search {curve.search!r}")
        setup.require(curve.ablation, trains=True)
        if not curve.sizes or not all(1 <= size <= graph.n_edges for size in curve.sizes):
            raise ValueError(f"Ask for circuits of 1 to {graph.n_edges:,} edges, all that there are.")
    for entry in given:
        setup.require(entry.ablation, trains=entry.ablation == "optimal")
    scoring = Scoring.checked(task, setup, metrics)

    settings = job_settings(
        CircuitResult,
        model,
        setup.engine,
        setup.checked_prompts,
        setup.budget,
        setup.seed,
        command=f"{command} {task_flags(task)}",
        flags={**(flags or {}), **scoring.flags},
        data=describe_task(task),
        options={
            "curves": [asdict(curve) for curve in curves],
            "given": {entry.key: graph.fingerprint(entry.circuit) for entry in given},
            **({} if scored_sizes is None else {"scored_sizes": list(scored_sizes)}),
            **scoring.options,
        },
        samples=setup.samples.counts(),
        signatures=scoring.signatures,
    )
    chosen = {curve: searches[curve.search] for curve in curves}
    stages = _Stages(setup, chosen, scored_sizes, given, scoring, settings.model)
    return Job(CircuitResult, settings, setup.engine, stages.work, stages.forecast())


@dataclass(frozen=True)
class _Stages:
    """The work of a circuit job."""

    setup: Setup
    searches: Mapping[Curve, Search]
    scored_sizes: Sequence[int] | None
    given: Sequence[Entry]
    scoring: Scoring
    described_model: Mapping[str, Any]  # as in the manifest, for the circuits' files

    def work(self, runner: Runner) -> Contents:
        """Search for the circuits, fit their constants where the ablation is optimal, and score them all."""
        setup = self.setup
        statistics = runner.single("means", "prompts", SourceStatistics, lambda checkpoint: setup.statistics)
        attributions = self._attribute(runner, statistics)
        frontiers = self._search(runner, statistics, attributions)
        entries = []
        for curve, frontier in frontiers.items():
            entries += entries_of(self._scored(curve), frontier, setup.graph, setup.seed)
        entries += self.given
        fits = self._fit(runner, statistics, entries)
        scores = self._score(runner, statistics, entries, fits)
        contents = self._contents(statistics, frontiers, fits, scores)
        if not self.scoring.metrics:
            return contents
        unablated = runner.single(
            "metrics", "none", Scores, lambda checkpoint: self.scoring.scores(setup.exact, setup.samples.test)
        )
        return contents.with_tables(metrics=self.scoring.table(unablated, scores))

    def forecast(self) -> dict[str, Work]:
        """Roughly what each stage will take."""
        setup = self.setup
        samples = setup.samples
        budget = replace(setup.budget, validation_prompts=len(samples.validation))
        clean_run = setup.operations.forward()
        masked_run = _CLEAN_RUNS_PER_MASKED_PROMPT * clean_run
        ablations = [curve.ablation for curve in self.searches for _ in self._scored(curve).sizes]
        ablations += [entry.ablation for entry in self.given]

        n_attributions = sum(search.attribute is not None for search in self.searches.values())
        attributed = 2 * n_attributions * min(budget.attribution_prompts, len(samples.train))
        searched = sum(
            each.masked_prompts(curve, budget, setup.graph) for curve, each in self.searches.items()
        )
        n_fits = ablations.count("optimal")
        fit_steps = budget.constants.schedule.likely_steps(_USUAL_FIT_STEPS)
        fitted = n_fits * fit_steps * min(budget.constants.prompts, len(samples.train))
        return {
            "means": Work(1, len(samples.for_means) * clean_run),
            "attribute": Work(n_attributions, attributed * masked_run, flexible=True),
            "search": Work(len(self.searches), searched * masked_run, flexible=True),
            "constants": Work(n_fits, fitted * masked_run, flexible=True),
            "score": Work(len(ablations), len(ablations) * len(samples.test) * masked_run),
        }

    def _scored(self, curve: Curve) -> Curve:
        """The curve with only the sizes whose circuits are kept."""
        return curve if self.scored_sizes is None else replace(curve, sizes=tuple(self.scored_sizes))

    def _attribute(self, runner: Runner, statistics: SourceStatistics) -> dict[Curve, Attributions]:
        """Run the stage that gives attributions to the searches that start from them."""
        setup = self.setup

        def unit(curve: Curve, checkpoint: Checkpoint) -> Attributions:
            attribute = self.searches[curve].attribute
            assert attribute is not None
            problem = setup.problem(curve.fixed_ablation, statistics, curve.seed)
            return attribute(problem, min(setup.budget.attribution_prompts, setup.n_train), checkpoint)

        names = {
            curve: f"{search.attribute.__name__}-{curve.fixed_ablation}-seed{curve.seed}"
            for curve, search in self.searches.items()
            if search.attribute is not None
        }
        units = {name: partial(unit, curve) for curve, name in names.items()}
        found = runner.stage("attribute", Attributions, units)
        return {curve: found[name] for curve, name in names.items()}

    def _search(
        self, runner: Runner, statistics: SourceStatistics, attributions: Mapping[Curve, Attributions]
    ) -> dict[Curve, Frontier]:
        """Run the stage that has a search for each curve."""

        def unit(curve: Curve, checkpoint: Checkpoint) -> Frontier:
            search = self.searches[curve]
            ablation = curve.ablation if search.trains_constants else curve.fixed_ablation
            problem = self.setup.problem(ablation, statistics, curve.seed)
            inputs = SearchInputs(
                problem, curve, self.setup.budget, statistics.spread, attributions.get(curve)
            )
            return search.run(inputs, checkpoint)

        return runner.stage("search", Frontier, {curve: partial(unit, curve) for curve in self.searches})

    def _fit(
        self, runner: Runner, statistics: SourceStatistics, entries: Sequence[Entry]
    ) -> dict[str, FittedShift]:
        """Run the stage that fits constants afresh for each circuit under optimal ablation."""
        setup = self.setup

        def unit(circuit: Circuit, checkpoint: Checkpoint) -> FittedShift:
            problem = setup.problem("optimal", statistics, setup.seed)
            return fit_constants(problem, circuit, statistics.spread, setup.budget.constants, checkpoint)

        units = {entry.name: partial(unit, entry.circuit) for entry in entries if entry.ablation == "optimal"}
        return runner.stage("constants", FittedShift, units)

    def _score(
        self,
        runner: Runner,
        statistics: SourceStatistics,
        entries: Sequence[Entry],
        fits: Mapping[str, FittedShift],
    ) -> dict[Entry, Scores]:
        """Run the stage that gives each test prompt's gap and metrics for each entry."""
        setup = self.setup

        def unit(entry: Entry, checkpoint: Checkpoint) -> Scores:
            replacement = setup.replacement(entry.ablation, statistics)
            if entry.ablation == "optimal":
                replacement = with_shift(replacement, fits[entry.name].shift)
            return self.scoring.scores(setup.exact, setup.samples.test, entry.circuit, replacement)

        return runner.stage("score", Scores, {entry: partial(unit, entry) for entry in entries})

    def _contents(
        self,
        statistics: SourceStatistics,
        frontiers: Mapping[Curve, Frontier],
        fits: Mapping[str, FittedShift],
        scores: Mapping[Entry, Scores],
    ) -> Contents:
        setup = self.setup
        losses = {entry: own.gaps.cpu().numpy() for entry, own in scores.items()}
        batch_size = min(setup.budget.constants.prompts, setup.n_train)
        fits_converged = {name: fit.has_converged(batch_size) for name, fit in fits.items()}
        constants = {name: with_shift(statistics.start, fit.shift) for name, fit in fits.items()}
        if any(entry.ablation == "mean" for entry in scores):
            constants["mean"] = statistics.mean
        cfg = mib_cfg(setup.engine)
        return Contents(
            tables={
                "frontier": frontier_table(losses, fits_converged),
                "curves": candidates_table(frontiers),
                "fits": fits_table(fits),
            },
            arrays={
                "constants": by_source(constants, setup.graph.sources, source_widths(setup.engine)),
                "losses": {entry.key: own for entry, own in losses.items()},
            },
            documents={
                entry.file: circuit_document(entry.edge_scores(setup.graph), cfg, self.described_model)
                for entry in scores
            },
        )


def mib_cfg(engine: Engine) -> dict[str, Any]:
    """The model's shape, as a circuit's file gives it."""
    return {
        "n_layers": engine.n_layers,
        "n_heads": engine.architecture.n_heads,
        "parallel_attn_mlp": engine.architecture.parallel,
        "d_model": engine.d_model,
    }


def require_same_model(file: CircuitFile | RankingFile, where: str, engine: Engine) -> None:
    """Refuse a file that says that it is for other weights, or for a model of another shape."""
    if file.model is not None:
        ours = describe(engine)
        if not same_model(file.model, ours):
            raise ValueError(
                f"{where} was found in {file.model['name']}, and {ours['name']} has other weights."
            )
    for key, value in mib_cfg(engine).items():
        if file.cfg.get(key, value) != value:
            raise ValueError(
                f"{where} is for a model with {key} {file.cfg[key]!r}, and this one has {value}."
            )


def _tidy(name: str) -> str:
    return str(name).strip().lower()
