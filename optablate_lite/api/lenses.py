"""`fit_lens`, `score_lens` and `lens_faithfulness`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from optablate_lite.api.binding import bind
from optablate_lite.api.choices import select, whole_numbers
from optablate_lite.api.job import Job
from optablate_lite.api.lens_job import LensJob
from optablate_lite.api.lens_results import LensResult
from optablate_lite.engine.torch_state import default_torch_state
from optablate_lite.engine.weights import Model
from optablate_lite.formats.documents import Text, read_documents
from optablate_lite.formats.tuned_lens import CONFIG, read_tuned_lens
from optablate_lite.lenses.lens import LEARNED, LENSES, Weights, layers_of
from optablate_lite.runs import budgets
from optablate_lite.runs.files import read_run
from optablate_lite.runs.limits import Budget

Names = str | Iterable[str] | None
Layers = int | str | Iterable[int] | None
Fitted = LensResult | str | Path


@default_torch_state()
def fit_lens(
    model: Model,
    text: Text,
    lenses: Names = None,
    layers: Layers = None,
    *,
    budget: str | Budget = "auto",
    seed: int = 0,
    out: str | Path | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> LensResult:
    """Fit lenses, and measure KL(model ‖ lens) on documents that training never saw.

    Args:
        model: A TransformerLens model in fp32. It is left as it was.
        text: The path of a file, or a list of documents.
        lenses: Any of logit, tuned, mean, resample and oca. By default, all.
        layers: The blocks whose input is read. By default, all.
        budget: "auto", "quick" for a first look, "book", "paper", or a `Budget`.
        seed: Fixes the split and the windows.
        out: A folder to save the run in. The same call again resumes it.
        scheduler: The address of a Dask scheduler, whose workers then do the work.
        progress: Show progress bars on standard error.
    """
    job = LensJob(model, read_documents(text), budgets.resolve(budget, budgets.LENSES), seed)
    chosen = _layers("The model", layers, range(job.engine.n_layers))
    job.plan(["fit", "score"], dict.fromkeys(select("lens", lenses, LENSES), chosen), {})
    return run_lenses(
        job, job.command("lens fit", {"lenses": list(job.layers), "layers": chosen}), out, progress, scheduler
    )


@default_torch_state()
def score_lens(
    model: Model,
    text: Text,
    fitted: Fitted | None = None,
    lenses: Names = None,
    layers: Layers = None,
    *,
    budget: str | Budget = "auto",
    seed: int = 0,
    out: str | Path | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> LensResult:
    """Measure KL(model ‖ lens) on every window of `text`.

    Args:
        fitted: What `fit_lens` returned, its folder, or a folder of the tuned-lens package. Without it, only
            the lenses that need no training are scored, and the mean is that of `text`.

    The other arguments are those of `fit_lens`.
    """
    job = LensJob(model, read_documents(text), budgets.resolve(budget, budgets.LENSES), seed)
    return _use(job, "score", fitted, LENSES, lenses, layers, out, progress, scheduler)


@default_torch_state()
def lens_faithfulness(
    model: Model,
    text: Text,
    fitted: Fitted,
    lenses: Names = None,
    layers: Layers = None,
    *,
    budget: str | Budget = "auto",
    seed: int = 0,
    out: str | Path | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> LensResult:
    """Change the stream in five ways, and compare the tuned and OCA lenses' responses with the model's.

    The arguments are those of `score_lens`, but `fitted` is required. Only test documents are intervened on.
    """
    job = LensJob(model, read_documents(text), budgets.resolve(budget, budgets.LENSES), seed)
    return _use(job, "faithfulness", fitted, LEARNED, lenses, layers, out, progress, scheduler)


def run_lenses(
    job: LensJob, command: str, out: str | Path | None, progress: bool, scheduler: str | None
) -> LensResult:
    run = job.run(command, out, progress, scheduler)
    return LensResult(run, bind(run.manifest, job.model, None, job.engine))


def fitted_weights(job: Job, fitted: Fitted) -> Weights:
    """Refuses lenses from another model."""
    if not isinstance(fitted, LensResult):
        if Path(fitted, CONFIG).exists():
            return read_tuned_lens(Path(fitted), job.model, job.engine)
        fitted = LensResult(read_run(Path(fitted)))
    if "lenses" not in fitted._run.results.arrays:
        raise ValueError("That run holds no lenses. Give one from `fit_lens` or `optablate lens fit`.")
    bind(dict(fitted.manifest), job.model, None, job.engine)
    return {
        key: torch.tensor(x).to(job.engine.device, torch.float32)
        for key, x in fitted._run.results.arrays["lenses"].items()
    }


def _use(
    job: LensJob,
    step: str,
    fitted: Fitted | None,
    known: Sequence[str],
    lenses: Names,
    layers: Layers,
    out: str | Path | None,
    progress: bool,
    scheduler: str | None,
) -> LensResult:
    weights, every = {} if fitted is None else fitted_weights(job, fitted), list(range(job.engine.n_layers))
    held = {lens: layers_of(job.engine, weights, lens) if lens in LEARNED else every for lens in known}
    names = select("lens", lenses, known) if lenses is not None else [lens for lens in known if held[lens]]
    if missing := [lens for lens in names or known if not held[lens]]:
        raise ValueError(f"The {missing[0]} lens must be fitted first. Give a run of `lens fit` that has it.")
    job.plan([step], {lens: _layers(f"The {lens} lens", layers, held[lens]) for lens in names}, weights)
    flags = {"from": None if fitted is None else "DIR", "lenses": names}
    command = job.command(
        f"lens {step}", flags | {"layers": None if layers is None else job.layers[names[0]]}
    )
    return run_lenses(job, command, out, progress, scheduler)


def _layers(owner: str, layers: Layers, held: Sequence[int]) -> list[int]:
    chosen = list(held) if layers is None else whole_numbers("Layers", "0,6", layers)
    if not chosen or set(chosen) - set(held):
        raise ValueError(f"{owner} has the layers {list(held)}, and not {sorted(set(chosen) - set(held))}.")
    return chosen
