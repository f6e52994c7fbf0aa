import itertools

import pytest
import torch

from optablate_lite import minimal
from optablate_lite.circuits.graph import Graph
from optablate_lite.circuits.manual import hand_found

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def gpt2_graph():
    return Graph(12, 12, False, CPU)


def on_paths(edges, node="input"):
    """By walking every path."""
    found = set()
    for edge in edges:
        source, destination = edge.partition("<")[0].split("->")
        if source == node and ((rest := on_paths(edges, destination)) or destination == "logits"):
            found |= {edge, *rest}
    return found


def test_gpt2_small_has_the_papers_number_of_edges(gpt2_graph):
    assert gpt2_graph.n_edges == len(set(gpt2_graph.names(gpt2_graph.possible))) == 32_491


@pytest.mark.parametrize(("architecture", "parallel"), [("gpt2", False), ("gpt_neox", True)])
def test_the_edges_are_those_that_plain_hooks_can_ablate(load, architecture, parallel):
    graph = Graph(3, 4, parallel, CPU)
    assert graph.names(graph.possible) == minimal.edges(load(architecture))


@pytest.mark.parametrize("parallel", [False, True])
def test_a_head_feeds_its_own_layers_mlp_unless_they_are_parallel(parallel):
    graph = Graph(2, 2, parallel, CPU)
    names = graph.names(graph.possible)
    assert ("a1.h0->m1" in names) != parallel
    assert {"a0.h1->m1", "m0->a1.h0<k>", "m1->logits"} <= set(names)
    assert not {"a0.h0->a0.h1<q>", "m0->a0.h0<v>", "m1->m1"} & set(names)


def test_every_circuit_of_a_tiny_graph_is_pruned_to_its_paths():
    graph = Graph(1, 1, False, CPU)
    circuits = graph.matrix(torch.tensor(list(itertools.product([False, True], repeat=graph.n_edges))))
    assert len(circuits) == 2**8
    for circuit, pruned in zip(circuits, graph.prune(circuits), strict=True):
        assert set(graph.names(pruned)) == on_paths(graph.names(circuit))


def test_random_circuits_of_a_deeper_graph_are_too():
    graph = Graph(3, 2, False, CPU)
    circuits = graph.matrix(torch.rand(40, graph.n_edges, generator=torch.Generator().manual_seed(0)) < 0.15)
    pruned = graph.prune(circuits)
    assert 0 < pruned.sum() < circuits.sum()
    assert [set(graph.names(each)) for each in pruned] == [on_paths(graph.names(each)) for each in circuits]


def test_the_top_edges_are_counted_after_pruning():
    graph = Graph(1, 1, False, CPU)
    order = ["input->a0.h0<q>", "input->m0", "m0->logits", "input->logits", "a0.h0->logits"]
    scores = sum((9 - rank) * graph.parse([edge]) for rank, edge in enumerate(order)).float()
    found = {size: set(graph.names(graph.top(scores, size))) for size in (1, 2, 4, 5)}
    assert found == {1: set(), 2: set(order[1:3]), 4: {*order[:3], order[4]}, 5: set(order)}
    assert graph.top(scores, 8).equal(graph.possible)


def test_an_edge_that_joins_up_too_many_others_displaces_the_weakest_spare_one():
    graph = Graph(1, 1, False, CPU)
    order = ["input->a0.h0<k>", "input->a0.h0<v>", "a0.h0->m0", "m0->logits"]
    scores = sum((9 - rank) * graph.parse([edge]) for rank, edge in enumerate(order)).float()
    assert graph.names(graph.top(scores, 3)) == [order[0], *order[2:]]


def test_names_are_read_in_any_case_and_order(gpt2_graph):
    circuit = gpt2_graph.parse([" M3 -> Logits", "a5.h5->A8.H6<V>", "m3->logits"])
    assert gpt2_graph.names(circuit) == ["a5.h5->a8.h6<v>", "m3->logits"]


@pytest.mark.parametrize(
    ("edge", "message"),
    [
        ("a12.h0->logits", "a0.h0 to a11.h11"),
        ("m0->a1.h0", "<q>"),
        ("m0", "unknown"),
        ("m3->m1", "not computed"),
    ],
)
def test_an_edge_that_is_not_in_the_graph_is_refused(gpt2_graph, edge, message):
    with pytest.raises(ValueError, match=message):
        gpt2_graph.parse([edge])


@pytest.mark.parametrize(
    ("task", "size", "inside", "outside"),
    [
        ("ioi", 963, ["a8.h6->a9.h9<q>", "a4.h11->a5.h5<k>"], ["a8.h6->a9.h9<v>", "input->a5.h5<q>"]),
        ("greater_than", 235, ["a0.h1->m2", "m5->a7.h10<q>"], ["a0.h3->m2", "m5->a7.h10<k>", "m7->logits"]),
    ],
)
def test_the_hand_found_circuits_have_the_papers_sizes(gpt2_graph, task, size, inside, outside):
    circuit = hand_found(task, gpt2_graph)
    assert circuit.sum() == size
    assert gpt2_graph.prune(circuit).equal(circuit)
    assert set(gpt2_graph.names(circuit)) & {*inside, *outside} == set(inside)
