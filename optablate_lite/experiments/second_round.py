"""UGS once more, started from what its first round found.

EAP-IG's ranking is a poor start under some ablations, and a short search does not recover from it. The first
round's circuits, of every size and ablation, make a better one: each votes for its edges.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from optablate_lite.api.circuit_job import SEARCHES, CircuitJob
from optablate_lite.api.circuit_report import Curve
from optablate_lite.circuits.frontier import Frontier
from optablate_lite.circuits.gates import GateSchedule, search_gates
from optablate_lite.circuits.graph import Circuit, Scores
from optablate_lite.circuits.ugs import UniformGates
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.runs.units import Tensors

ROUND2 = "ugs_round2"


def votes(circuits: Sequence[Circuit]) -> Scores:
    """How many circuits have each edge. Among equals, an edge between much-used ends ranks higher."""
    count = torch.stack(list(circuits)).sum(0).float()
    ends = (count.sum(1, keepdim=True) + 1) * (count.sum(0, keepdim=True) + 1)
    return count + ends / ends.max()


def _afresh(schedule: GateSchedule) -> GateSchedule:
    """Every size starts from the votes, with slower constants and a longer warm-up for them."""
    constants = schedule.constants and replace(schedule.constants, rate=schedule.constants.rate * 2 / 3)
    return replace(
        schedule,
        loosened=None,
        first_times=1,
        later_share=1.0,
        constants=constants,
        warm_up=2 * schedule.warm_up,
    )


class TwoRoundJob(CircuitJob):
    searches = SEARCHES | {ROUND2: None}

    def plan_again(self, curve: Curve, voters: dict[str, Circuit]) -> None:
        self.plan([curve])
        self._votes = votes(list(voters.values()))
        self.settings["options"]["voters"] = {name: self.graph.fingerprint(c) for name, c in voters.items()}

    def _search(self, means: Tensors, curve: Curve, attributions: Tensor, state: Checkpoint) -> Frontier:
        if curve.search != ROUND2:
            return super()._search(means, curve, attributions, state)
        problem = self._problem(means, curve.ablation, curve.seed)
        schedule = _afresh(self.budget.gates[curve.ablation])
        gates = UniformGates(schedule.window)
        return search_gates(problem, gates, self._votes, means["spread"], curve.sizes, schedule, state)
