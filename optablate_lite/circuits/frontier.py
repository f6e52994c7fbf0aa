"""What a search finds: a circuit for each size that was asked for."""

from dataclasses import dataclass

import torch
from torch import Tensor

from optablate_lite.circuits.graph import Circuit, Graph, Scores

CURVE = ("max_edges", "prompts", "edges", "validation", "price")


@dataclass(frozen=True)
class Frontier:
    """Kept in `tensors`, such as a checkpoint, with only the edges that each circuit has."""

    tensors: dict[str, Tensor]

    def offer(
        self, size: int, circuit: Circuit, scores: Scores, gap: float, prompts: int, price: float = torch.nan
    ) -> None:
        """Note a candidate's validation `gap` after so many training `prompts`, and keep the best one.

        `price` is what the search then demanded of an edge, in nats: λ, or ACDC's threshold.
        """
        curve = self.tensors.get("curve", torch.zeros(0, len(CURVE), dtype=torch.float64))
        if not (curve[curve[:, 0] == size, CURVE.index("validation")] <= gap).any():
            self.tensors[f"edges/{size}"] = circuit.nonzero().int()
            self.tensors[f"scores/{size}"] = scores[circuit]
        row = curve.new_tensor([[size, prompts, int(circuit.sum()), gap, price]])
        self.tensors["curve"] = torch.cat([curve, row])

    def circuit(self, size: int, graph: Graph) -> Circuit:
        circuit = torch.zeros_like(graph.possible)
        circuit[tuple(self.tensors[f"edges/{size}"].T)] = True
        return circuit

    def scores(self, size: int) -> list[float]:
        """The search's score for each edge of the circuit, in the graph's order."""
        return self.tensors[f"scores/{size}"].tolist()

    def checks(self, size: int) -> list[list[float]]:
        """The training prompts so far and the validation gap, of each candidate for this size."""
        curve = self.tensors["curve"]
        return curve[curve[:, 0] == size][:, [CURVE.index("prompts"), CURVE.index("validation")]].tolist()

    def conclude(self, size: int, converged: bool) -> None:
        """Note whether the search for this size had stopped improving when it ended."""
        self.tensors[f"converged/{size}"] = torch.tensor(converged)

    def converged(self, size: int) -> bool | None:
        """None for a search that has nothing to converge."""
        return bool(self.tensors[key]) if (key := f"converged/{size}") in self.tensors else None

    def result(self) -> dict[str, Tensor]:
        """Without whatever else the search kept among the tensors."""
        own = ("curve", "edges", "scores", "converged")
        return {name: tensor for name, tensor in self.tensors.items() if name.partition("/")[0] in own}
