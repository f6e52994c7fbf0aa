from dataclasses import replace

import torch

import optablate_lite as oa
from optablate_lite.api.circuit_report import Curve
from optablate_lite.api.circuit_results import CircuitResult
from optablate_lite.circuits.gates import GateSchedule
from optablate_lite.circuits.graph import Graph
from optablate_lite.experiments.second_round import ROUND2, TwoRoundJob, votes
from optablate_lite.runs.budgets import CIRCUITS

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


def test_every_size_of_a_second_round_starts_from_the_votes(model):
    """With a rate of zero, a search gives back its start."""
    still = GateSchedule(1, 1, rates=((10.0, 0.0),))
    budget = replace(CIRCUITS["quick"], mean_prompts=15, validation_prompts=5, test_prompts=5)
    job = TwoRoundJob(model, oa.ioi(model), replace(budget, gates={"mean": still}), seed=0)
    longer = [*PATH, "input->a1.h2<v>", "a1.h2->logits"]
    voters = {"short": job.graph.parse(PATH), "long": job.graph.parse(longer)}
    job.plan_again(Curve(ROUND2, "mean", (2, 4), 0), voters)
    run = CircuitResult(job.run("", None, progress=False))
    assert (set(run.edges(2)), set(run.edges(4))) == (set(PATH), set(longer))
