"""What `elicit` returns. Nothing here needs torch."""

from typing import TYPE_CHECKING

from optablate_lite.api.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ElicitResult(Result):
    """How well each lens and layer classifies, after true and after false demonstrations.

    `table` has a row for each dataset, demos, lens and layer: accuracy, with its 95% interval from low to
    high.
    """

    _TABLE = "accuracy"

    def plot(self, dataset: str | None = None) -> "Figure":
        """Calibrated accuracy by layer. Of several data sets, by default their average."""
        from optablate_lite.viz import plot_accuracy

        table = self.table
        if (dataset := dataset or table.dataset.iloc[-1]) not in (held := list(table.dataset.unique())):
            raise ValueError(f"This run has no data set {dataset!r}. It has: {', '.join(held)}.")
        return plot_accuracy(table[table.dataset == dataset])

    def __repr__(self) -> str:
        return (
            f"<ElicitResult: {len(self.manifest['samples'])} data set(s), {self.manifest['model']['name']}>"
        )
