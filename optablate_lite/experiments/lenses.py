"""The paper's latent prediction: five lenses at each layer, and the learned ones' causal faithfulness."""

from collections.abc import Sequence
from pathlib import Path

from optablate_lite.api.lens_job import LensJob
from optablate_lite.api.lenses import fitted_weights
from optablate_lite.engine.weights import Model
from optablate_lite.formats.documents import SOURCE
from optablate_lite.lenses.lens import LEARNED, LENSES
from optablate_lite.runs.budgets import LensBudget
from optablate_lite.runs.files import Results
from optablate_lite.runs.runner import Runner

# What the book stores of each model. Any other model gets every layer.
LAYERS = {"gpt2": list(range(12)), "gpt2-medium": [1, 5, 10, 15, 20, 23]}
_ELICITED = {"gpt2-large": [5, 10, 14, 17, 20, 22, 24, 26, 28, 30, 32, 34]}
SAMPLE_LAYERS: dict[str, dict[str, Sequence[int]]] = {
    "score": dict.fromkeys(LENSES, (2, 8)),
    "faithfulness": dict.fromkeys(LEARNED, (8,)),
}
_SOURCE = f"OpenWebText, as in {SOURCE}"
_MAX_BYTES = 15_000_000  # of a tuned lens that is stored under `book`; GPT-2 small's just fits


class Lenses(LensJob):
    def __init__(self, model: Model, name: str, texts: Sequence[str], budget: LensBudget, seed: int) -> None:
        super().__init__(model, texts, budget, seed)
        layers = LAYERS.get(name, list(range(self.engine.n_layers)))
        self.plan(["fit", "score", "faithfulness"], dict.fromkeys(LENSES, layers), {})
        self.settings["data"]["source"] = _SOURCE

    def work(self, runner: Runner) -> Results:
        results = super().work(runner)
        saved = results.arrays["lenses"]
        if self.budget.name == "book" and self.engine.n_layers * 2 * self.engine.d_model**2 > _MAX_BYTES:
            results.arrays["lenses"] = {key: x for key, x in saved.items() if not key.startswith("tuned")}
        return results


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
