"""The graph whose edges a circuit keeps or ablates.

Sources write to the residual stream: `input`, each head and each MLP. Destinations read it: each head's q, k
and v, each MLP and `logits`. Anything about edges is a `[destination, source]` matrix in the model's order.
"""

import bisect
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from optablate_lite.engine.components import all_components

Circuit = Bool[Tensor, "*prompt destination source"]
Scores = Float[Tensor, "*prompt destination source"]


@dataclass(frozen=True)
class Stage:
    """What is computed at once: a layer's heads, its MLP, or the logits."""

    kind: str
    layer: int
    reads: int  # it has an edge from each of so many first sources
    destinations: slice  # of heads: every q, then every k, then every v
    nodes: slice  # its own places among the sources, where the logits come last


class Graph:
    def __init__(self, n_layers: int, n_heads: int, parallel: bool, device: torch.device) -> None:
        self.n_layers, self.n_heads = n_layers, n_heads
        self.sources = ["input", *map(str, all_components(n_layers, n_heads))]
        self.destinations: list[str] = []
        self.stages: list[Stage] = []
        nodes, owners = [*self.sources, "logits"], list[int]()

        def add(kind: str, layer: int, reads: int, first: int, count: int) -> None:
            start, own = len(owners), range(first, first + count)
            for port in ("<q>", "<k>", "<v>") if kind == "heads" else ("",):
                self.destinations += [nodes[node] + port for node in own]
                owners.extend(own)
            self.stages.append(Stage(kind, layer, reads, slice(start, len(owners)), slice(first, own.stop)))

        for layer in range(n_layers):
            first = 1 + layer * (n_heads + 1)
            add("heads", layer, first, first, n_heads)
            add("mlp", layer, first if parallel else first + n_heads, first + n_heads, 1)
        add("logits", n_layers, len(self.sources), len(self.sources), 1)
        self.owners = torch.tensor(owners, device=device)  # the node of each destination
        self.possible = torch.zeros(len(owners), len(self.sources), dtype=torch.bool, device=device)
        for stage in self.stages:
            self.possible[stage.destinations, : stage.reads] = True
        self.n_edges = int(self.possible.sum())

    def matrix(self, values: Float[Tensor, "*prompt edge"]) -> Scores:
        """One value for each edge in its place, with zeros where there is no edge."""
        matrix = values.new_zeros(*values.shape[:-1], *self.possible.shape)
        return matrix.masked_scatter_(self.possible, values)

    def names(self, circuit: Circuit) -> list[str]:
        return [f"{self.sources[s]}->{self.destinations[d]}" for d, s in circuit.nonzero().tolist()]

    def fingerprint(self, circuit: Circuit) -> str:
        return hashlib.sha256(" ".join(self.names(circuit)).encode()).hexdigest()[:16]

    def parse(self, names: Iterable[str], where: str = "The circuit") -> Circuit:
        """The circuit of these edges, in any letter case and with any spaces."""
        places = [{name: i for i, name in enumerate(side)} for side in (self.destinations, self.sources)]
        possible, circuit = self.possible.cpu().numpy(), torch.zeros_like(self.possible, device="cpu")
        for name in names:
            source, _, destination = "".join(str(name).lower().split()).partition("->")
            if destination not in places[0] or source not in places[1]:
                layer, head = self.n_layers - 1, self.n_heads - 1
                raise ValueError(
                    f"{where} has the unknown edge {name!r}. An edge is written like m0->a{layer}.h0<q>. It "
                    f"leaves input, a head (a0.h0 to a{layer}.h{head}) or an MLP (m0 to m{layer}), and "
                    "enters a head's <q>, <k> or <v>, an MLP or logits."
                )
            if not possible[cell := (places[0][destination], places[1][source])]:
                raise ValueError(f"{where} has the edge {name!r}, but {source} is not computed first.")
            circuit.numpy()[cell] = True
        return circuit.to(self.possible.device)

    def prune(self, circuit: Circuit) -> Circuit:
        """Without the dangling edges: those on no path from `input` to `logits`."""
        nodes = len(self.sources) + 1
        links = torch.zeros(*circuit.shape[:-2], nodes, nodes - 1, device=circuit.device)
        links.index_add_(-2, self.owners, circuit.float())
        fed, used = (links.new_zeros(*links.shape[:-2], nodes, 1) for _ in range(2))
        fed[..., 0, :] = used[..., -1, :] = 1
        for stage in self.stages[:-1]:
            fed[..., stage.nodes, :] = (links[..., stage.nodes, :] @ fed[..., :-1, :]).sign()
        for stage in reversed(self.stages[:-1]):
            used[..., stage.nodes, :] = (links[..., stage.nodes].mT @ used).sign()
        return circuit & fed[..., :-1, :].mT.bool() & used[..., self.owners, :].bool()

    def ranks(self, scores: Scores) -> Scores:
        """1 for the edge with the highest score, 2 for the next, and so on."""
        order = scores[self.possible].argsort(descending=True, stable=True)
        return self.matrix(order.argsort().float() + 1)

    def top(self, scores: Scores, size: int) -> Circuit:
        """As many of the highest-scoring edges as leave at most `size` once dangling ones are dropped."""
        ranks = self.ranks(scores)

        def best(count: int) -> Circuit:
            return self.prune(self.possible & (ranks <= count))

        count = bisect.bisect_left(range(self.n_edges), size, key=lambda n: int(best(n).sum()))
        # The last edge may have joined up many others. Then give up the weakest that can be spared.
        circuit = best(count)
        for rank in sorted(ranks[circuit].tolist(), reverse=True):
            if circuit.sum() <= size:
                break
            if (smaller := self.prune(circuit & (ranks != rank))).sum() >= size:
                circuit = smaller
        return circuit if circuit.sum() <= size else best(count - 1)
