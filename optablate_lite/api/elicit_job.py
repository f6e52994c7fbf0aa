"""An elicitation job: a unit for each data set and kind of demonstration."""

import hashlib
import operator
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from optablate_lite.api.elicit_report import report
from optablate_lite.api.job import Job
from optablate_lite.api.lens_job import fingerprint
from optablate_lite.api.lenses import Fitted, fitted_weights
from optablate_lite.engine.forward import Engine
from optablate_lite.engine.models import checked_engine, require_usable
from optablate_lite.engine.weights import Model
from optablate_lite.lenses.elicitation import among_labels, last_streams
from optablate_lite.lenses.lens import LEARNED, layers_of, translator
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.runs.budgets import ElicitBudget
from optablate_lite.runs.files import Arrays, Results
from optablate_lite.runs.runner import Runner
from optablate_lite.runs.timetable import Work
from optablate_lite.runs.units import Tensors
from optablate_lite.tasks.encoder import Encoder
from optablate_lite.tasks.few_shot import CONDITIONS, Examples, draw_groups, label_tokens


class ElicitJob(Job[Engine]):
    inputs = "--examples FILE --from DIR"

    def __init__(
        self, model: Model, sets: Sequence[Examples], fitted: Fitted, budget: ElicitBudget, seed: int
    ) -> None:
        require_usable(model)
        encoder, seed = Encoder(model), operator.index(seed)
        self.labels = {each.name: label_tokens(encoder, each) for each in sets}
        self.groups = {x.name: draw_groups(encoder, x, budget.prefixes, budget.queries, seed) for x in sets}
        prompts = [
            group.prefixes[0] + max(group.queries, key=len)
            for groups in self.groups.values()
            for group in groups
        ]
        super().__init__("elicit", model, checked_engine(model, prompts), budget, seed, prompts)
        self.weights = fitted_weights(self, fitted)
        lenses = [(lens, i) for lens in LEARNED for i in layers_of(self.engine, self.weights, lens)]
        if not lenses:
            raise ValueError("That run has neither a tuned nor an OCA lens. Fit one with `lens fit`.")
        self.readers = [("model", self.engine.n_layers), *lenses]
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

    def forecast(self) -> dict[str, Work]:
        groups = [group for own in self.groups.values() for group in own]
        tokens = sum(len(group.prefixes[0]) + sum(map(len, group.queries)) for group in groups)
        conditions = len(CONDITIONS)
        return {"read": Work(conditions * len(self.groups), conditions * self.operations.forward(tokens))}

    def work(self, runner: Runner) -> Results:
        return self.results(self.read(runner, list(self.groups)))

    def read(self, runner: Runner, names: Sequence[str], rough: bool = False) -> Arrays:
        """These sets' predictions and labels. Each precision is its own stage, so that none is mixed."""
        units = {f"{x}.{demos}": partial(self._read, x, demos, rough) for x in names for demos in CONDITIONS}
        found = runner.stage("read_bf16" if rough else "read", units)
        labels = {f"{name}/labels": np.array([g.labels for g in self.groups[name]]) for name in names}
        return {key.replace(".", "/"): x["scores"].cpu().numpy() for key, x in found.items()} | labels

    def results(self, arrays: Arrays) -> Results:
        return Results(report(list(self.groups), self.readers, arrays, self.seed), {"predictions": arrays})

    def _read(self, name: str, demos: str, rough: bool, state: Checkpoint) -> Tensors:
        """`rough` is for the model's own pass, which is nearly all of the work. Lenses stay in fp32."""
        engine, passing, groups = self.engine, self.engine.rough if rough else self.engine, self.groups[name]
        for index, group in list(enumerate(groups))[len(state) :]:
            streams = last_streams(passing, group.prefixes[CONDITIONS.index(demos)], group.queries)
            finals = [translator(engine, self.weights, lens, i)(streams[i]) for lens, i in self.readers[1:]]
            state[str(index)] = among_labels(engine, torch.stack([streams[-1], *finals]), self.labels[name])
            state.reached((index + 1) / len(groups))
        return {"scores": torch.stack([state[str(index)] for index in range(len(groups))], dim=1)}
