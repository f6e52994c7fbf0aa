"""What `trace` returns, and the same thing read back from its folder. Nothing here needs torch."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from optablate_lite.runs.result import Result, convergence_marks, table_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from optablate_lite.viz import Frame

# The site, position, window and layer of a row of the table; or "nothing", "inert" or "everything".
Restored = tuple[str, str, int, int] | str


class TraceResult(Result):
    """How much of the answer's probability returns when each window of layers is restored.

    `table` has a row for each method, site, position, window and layer: aie, with its 95% interval from low
    to high, and under `oat` whether its vectors converged.
    """

    _JOB = "trace"
    _TITLE = "Causal tracing"
    _TABLE = "effects"
    _HEADLINES = ("sharpness",)

    def losses(self, restored: Restored = "nothing", method: str = "oat") -> NDArray[np.float32]:
        """max(0, p_clean − p) for each test fact. The method "mean" is the mean subject embedding.

        `restored` is a row's (site, position, window, layer), a control's name, or "nothing".
        """
        return self._array("losses", f"{method}/{window_name(restored)}")

    def vector(self, restored: Restored = "nothing") -> NDArray[np.float32]:
        """What stood in for each subject token's embedding under `oat`. "mean" is where training began."""
        return self._array("vectors", window_name(restored))

    def plot(self, window: int | None = None) -> "Figure":
        """The effect by layer, in a panel for each site and position. By default, of the first window."""
        from optablate_lite.viz import plot_effects

        table = self.table
        sizes = table.window.unique().tolist()
        if window is None:
            window = sizes[0]
        if window not in sizes:
            raise ValueError(f"This run has no window {window!r}. It has: {sizes}.")
        return plot_effects(table[table.window == window])

    def __repr__(self) -> str:
        options = self.manifest["options"]
        model = self.manifest["model"]["name"]
        methods = ", ".join(options["methods"])
        return f"<TraceResult: {len(options['panels'])} panel(s) of {model}, {methods}>"

    def _array(self, file: str, key: str) -> NDArray[np.float32]:
        arrays = self._run.contents.arrays[file]
        if key not in arrays:
            raise ValueError(
                f"This run has no {file} for {key}. Give a method that it ran, and the site, position, "
                "window and layer of a row of its table."
            )
        return arrays[key].copy()

    def _findings(self) -> str:
        table = self.table
        curve = ["site", "position", "window", "method"]
        peaks = table.loc[table.fillna({"aie": 0}).groupby(curve).aie.idxmax()]
        peaks = peaks.assign(
            method=peaks.method + pd.Series(convergence_marks(peaks), peaks.index),
            layer=peaks.layer.astype(str).where(peaks.aie.notna(), "none"),
        )
        counts = self.manifest["counts"]
        return (
            f"The model completes {counts['known']:,} of the {counts['tried']:,} facts tried "
            f"({self.manifest['samples']['given']:,} given):\n{counts['train']:,} for training, "
            f"{counts['validation']:,} for validation and {counts['test']:,} for testing.\n"
            "The layer with the largest average indirect effect in each panel, with a 95% interval:\n"
            + table_text(peaks[[*curve, "layer", "aie", "low", "high"]])
        )

    def _views(self) -> "tuple[dict[str, Figure], list[Frame]]":
        from optablate_lite.viz import effects_explorer

        sizes = self.table.window.unique()
        figures = {f"The effect of restoring a window of {size}.": self.plot(size) for size in sizes}
        return figures, [effects_explorer({self.manifest["model"]["name"]: self.table})]


def window_name(restored: Restored) -> str:
    """Return the name that a window has in a run's files, such as "attn-last-5-9"."""
    return restored if isinstance(restored, str) else "-".join(map(str, restored))
