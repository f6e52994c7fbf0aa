"""The paper's latent prediction: five lenses at each layer, their causal faithfulness, and elicitation."""

import gc
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from optablate_lite.arguments import choose
from optablate_lite.data.documents import SOURCE, read_documents, web_text
from optablate_lite.data.examples import SETS, public_examples, read_examples
from optablate_lite.data.few_shot import CONDITIONS
from optablate_lite.engine.models import load_raw
from optablate_lite.engine.weights import Model
from optablate_lite.experiments.request import SAMPLES, STORED, Request
from optablate_lite.lenses.accuracy import calibrated_accuracy
from optablate_lite.lenses.budgets import BUDGETS, ELICITATION_BUDGETS
from optablate_lite.lenses.elicitation import Elicitation
from optablate_lite.lenses.fitted import Fitted
from optablate_lite.lenses.job import LensStudy
from optablate_lite.lenses.lens import LEARNED, LENSES
from optablate_lite.lenses.result import ElicitResult, LensResult
from optablate_lite.runs.folder import Contents
from optablate_lite.runs.runner import Runner

# The layers that are read in each model. Any other model gets every layer.
LAYERS = {"gpt2": list(range(12)), "gpt2-medium": [1, 5, 10, 15, 20, 23]}
_ELICITED_LAYERS = {"gpt2-large": [5, 10, 14, 17, 20, 22, 24, 26, 28, 30, 32, 34]}
# The lenses and the layers of each action on the book's own text.
_ON_SAMPLES = {"score": (LENSES, [2, 8]), "faithfulness": (LEARNED, [8])}
_STORED_LENSES = STORED / "lenses" / "gpt2"  # the one model whose tuned lens is small enough to store
_WEB_TEXT = {"source": f"OpenWebText, as in {SOURCE}"}
BF16_TOLERANCE = 0.01  # by which bf16 may move any accuracy of the first data set


def on_web_text(request: Request) -> Iterator[LensResult]:
    """Fit and score all five lenses, and measure the learned ones' faithfulness, for each model in turn."""
    budget = choose("budget", request.budget, BUDGETS)
    texts = web_text(request.data_dir)
    actions = ["fit", "score", "faithfulness"]

    def run(model: str) -> LensResult:
        name = _short_name(model)
        study = LensStudy(
            _load(model, request), texts, budget, request.seed, actions, LENSES, LAYERS.get(name)
        )
        return request.run(study.job(), name, _WEB_TEXT)

    return map(run, request.models(list(LAYERS)))


def on_samples(request: Request) -> Iterator[LensResult]:
    """Use the stored lenses on the book's own text, so that a chapter can check them without the corpus."""
    budget = choose("budget", request.budget, BUDGETS)
    texts = read_documents((request.data_dir or SAMPLES) / "text.txt")
    model = request.model or "gpt2"

    def run(action: str) -> LensResult:
        lenses, layers = _ON_SAMPLES[action]
        study = LensStudy(
            _load(model, request), texts, budget, request.seed, [action], lenses, layers, _STORED_LENSES
        )
        return request.run(study.job(), action, {"source": "data/samples/text.txt"})

    return map(run, _ON_SAMPLES)


def elicit_public_sets(request: Request) -> Iterator[LensResult | ElicitResult]:
    """Elicit on the paper's data sets. The lenses are fitted first, unless they are the stored ones."""
    budget = choose("budget", request.budget, ELICITATION_BUDGETS)
    (model,) = request.models(["gpt2-large"])
    sets = public_examples(request.data_dir)
    fitted: Fitted = _STORED_LENSES
    if model != "gpt2":
        fitted = _fit_learned_lenses(model, request)
        yield fitted
    elicitation = Elicitation(_load(model, request), sets, fitted, budget, request.seed)
    job = replace(elicitation.job(), work=partial(in_bf16_if_it_bears_it, elicitation))
    sources = {examples.name: SETS[examples.name]["source"] for examples in sets}
    yield request.run(job, _short_name(model), {"source": sources})


def elicit_samples(request: Request) -> Iterator[ElicitResult]:
    """Elicit on the book's own examples, with the stored lenses."""
    budget = choose("budget", request.budget, ELICITATION_BUDGETS)
    examples = read_examples((request.data_dir or SAMPLES) / "examples.csv")
    model = request.model or "gpt2"
    elicitation = Elicitation(_load(model, request), [examples], _STORED_LENSES, budget, request.seed)
    yield request.run(elicitation.job(), data={"source": "data/samples/examples.csv"})


def in_bf16_if_it_bears_it(elicitation: Elicitation, runner: Runner) -> Contents:
    """Do an elicitation's work in bf16, if that leaves the first data set's accuracies as they are."""
    if elicitation.engine.search_dtype == torch.float32:
        return elicitation.work(runner)
    name = next(iter(elicitation.groups))
    rows = [(name, demos, *reader) for demos in CONDITIONS for reader in elicitation.readers]
    check = pd.DataFrame(rows, columns=["dataset", "demos", "lens", "layer"])
    for precision in ("fp32", "bf16"):
        predictions = elicitation.read(runner, [name], low_precision=precision == "bf16")
        labels = predictions[f"{name}/labels"].flatten()
        scores = np.concatenate([predictions[f"{name}/{demos}"] for demos in CONDITIONS])
        check[precision] = calibrated_accuracy(scores.reshape(len(check), len(labels), -1), labels)
    passed = bool((check.bf16 - check.fp32).abs().round(9).max() <= BF16_TOLERANCE)
    contents = elicitation.work(runner, low_precision=passed)
    return contents.with_tables(precision=check.assign(used="bf16" if passed else "fp32"))


def _fit_learned_lenses(model: str, request: Request) -> LensResult:
    name = _short_name(model)
    texts = web_text(request.data_dir)
    budget = BUDGETS[request.budget]
    layers = _ELICITED_LAYERS.get(name)
    study = LensStudy(_load(model, request), texts, budget, request.seed, ["fit", "score"], LEARNED, layers)
    return request.run(study.job(), f"{name}-lenses", _WEB_TEXT)


def _load(model: str, request: Request) -> Model:
    """Load a model, once the previous job's engine is freed. The caller must hand it on, not keep it."""
    gc.collect()
    return load_raw(model, request.device)


def _short_name(model: str) -> str:
    """Return the last part of a model's name or folder, which names its run's folder."""
    return Path(model).resolve().name
