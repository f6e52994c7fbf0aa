import json

import pytest

from optablate_lite.formats.circuits import circuit_document, read_circuit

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
        ({"edges": {EDGES[0]: {"score": 1}}}, "needs an 'in_graph'"),
        ({"edges": {EDGES[0]: {"in_graph": "false"}}}, "true or false, unquoted"),
        ('{"edges": {"a": {"in_graph": true}, "A": {"in_graph": false}}}', "'A' appears twice"),
        ({"nodes": {"a0.h1": OUT}, "edges": EDGES}, "'a0.h1' is out, but an edge from it is in"),
        ({"nodes": {"a0.h1": IN | {"neurons": [1, 0]}}, "edges": EDGES}, "only some neurons"),
    ],
    ids=range(9),
)
def test_a_file_that_could_be_misread_is_refused(read, content, message):
    with pytest.raises(ValueError, match=f"^c.json.*{message}"):
        read(content)
