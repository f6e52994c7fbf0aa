"""What `trace` returns. Nothing here needs torch."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from optablate_lite.api.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A row's site, position, window and layer; or "nothing", "inert" or "everything".
Restored = tuple[str, str, int, int] | str


class TraceResult(Result):
    """How much of the answer's probability returns when each window of layers is restored.

    `table` has a row for each method, site, position, window and layer: aie, with its 95% interval from low
    to high, and under `oat` whether its vectors converged.
    """

    _TABLE = "effects"

    def losses(self, restored: Restored = "nothing", method: str = "oat") -> NDArray[np.float32]:
        """max(0, p_clean − p) for each test fact. The method "mean" is the mean subject embedding.

        `restored` is a row's (site, position, window, layer), a control's name, or "nothing".
        """
        return self._array("losses", f"{method}/", restored)

    def vector(self, restored: Restored = "nothing") -> NDArray[np.float32]:
        """What stood in for each subject token's embedding under `oat`. "mean" is where training began."""
        return self._array("vectors", "", restored)

    def plot(self, window: int | None = None) -> "Figure":
        """The effect by layer, in a panel for each site and position. By default, of the first window."""
        from optablate_lite.viz import plot_effects

        table = self.table
        if (window := table.window[0] if window is None else window) not in set(table.window):
            raise ValueError(f"This run has no window {window!r}. It has: {table.window.unique().tolist()}.")
        return plot_effects(table[table.window == window])

    def __repr__(self) -> str:
        options, model = self.manifest["options"], self.manifest["model"]["name"]
        return f"<TraceResult: {len(options['panels'])} panel(s) of {model}, {', '.join(options['methods'])}>"

    def _array(self, file: str, prefix: str, restored: Restored) -> NDArray[np.float32]:
        key = prefix + (restored if isinstance(restored, str) else "-".join(map(str, restored)))
        if key not in (arrays := self._run.results.arrays[file]):
            raise ValueError(
                f"This run has no {file} for {key}. Give a method that it ran, and the site, position, "
                "window and layer of a row of its table."
            )
        return arrays[key].copy()
