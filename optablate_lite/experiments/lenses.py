"""The paper's latent prediction: five lenses at each layer, and the learned ones' causal faithfulness."""

from collections.abc import Sequence
from pathlib import Path

from optablate_lite.api.lens_job import LensJob
from optablate_lite.api.lenses import fitted_weights
from optablate_lite.engine.weights import Model
from optablate_lite.formats.documents import SOURCE
from optablate_lite.lenses.lens import LEARNED, LENSES
from optablate_lite.runs.budgets import LensBudget

# The layers of each model. Any other model gets every layer.
LAYERS = {"gpt2": list(range(12)), "gpt2-medium": [1, 5, 10, 15, 20, 23]}
_ELICITED = {"gpt2-large": [5, 10, 14, 17, 20, 22, 24, 26, 28, 30, 32, 34]}
SAMPLE_LAYERS: dict[str, dict[str, Sequence[int]]] = {
    "score": dict.fromkeys(LENSES, (2, 8)),
    "faithfulness": dict.fromkeys(LEARNED, (8,)),
}
_SOURCE = f"OpenWebText, as in {SOURCE}"


def lenses_job(model: Model, name: str, texts: Sequence[str], budget: LensBudget, seed: int) -> LensJob:
    job = LensJob(model, texts, budget, seed)
    layers = LAYERS.get(name, list(range(job.engine.n_layers)))
    job.plan(["fit", "score", "faithfulness"], dict.fromkeys(LENSES, layers), {})
    job.settings["data"]["source"] = _SOURCE
    return job


def lens_samples_job(
    model: Model, step: str, fitted: Path, texts: Sequence[str], budget: LensBudget, seed: int
) -> LensJob:
    """The stored lenses on the book's own text, so that a chapter can check them without the corpus."""
    job = LensJob(model, texts, budget, seed)
    job.plan([step], SAMPLE_LAYERS[step], fitted_weights(job, fitted))
    job.settings["data"]["source"] = "data/samples/text.txt"
    return job


def lenses_to_elicit(model: Model, name: str, texts: Sequence[str], budget: LensBudget, seed: int) -> LensJob:
    job = LensJob(model, texts, budget, seed)
    job.plan(
        ["fit", "score"], dict.fromkeys(LEARNED, _ELICITED.get(name, list(range(job.engine.n_layers)))), {}
    )
    job.settings["data"]["source"] = _SOURCE
    return job
