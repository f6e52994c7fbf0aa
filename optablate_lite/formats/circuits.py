"""Circuits as JSON: in the form that the MIB benchmark reads, or as a plain list of edge names."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from optablate_lite.formats.text import read_text


@dataclass(frozen=True)
class CircuitFile:
    edges: list[str]
    cfg: Mapping[str, Any] = field(default_factory=dict)  # the shape of its model
    model: Mapping[str, Any] | None = None  # as in a manifest; only our files have it


def circuit_document(
    scores: Mapping[str, float], cfg: Mapping[str, Any], model: Mapping[str, Any]
) -> dict[str, Any]:
    """Only the kept edges and their nodes are listed, since MIB takes an absent one to be out."""
    nodes = [node for edge in scores for node in edge.partition("<")[0].split("->")]
    return {
        "cfg": cfg,
        "model": model,
        "nodes": {node: {"in_graph": True} for node in nodes},
        "edges": {edge: {"score": float(f"{score:.4g}"), "in_graph": True} for edge, score in scores.items()},
    }


def read_circuit(path: str | Path) -> CircuitFile:
    """The kept edges, by name. Whether a model has them is for its graph to say."""
    name = Path(path).name

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key.strip().lower(), value) not in [value]:  # `in` lets a NaN equal itself
                raise ValueError(f"{name}: {key!r} appears twice, with different values. Keep one.")
        return found

    try:
        content = json.loads(read_text(Path(path)), object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise ValueError(f"{name}, line {error.lineno}: invalid JSON ({error.msg}).") from None
    except RecursionError:
        raise ValueError(f"{name}: the JSON is nested too deeply to be a circuit.") from None
    content = {"edges": content} if isinstance(content, list) else content
    if not isinstance(content, dict) or not isinstance(edges := content.get("edges"), list | dict):
        raise ValueError(f"{name}: a circuit is a list of edge names, or an object with 'edges' as in MIB.")
    if isinstance(edges, dict):
        edges = _kept(name, "edge", edges)
    for edge in edges:
        if not isinstance(edge, str):
            raise ValueError(f'{name}: an edge is a name such as "m0->logits", not {json.dumps(edge)[:60]}.')

    cfg, nodes, model = (content.get(key) for key in ("cfg", "nodes", "model"))
    if isinstance(nodes, dict):
        _require_whole_nodes(name, nodes, edges)
    ours = isinstance(model, dict) and {"name", "fingerprint", "log_probs"} <= set(model)
    return CircuitFile(edges, cfg if isinstance(cfg, dict) else {}, model if ours else None)


def _kept(file: str, kind: str, entries: Mapping[str, Any]) -> list[str]:
    for name, entry in entries.items():
        if not isinstance(entry, dict) or entry.get("in_graph") not in (True, False):
            raise ValueError(f"{file}: the {kind} {name!r} needs an 'in_graph' of true or false, unquoted.")
    return [name for name, entry in entries.items() if entry["in_graph"]]


def _require_whole_nodes(file: str, nodes: Mapping[str, Any], edges: list[str]) -> None:
    """MIB can also leave out nodes or some of their neurons, which must not be silently put back."""
    kept = {"logits", *_kept(file, "node", nodes)}
    sources = {edge.partition("->")[0].strip().lower() for edge in edges}
    for node in sorted(sources & set(nodes)):
        if node not in kept:
            raise ValueError(f"{file}: the node {node!r} is out, but an edge from it is in. Make them agree.")
        if isinstance(neurons := nodes[node].get("neurons"), list) and not all(neurons):
            raise ValueError(f"{file}: the node {node!r} keeps only some neurons. Edges here are kept whole.")
