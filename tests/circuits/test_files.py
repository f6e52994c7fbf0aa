import json

import numpy as np
import pytest

from optablate_lite.circuits.files import circuit_document, read_circuit
from optablate_lite.experiments.request import STORED

EDGES = ["input->a0.h1<q>", "a0.h1->logits"]
IN, OUT = {"score": 0.5, "in_graph": True}, {"score": 0.9, "in_graph": False}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "c.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return read_circuit(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        EDGES,
        "\ufeff" + json.dumps(EDGES, indent=2).replace("\n", "\r\n"),
        {"cfg": {}, "nodes": {"m0": OUT}, "edges": {EDGES[0]: IN, "m0->logits": OUT, EDGES[1]: IN}},
        {"nodes": {"input": True, "a0.h1": True, "m0": False}, "edges": dict.fromkeys(EDGES, IN)},
        {"edges": {EDGES[0]: True, "m0->logits": False, EDGES[1]: True}},
        {"Edges": {edge.upper(): {"In_Graph": 1} for edge in EDGES}, "model": "gpt2"},
        {"edges": {edge: IN | {"score": float("nan")} for edge in EDGES}},
    ],
)
def test_every_form_gives_the_kept_edges(read, content):
    assert (read(content).edges, read(content).model) == (EDGES, None)


def test_our_files_keep_their_model(read):
    cfg, model = {"n_layers": 1}, {"name": "m", "fingerprint": "0", "log_probs": [-1.0]}
    file = read(circuit_document(dict.fromkeys(EDGES, 0.123456), cfg, model))
    assert (file.edges, file.cfg, file.model) == (EDGES, cfg, model)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('["a",\n]', "line 2: invalid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ({"nodes": {}}, "an object with 'edges'"),
        ([["input", "logits"]], "an edge is a name"),
        ({"edges": {EDGES[0]: {"score": 1}, EDGES[1]: IN}}, "needs an 'in_graph'"),
        ({"edges": {EDGES[0]: {"score": 1}}}, "ranks 1 edge.* keeps none"),
        ({"edges": dict.fromkeys(EDGES, OUT)}, "ranks 2 edge.* keeps none"),
        ({"edges": dict.fromkeys(EDGES, 1.0)}, "ranks 2 edge.* keeps none"),
        ({"nodes": {"a0.h1": False}, "edges": EDGES}, "'a0.h1' is out"),
        (
            {"nodes": {"a0.h1": True}, "neurons": {"a0.h1": [True, False]}, "edges": EDGES},
            "only some neurons",
        ),
        ('["a"]\n["b"]', "line 2: a second JSON value"),
        (["x" * 10**6], "an edge is a name .{,200}$"),
        ({"edges": {EDGES[0]: {"in_graph": "false"}}}, "true or false, unquoted"),
        ('{"edges": {"a": {"in_graph": true}, "A": {"in_graph": false}}}', "'A' appears twice"),
        ({"nodes": {"a0.h1": OUT}, "edges": EDGES}, "'a0.h1' is out, but an edge from it is in"),
        ({"nodes": {"a0.h1": IN | {"neurons": [1, 0]}}, "edges": EDGES}, "only some neurons"),
    ],
    ids=range(16),
)
def test_a_file_that_could_be_misread_is_refused(read, content, message):
    with pytest.raises(ValueError, match=f"^c.json.*{message}"):
        read(content)


def test_a_circuit_of_no_edges_can_be_written_and_read(read):
    assert read(circuit_document({}, {}, {})).edges == read([]).edges == []


def test_a_pytorch_file_is_named_for_what_it_is(tmp_path):
    path = tmp_path / "graph.pt"
    path.write_bytes(b"PK\x03\x04\x00\x80")
    with pytest.raises(ValueError, match=r"graph\.pt: a PyTorch file.*to_json"):
        read_circuit(path)


def written(scores):
    edges = {f"m{index}->logits": score for index, score in enumerate(scores)}
    return [edge["score"] for edge in circuit_document(edges, {}, {})["edges"].values()]


def test_scores_are_shifted_only_if_some_is_not_positive():
    assert written([0.25, 3e-9, 8.0, 0.25]) == [0.25, 3e-9, 8.0, 0.25]
    assert written([0.5, -2.0, 0.0, 0.5]) == [3.5, 1.0, 3.0, 3.5]
    assert written([0.0]) == [1.0]


@pytest.mark.parametrize(
    "scores", [[-1e9, -1e-12, 0.0, 1e-12, 2e-12, 5.0], [9.99999 + step * 1e-7 for step in range(500)]]
)
def test_close_scores_keep_their_order_in_fp32(scores):
    as_mib_reads = np.array(written(scores), dtype=np.float32)
    assert as_mib_reads[0] > 0
    assert (np.diff(as_mib_reads) > 0).all()


def test_mib_drops_no_edge_of_a_stored_circuit():
    paths = list(STORED.glob("circuits/*/circuits/*.json"))
    assert paths
    for path in paths:
        assert all(edge["score"] > 0 for edge in json.loads(path.read_text())["edges"].values()), path
