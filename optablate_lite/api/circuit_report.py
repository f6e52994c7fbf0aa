"""What a circuit job is asked for, and the tables that report it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from optablate_lite.circuits.frontier import CURVE, Frontier
from optablate_lite.circuits.graph import Circuit, Graph
from optablate_lite.runs.files import Arrays
from optablate_lite.runs.units import Tensors
from optablate_lite.stats import standard_error


@dataclass(frozen=True)
class Curve:
    """One search, for a circuit of at most each of `sizes`."""

    search: str
    ablation: str
    sizes: tuple[int, ...]
    seed: int

    def __str__(self) -> str:
        return f"{self.search}-{self.ablation}-seed{self.seed}"

    @property
    def fixed_ablation(self) -> str:
        """What stands in for the ablation where constants cannot be trained alongside."""
        return "mean" if self.ablation == "optimal" else self.ablation

    def points(self, found: Frontier, graph: Graph, usual_seed: int) -> list["Point"]:
        search, ablation, tag = self.search, self.ablation, f"-seed{self.seed}" * (self.seed != usual_seed)
        return [
            Point(
                f"{search}-{ablation}-{n}{tag}",
                search,
                ablation,
                found.circuit(n, graph),
                found.scores(n),
                n,
                self.seed,
                found.converged(n),
            )
            for n in self.sizes
        ]


@dataclass(frozen=True, eq=False)
class Point:
    """One circuit, to be scored under one ablation."""

    name: str
    search: str
    ablation: str
    circuit: Circuit
    scores: Sequence[float] | None = None
    max_edges: int | None = None
    seed: int | None = None
    converged: bool | None = None  # its search

    @property
    def file(self) -> str:
        """Its place in the run folder, without `.json`."""
        return f"circuits/{self.name}"

    def edges(self, graph: Graph) -> dict[str, float]:
        names = graph.names(self.circuit)
        return dict(zip(names, self.scores or [1.0] * len(names), strict=True))


def frontier_table(losses: Mapping[Point, NDArray[np.float32]], fitted: Mapping[str, bool]) -> pd.DataFrame:
    """`fitted` says of each circuit that has constants whether they converged."""

    def converged(point: Point) -> bool | None:
        parts = [point.converged, fitted[point.name] if point.ablation == "optimal" else None]
        return None if parts == [None, None] else False not in parts

    rows = [
        {"search": point.search, "ablation": point.ablation, "edges": int(point.circuit.sum())}
        | {"gap": gaps.mean(dtype=float), "stderr": standard_error(gaps), "n": len(gaps)}
        | {"circuit": f"{point.file}.json", "max_edges": point.max_edges, "seed": point.seed}
        | {"converged": converged(point)}
        for point, gaps in losses.items()
    ]
    return pd.DataFrame(rows).astype({"max_edges": "Int64", "seed": "Int64", "converged": "boolean"})


def curves_table(frontiers: Mapping[Curve, Frontier]) -> pd.DataFrame:
    """The validation gap of every circuit that a search offered."""
    rows = [
        (curve.search, curve.ablation, curve.seed, *check)
        for curve, found in frontiers.items()
        for check in found.tensors["curve"].tolist()
    ]
    table = pd.DataFrame(rows, columns=["search", "ablation", "seed", *CURVE])
    return table.astype(dict.fromkeys(["max_edges", "prompts", "edges"], int))


def fits_table(fits: Mapping[str, Tensors]) -> pd.DataFrame:
    """The validation gap as each circuit's constants were fitted."""
    rows = [
        (f"circuits/{name}.json", int(prompts), gap)
        for name, fit in fits.items()
        for prompts, gap in fit["curve"].tolist()
    ]
    return pd.DataFrame(rows, columns=["circuit", "prompts", "validation"])


def by_source(constants: Mapping[str, Tensor], sources: Sequence[str], widths: list[int]) -> Arrays:
    return {
        f"{name}/{source}": constant.contiguous().cpu().numpy()
        for name, whole in constants.items()
        for source, constant in zip(sources, whole.split(widths, dim=1), strict=True)
    }
