"""What `find_circuit` and `score_circuit` return. Nothing here needs torch."""

from pathlib import PurePosixPath
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from optablate_lite.api.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class CircuitResult(Result):
    """Circuits and their loss gaps.

    `table` has a row for each circuit and ablation: search, edges, gap, stderr, n, circuit (its file) and
    converged. Name a circuit by the size that was asked for, or by its file in the table. A lone one needs no
    name.
    """

    _TABLE = "frontier"
    _TYPES: ClassVar = {"max_edges": "Int64", "seed": "Int64", "converged": "boolean"}

    def edges(self, circuit: int | str | None = None) -> list[str]:
        """The names of a circuit's edges, as `score_circuit` takes them."""
        return list(self._run.results.documents[f"circuits/{self._name(circuit)}"]["edges"])

    def losses(self, circuit: int | str | None = None, ablation: str | None = None) -> NDArray[np.float32]:
        """The gap on each test prompt, in the order of `task.test`."""
        name = self._name(circuit)
        return self._run.results.arrays["losses"][f"{name}/{self._ablation(name, ablation)}"].copy()

    def constants(
        self, circuit: int | str | None = None, ablation: str | None = None
    ) -> dict[str, NDArray[np.float32]]:
        """Under optimal or mean ablation, each source's `[row, width]` replacement, as in `ablate`."""
        name = self._name(circuit)
        if (ablation := self._ablation(name, ablation)) not in ("optimal", "mean"):
            raise ValueError(f"The ablation {ablation!r} has no stored constants.")
        prefix, stored = (
            f"{name}/" if ablation == "optimal" else "mean/",
            self._run.results.arrays["constants"],
        )
        return {key.removeprefix(prefix): x.copy() for key, x in stored.items() if key.startswith(prefix)}

    def plot(self) -> "Figure":
        """Loss gap against size, with 95% intervals."""
        from optablate_lite.viz import plot_frontier

        return plot_frontier(self.table)

    def __repr__(self) -> str:
        table, model = self.table, self.manifest["model"]["name"]
        ablations = ", ".join(table.ablation.unique())
        return f"<CircuitResult: {table.circuit.nunique()} circuit(s) of {model}, {ablations}>"

    def _name(self, circuit: int | str | None) -> str:
        table = self.table
        names = table.circuit.map(lambda file: PurePosixPath(file).stem)
        if isinstance(circuit, str):
            chosen = names[names == PurePosixPath(circuit).stem]
        else:
            chosen = names if circuit is None else names[table.max_edges.isin([circuit])]
        if chosen.nunique() != 1:
            listed = ", ".join((chosen if len(chosen) else names).unique()[:12])
            problem = "has several circuits" if len(chosen) else f"has no circuit {circuit!r}"
            raise ValueError(f"This run {problem}. Name one by its size, or as in its table: {listed}.")
        return str(chosen.iloc[0])

    def _ablation(self, name: str, ablation: str | None) -> str:
        held = self.table.set_index("circuit").ablation[[f"circuits/{name}.json"]].tolist()
        if (chosen := held[0] if ablation is None and len(held) == 1 else ablation) not in held:
            raise ValueError(f"Name an ablation that {name} was scored under: {', '.join(held)}.")
        return str(chosen)
