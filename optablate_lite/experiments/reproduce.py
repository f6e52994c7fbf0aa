"""Runs an experiment by name."""

import gc
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from optablate_lite.api.ablation import run_sweep
from optablate_lite.api.circuit_results import CircuitResult
from optablate_lite.api.elicit_job import ElicitJob
from optablate_lite.api.elicit_results import ElicitResult
from optablate_lite.api.inputs import TASKS
from optablate_lite.api.job import Job
from optablate_lite.api.lens_results import LensResult
from optablate_lite.api.report import write_report
from optablate_lite.api.result import Result
from optablate_lite.api.trace_results import TraceResult
from optablate_lite.engine.forward import Engine
from optablate_lite.engine.models import load_model, load_raw
from optablate_lite.experiments.circuits import CURVES, curve_jobs
from optablate_lite.experiments.elicitation import elicitation_job
from optablate_lite.experiments.lenses import (
    LAYERS,
    SAMPLE_LAYERS,
    lens_samples_job,
    lenses_job,
    lenses_to_elicit,
)
from optablate_lite.experiments.optimizer import Optimizers
from optablate_lite.experiments.table1 import Table1
from optablate_lite.experiments.tracing import PANELS, samples_job, tracing_job
from optablate_lite.formats.documents import read_documents, web_text
from optablate_lite.formats.examples import public_examples, read_examples
from optablate_lite.formats.facts import public_facts, read_facts
from optablate_lite.runs import budgets
from optablate_lite.runs.files import MANIFEST, Run, read_manifest
from optablate_lite.runs.parts import add_part
from optablate_lite.runs.provenance import CHECKOUT

STORED, _SAMPLES = CHECKOUT / "data" / "results", CHECKOUT / "data" / "samples"
_SMALL_LENSES = STORED / "lenses" / "gpt2"  # the one model whose tuned lens is small enough to store


@dataclass(frozen=True)
class Request:
    name: str
    model: str | None  # by default, the experiment's own
    device: str | None
    budget: str
    seed: int
    out: Path
    data_dir: Path | None
    scheduler: str | None = None

    def models(self, stored: list[str]) -> list[str]:
        """Of an experiment that the paper runs on GPT-2 XL."""
        usual = {"paper": ["gpt2-xl"], "book": stored}.get(self.budget, ["gpt2"])
        return usual if self.model is None else [self.model]

    def run(self, job: Job[Engine], folder: str = "") -> Run:
        job.model = None  # the engine is enough, and GPT-2 large's own weights are 4 GB more
        gc.collect()
        return job.run(_label(job, self.name, folder), self.out / folder, True, self.scheduler)


def _sweep(kind: type[Table1 | Optimizers], request: Request) -> Iterator[Result]:
    budget = budgets.choose("budget", request.budget, budgets.ABLATION)
    sweep = kind(load_model(request.model or "gpt2", request.device), budget, request.seed)
    yield run_sweep(sweep, _label(sweep, request.name), request.out, True, request.scheduler)


def _circuits(request: Request) -> Iterator[Result]:
    """Each task has one run folder, and each curve is a part of it."""
    budget = budgets.choose("budget", request.budget, budgets.CIRCUITS)
    model, (_, *chosen) = load_model(request.model or "gpt2", request.device), request.name.split("/")
    for task in [TASKS[name](model, request.seed) for name in chosen[:1] or CURVES]:
        name, folder = f"circuits/{task.name}", request.out if chosen else request.out / task.name
        curves = chosen[1:] or CURVES[task.name]
        for curve, job in curve_jobs(model, task, curves, budget, request.seed, folder):
            shared = {"options": {"experiment": name}, "command": f"optablate {_label(job, name)} --out DIR"}
            part = partial(
                job.run, _label(job, f"{name}/{curve}"), progress=True, scheduler=request.scheduler
            )
            run = add_part(folder, job.settings | shared, curve, part)
        write_report(run, folder)
        yield CircuitResult(run)


def _tracing(request: Request) -> Iterator[Result]:
    budget, rows = budgets.choose("budget", request.budget, budgets.TRACING), public_facts(request.data_dir)

    def run(model: str) -> Result:
        name = Path(model).resolve().name
        job = tracing_job(load_raw(model, request.device), name, rows, budget, request.seed)
        return TraceResult(request.run(job, name))

    return map(run, request.models(list(PANELS)))


def _tracing_samples(request: Request) -> Iterator[Result]:
    budget = budgets.choose("budget", request.budget, budgets.TRACING)
    rows = read_facts((request.data_dir or _SAMPLES) / "facts.csv")
    job = samples_job(load_raw(request.model or "gpt2", request.device), rows, budget, request.seed)
    yield TraceResult(request.run(job))


def _lenses(request: Request) -> Iterator[Result]:
    budget, texts = budgets.choose("budget", request.budget, budgets.LENSES), web_text(request.data_dir)

    def run(model: str) -> Result:
        name = Path(model).resolve().name
        job = lenses_job(load_raw(model, request.device), name, texts, budget, request.seed)
        return LensResult(request.run(job, name))

    return map(run, request.models(list(LAYERS)))


def _lens_samples(request: Request) -> Iterator[Result]:
    budget = budgets.choose("budget", request.budget, budgets.LENSES)
    texts = read_documents((request.data_dir or _SAMPLES) / "text.txt")
    model = load_raw(request.model or "gpt2", request.device)
    for step in SAMPLE_LAYERS:
        job = lens_samples_job(model, step, _SMALL_LENSES, texts, budget, request.seed)
        yield LensResult(request.run(job, step))


def _elicitation(request: Request) -> Iterator[Result]:
    budget = budgets.choose("budget", request.budget, budgets.ELICITATION)
    (model,), sets = request.models(["gpt2-large"]), public_examples(request.data_dir)
    name, load = Path(model).resolve().name, partial(load_raw, model, request.device)

    def fit() -> LensResult:
        texts = web_text(request.data_dir)
        job = lenses_to_elicit(load(), name, texts, budgets.LENSES[request.budget], request.seed)
        return LensResult(request.run(job, f"{name}-lenses"))

    if model != "gpt2":
        yield (fitted := fit())
        gc.collect()
    job = elicitation_job(load(), sets, _SMALL_LENSES if model == "gpt2" else fitted, budget, request.seed)
    yield ElicitResult(request.run(job, name))


def _elicitation_samples(request: Request) -> Iterator[Result]:
    budget = budgets.choose("budget", request.budget, budgets.ELICITATION)
    examples = read_examples((request.data_dir or _SAMPLES) / "examples.csv")
    model = load_raw(request.model or "gpt2", request.device)
    job = ElicitJob(model, [examples], _SMALL_LENSES, budget, request.seed)
    job.settings["data"]["source"] = "data/samples/examples.csv"
    yield ElicitResult(request.run(job))


EXPERIMENTS: dict[str, Callable[[Request], Iterator[Result]]] = {
    "table1": partial(_sweep, Table1),
    "optimizer": partial(_sweep, Optimizers),
    "circuits": _circuits,
    **{f"circuits/{task}": _circuits for task in CURVES},
    **{f"circuits/{task}/{curve}": _circuits for task, curves in CURVES.items() for curve in curves},
    "tracing": _tracing,
    "tracing/samples": _tracing_samples,
    "lenses": _lenses,
    "lenses/samples": _lens_samples,
    "elicitation": _elicitation,
    "elicitation/samples": _elicitation_samples,
}


def reproduce(request: Request) -> Iterator[Result]:
    """The result of each run folder that the experiment writes."""
    return budgets.choose("experiment", request.name, EXPERIMENTS)(request)


def _label(job: Job, name: str, folder: str = "") -> str:
    """Marks the job as the experiment, and gives its command."""
    settings = job.settings
    settings["options"]["experiment"] = name
    model, budget = settings["model"]["name"], settings["budget"]["name"]
    own = STORED / f"{name}-{Path(model).name}"  # a second model's run, as of Table 1
    stored = own if own.exists() else STORED / name / folder
    if (stored / MANIFEST).exists() and read_manifest(stored)["data"] != settings["data"]:
        warnings.warn(
            f"These prompts differ from those of the stored {name}, so the numbers will too.", stacklevel=2
        )
    return f"reproduce {name} --model {model} --budget {budget} --seed {job.seed}"
