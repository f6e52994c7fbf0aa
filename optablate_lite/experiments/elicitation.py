"""The paper's elicitation on the public sets: in bf16, if that leaves one set's accuracies as they are."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from optablate_lite.api.elicit_job import ElicitJob
from optablate_lite.api.elicit_report import calibrated_accuracy
from optablate_lite.api.lenses import Fitted
from optablate_lite.engine.weights import Model
from optablate_lite.formats.examples import SETS
from optablate_lite.runs.budgets import ElicitBudget
from optablate_lite.runs.files import Results
from optablate_lite.runs.runner import Runner
from optablate_lite.tasks.few_shot import CONDITIONS, Examples

TOLERANCE = 0.01  # by which bf16 may move any accuracy of the first set


class Elicitation(ElicitJob):
    def work(self, runner: Runner) -> Results:
        if self.engine.search_dtype == torch.float32:
            return super().work(runner)
        check = self._check(runner, next(iter(self.groups)))
        passed = (check.bf16 - check.fp32).abs().round(9).max() <= TOLERANCE
        results = self.results(self.read(runner, list(self.groups), rough=bool(passed)))
        results.tables["precision"] = check.assign(used="bf16" if passed else "fp32")
        return results

    def _check(self, runner: Runner, name: str) -> pd.DataFrame:
        keys = [(name, demos, *reader) for demos in CONDITIONS for reader in self.readers]
        table = pd.DataFrame(keys, columns=["dataset", "demos", "lens", "layer"])
        for column in ("fp32", "bf16"):
            found = self.read(runner, [name], rough=column == "bf16")
            labels = found[f"{name}/labels"].flatten()
            scores = np.concatenate([found[f"{name}/{demos}"] for demos in CONDITIONS])
            table[column] = calibrated_accuracy(scores.reshape(len(table), len(labels), -1), labels)
        return table


def elicitation_job(
    model: Model, sets: Sequence[Examples], fitted: Fitted, budget: ElicitBudget, seed: int
) -> Elicitation:
    job = Elicitation(model, sets, fitted, budget, seed)
    job.settings["data"]["source"] = {each.name: SETS[each.name]["source"] for each in sets}
    return job
