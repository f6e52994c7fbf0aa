from dataclasses import replace

import torch

from optablate_lite.circuits.budgets import BUDGETS, GateSchedule
from optablate_lite.circuits.graph import Graph
from optablate_lite.circuits.problem import Setup
from optablate_lite.circuits.search import Curve
from optablate_lite.experiments.circuits import ROUND2, second_round, votes

PATH = ["input->m0", "m0->logits"]


def test_edges_rank_by_votes_and_then_by_the_votes_at_their_ends():
    graph = Graph(2, 4, parallel=False, device=torch.device("cpu"))
    ranks = graph.ranks(votes([graph.parse(PATH), graph.parse(PATH), graph.parse(["input->a1.h0<v>"])]))

    def rank(edge):
        return int(ranks[graph.parse([edge])])

    assert set(map(rank, PATH)) == {1, 2}
    assert rank("input->a1.h0<v>") == 3
    assert rank("input->logits") == 4  # no vote of its own, but the busiest ends
    assert rank("input->m1") < rank("m0->m1") < rank("a0.h0->m1")


def test_every_size_of_a_second_round_starts_from_the_votes(model, task):
    """With a rate of zero, a search gives back its start."""
    still = GateSchedule(1, 1, rates=((10.0, 0.0),))
    budget = replace(BUDGETS["quick"], mean_prompts=15, validation_prompts=5, test_prompts=5)
    setup = Setup(model, task, replace(budget, gates={"mean": still}), seed=0)
    longer = [*PATH, "input->a1.h2<v>", "a1.h2->logits"]
    voters = {"short": setup.graph.parse(PATH), "long": setup.graph.parse(longer)}
    result = second_round(model, task, setup, Curve(ROUND2, "mean", (2, 4), 0), voters).run(
        None, progress=False
    )
    assert set(result.edges(2)) == set(PATH)
    assert set(result.edges(4)) == set(longer)
    assert list(result.manifest["options"]["voters"]) == ["short", "long"]
