"""An elicitation job: a unit for each data set and kind of demonstration."""

import hashlib
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from optablate_lite.api.elicit_report import report
from optablate_lite.api.job import Job
from optablate_lite.api.lens_job import fingerprint
from optablate_lite.api.lenses import Fitted, fitted_weights
from optablate_lite.engine.forward import Engine
from optablate_lite.engine.models import checked_engine
from optablate_lite.engine.weights import Model
from optablate_lite.lenses.elicitation import among_labels, last_streams
from optablate_lite.lenses.lens import LEARNED, layers_of, translator
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.runs.budgets import ElicitBudget
from optablate_lite.runs.files import Results
from optablate_lite.runs.runner import Runner
from optablate_lite.runs.units import Tensors
from optablate_lite.tasks.few_shot import CONDITIONS, Examples, draw_groups, label_tokens
from optablate_lite.tasks.task import Encoder


class ElicitJob(Job[Engine]):
    inputs = "--examples FILE --from DIR"

    def __init__(
        self, model: Model, sets: Sequence[Examples], fitted: Fitted, budget: ElicitBudget, seed: int
    ) -> None:
        super().__init__("elicit", model, checked_engine(model), budget, seed)
        encoder, self.weights = Encoder(model), fitted_weights(self, fitted)
        self.lenses = [(lens, i) for lens in LEARNED for i in layers_of(self.engine, self.weights, lens)]
        if not self.lenses:
            raise ValueError("That run has neither a tuned nor an OCA lens. Fit one with `lens fit`.")
        self.labels = {each.name: label_tokens(encoder, each) for each in sets}
        self.groups = {
            x.name: draw_groups(encoder, x, budget.prefixes, budget.queries, self.seed) for x in sets
        }
        hashes = {
            name: hashlib.sha256(repr(groups).encode()).hexdigest() for name, groups in self.groups.items()
        }
        sampling = "demonstrations of uniformly drawn classes; queries of each class in turn"
        self.settings.update(
            data={
                "name": "examples",
                "source": "the user's examples",
                "sampling": sampling,
                "sha256": hashes,
            },
            # A setting of the run, so that units from another fit of the lenses are never taken up.
            options={
                "lenses": fingerprint(self.weights),
                "labels": {each.name: len(each.words) for each in sets},
            },
            samples={
                name: {
                    "prefixes": len(groups),
                    "queries": len(groups) * budget.queries,
                    "shortened": sum(group.shortened for group in groups) * budget.queries,
                }
                for name, groups in self.groups.items()
            },
        )

    def work(self, runner: Runner) -> Results:
        units = {
            f"{name}.{demos}": partial(self._read, name, demos)
            for name in self.groups
            for demos in CONDITIONS
        }
        arrays = {
            key.replace(".", "/"): x["scores"].cpu().numpy() for key, x in runner.stage("read", units).items()
        }
        arrays |= {
            f"{name}/labels": np.array([g.labels for g in groups]) for name, groups in self.groups.items()
        }
        readers = [("model", self.engine.n_layers), *self.lenses]
        return Results(report(list(self.groups), readers, arrays, self.seed), {"predictions": arrays})

    def _read(self, name: str, demos: str, state: Checkpoint) -> Tensors:
        engine, groups = self.engine, self.groups[name]
        for index, group in list(enumerate(groups))[len(state) :]:
            streams = last_streams(engine, group.prefixes[CONDITIONS.index(demos)], group.queries)
            finals = [translator(engine, self.weights, lens, i)(streams[i]) for lens, i in self.lenses]
            state[str(index)] = among_labels(engine, torch.stack([streams[-1], *finals]), self.labels[name])
            state.reached((index + 1) / len(groups))
        return {"scores": torch.stack([state[str(index)] for index in range(len(groups))], dim=1)}
