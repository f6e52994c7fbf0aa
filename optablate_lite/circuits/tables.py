"""The circuits that a job scores, and the tables and arrays that report them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from optablate_lite.circuits.constants import FittedShift
from optablate_lite.circuits.graph import Circuit, Graph
from optablate_lite.circuits.replacements import Constants
from optablate_lite.circuits.search import Candidate, Curve, Frontier
from optablate_lite.runs.folder import Arrays
from optablate_lite.stats import standard_error


@dataclass(frozen=True, eq=False)
class Entry:
    """One circuit under one ablation, which is one row of `frontier.csv`."""

    name: str  # the circuit's
    search: str
    ablation: str
    circuit: Circuit
    # Only a circuit that the job searched for has the rest.
    scores: Sequence[float] | None = None
    max_edges: int | None = None
    seed: int | None = None
    search_converged: bool | None = None

    def __str__(self) -> str:
        return f"{self.name}.{self.ablation}"

    @property
    def key(self) -> str:
        """Its name in a run's arrays and manifest."""
        return f"{self.name}/{self.ablation}"

    @property
    def file(self) -> str:
        """The circuit's place in the run folder, without `.json`."""
        return f"circuits/{self.name}"

    def edge_scores(self, graph: Graph) -> dict[str, float]:
        """The search's score for each edge, by name. Those of a given circuit all score 1."""
        names = graph.names(self.circuit)
        return dict(zip(names, self.scores or [1.0] * len(names), strict=True))


def entries_of(curve: Curve, frontier: Frontier, graph: Graph, job_seed: int) -> list[Entry]:
    """An entry for each size of a curve. Its name tells the seed only if that is not the job's."""
    suffix = "" if curve.seed == job_seed else f"-seed{curve.seed}"
    return [
        Entry(
            name=f"{curve.search}-{curve.ablation}-{size}{suffix}",
            search=curve.search,
            ablation=curve.ablation,
            circuit=frontier.circuit(size, graph),
            scores=frontier.scores[size].tolist(),
            max_edges=size,
            seed=curve.seed,
            search_converged=frontier.converged.get(size),
        )
        for size in curve.sizes
    ]


def frontier_table(
    losses: Mapping[Entry, NDArray[np.float32]], fits_converged: Mapping[str, bool]
) -> pd.DataFrame:
    """Tabulate each entry's test gap. It has converged if both its search and its constants have."""
    rows = []
    for entry, gaps in losses.items():
        fit_converged = fits_converged[entry.name] if entry.ablation == "optimal" else None
        verdicts = [verdict for verdict in (entry.search_converged, fit_converged) if verdict is not None]
        rows.append(
            {
                "search": entry.search,
                "ablation": entry.ablation,
                "edges": int(entry.circuit.sum()),
                "gap": gaps.mean(dtype=float),
                "stderr": standard_error(gaps),
                "n": len(gaps),
                "circuit": f"{entry.file}.json",
                "max_edges": entry.max_edges,
                "seed": entry.seed,
                "converged": all(verdicts) if verdicts else None,
            }
        )
    return pd.DataFrame(rows).astype({"max_edges": "Int64", "seed": "Int64", "converged": "boolean"})


def candidates_table(frontiers: Mapping[Curve, Frontier]) -> pd.DataFrame:
    """Tabulate the validation gap of every circuit that a search offered."""
    rows = [
        (curve.search, curve.ablation, curve.seed, *candidate)
        for curve, frontier in frontiers.items()
        for candidate in frontier.curve
    ]
    table = pd.DataFrame(rows, columns=["search", "ablation", "seed", *Candidate._fields])
    return table.astype(dict.fromkeys(["max_edges", "prompts", "edges"], int))


def fits_table(fits: Mapping[str, FittedShift]) -> pd.DataFrame:
    """Tabulate the validation gap as each circuit's constants were fitted."""
    rows = [(f"circuits/{name}.json", *check) for name, fit in fits.items() for check in fit.curve]
    return pd.DataFrame(rows, columns=["circuit", "prompts", "validation"])


def by_source(constants: Mapping[str, Constants], sources: Sequence[str], widths: list[int]) -> Arrays:
    """Split each set of constants into an array for each source."""
    return {
        f"{name}/{source}": constant.contiguous().cpu().numpy()
        for name, whole in constants.items()
        for source, constant in zip(sources, whole.split(widths, dim=1), strict=True)
    }
