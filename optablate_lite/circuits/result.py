"""What `find_circuit` and `score_circuit` return. Nothing here needs torch."""

from pathlib import PurePosixPath
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from optablate_lite.runs.result import Result, estimates_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from optablate_lite.viz import Frame

_LISTED = 12  # names, in a message


class CircuitResult(Result):
    """Circuits and their loss gaps.

    `table` has a row for each circuit and ablation: search, edges, gap, stderr, n, circuit (its file) and
    converged. Name a circuit by the size that was asked for, or by its file in the table. A lone one needs no
    name.
    """

    _JOB = "circuit"
    _TITLE = "Circuits"
    _TABLE = "frontier"
    _TYPES: ClassVar = {"max_edges": "Int64", "seed": "Int64", "converged": "boolean"}

    def edges(self, circuit: int | str | None = None) -> list[str]:
        """The names of a circuit's edges, as `score_circuit` takes them."""
        return list(self._run.contents.documents[f"circuits/{self._name(circuit)}"]["edges"])

    def losses(self, circuit: int | str | None = None, ablation: str | None = None) -> NDArray[np.float32]:
        """The gap on each test prompt, in the order of `task.test`."""
        name = self._name(circuit)
        return self._run.contents.arrays["losses"][f"{name}/{self._ablation(name, ablation)}"].copy()

    def constants(
        self, circuit: int | str | None = None, ablation: str | None = None
    ) -> dict[str, NDArray[np.float32]]:
        """Under optimal or mean ablation, each source's `[slot, width]` replacement, as in `ablate`."""
        name = self._name(circuit)
        ablation = self._ablation(name, ablation)
        if ablation not in ("optimal", "mean"):
            raise ValueError(f"The ablation {ablation!r} has no stored constants.")
        prefix = f"{name}/" if ablation == "optimal" else "mean/"
        stored = self._run.contents.arrays["constants"]
        return {key.removeprefix(prefix): stored[key].copy() for key in stored if key.startswith(prefix)}

    def plot(self) -> "Figure":
        """Loss gap against size, with 95% intervals."""
        from optablate_lite.viz import plot_frontier

        return plot_frontier(self.table)

    def __repr__(self) -> str:
        table = self.table
        model = self.manifest["model"]["name"]
        ablations = ", ".join(table.ablation.unique())
        return f"<CircuitResult: {table.circuit.nunique()} circuit(s) of {model}, {ablations}>"

    def _name(self, circuit: int | str | None) -> str:
        """The name of the one circuit that a size, a file or None picks out."""
        table = self.table
        names = table.circuit.map(lambda file: PurePosixPath(file).stem)
        if circuit is None:
            chosen = names
        elif isinstance(circuit, str):
            chosen = names[names == PurePosixPath(circuit).stem]
        else:
            chosen = names[table.max_edges.isin([circuit])]
        if chosen.nunique() != 1:
            listed = ", ".join((chosen if len(chosen) else names).unique()[:_LISTED])
            problem = "has several circuits" if len(chosen) else f"has no circuit {circuit!r}"
            raise ValueError(f"This run {problem}. Name one by its size, or as in its table: {listed}.")
        return str(chosen.iloc[0])

    def _ablation(self, name: str, ablation: str | None) -> str:
        """The given ablation or, if there is none, the only one that the circuit was scored under."""
        held = self.table.set_index("circuit").ablation[[f"circuits/{name}.json"]].tolist()
        if ablation is None and len(held) == 1:
            ablation = held[0]
        if ablation not in held:
            raise ValueError(f"Name an ablation that {name} was scored under: {', '.join(held)}.")
        return str(ablation)

    def _findings(self) -> str:
        table = self.table
        written = table.assign(gap=estimates_text(table, "gap"))
        rows = written[["search", "ablation", "edges", "gap", "circuit"]].to_string(index=False)
        return f"Loss gap in nats ± standard error on {table.n[0]} test prompts:\n{rows}"

    def _views(self) -> "tuple[dict[str, Figure], list[Frame]]":
        from optablate_lite.viz import circuit_explorer

        any_circuit = next(iter(self._run.contents.documents.values()))
        explorer = circuit_explorer(
            {self.manifest["data"]["name"]: self.table},
            lambda task, file: self.edges(file),
            roles={},
            n_layers=any_circuit["cfg"]["n_layers"],
            n_heads=any_circuit["cfg"]["n_heads"],
        )
        return {"Each circuit's loss gap against its size.": self.plot()}, [explorer]
