"""What the lens functions return. Only the lenses themselves need torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from optablate_lite.api.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor

    from optablate_lite.api.binding import Binding
    from optablate_lite.lenses.lens import Lens


@dataclass(frozen=True)
class LensResult(Result):
    """Lenses, and how well they do.

    `table` has a row for each lens and layer with its kl, stderr and n; or, from `lens_faithfulness`, a row
    for each lens, layer, intervention and metric with its value, low and high.
    """

    _binding: "Binding | None" = field(default=None, repr=False)

    @property
    def _main(self) -> str:
        return "kl" if "kl" in self._run.results.tables else "faithfulness"

    def lens(self, name: str = "oca") -> "Lens":
        """A function from a stream and its layer to the next token's log-probabilities.

        For example, `result.lens("oca")(cache["blocks.6.hook_resid_pre"], 6)`.
        """
        from optablate_lite.engine.torch_state import default_torch_state
        from optablate_lite.lenses.lens import LENSES, Lens

        engine = self._bound().engine
        with default_torch_state():
            weights = {key: x.to(engine.device) for key, x in self._weights(engine.weights.rms).items()}
        if name not in (held := [each for each in LENSES if Lens(each, engine, weights).layers]):
            raise ValueError(f"This run has no lens {name!r}. It has: {', '.join(held)}.")
        return Lens(name, engine, weights)

    def losses(self, lens: str, layer: int) -> NDArray[np.float32]:
        """KL(model ‖ lens) on each test window."""
        if (key := f"{lens}/{layer}") not in (losses := self._run.results.arrays.get("losses", {})):
            raise ValueError(f"This run did not score the lens {lens!r} at layer {layer!r}.")
        return losses[key].copy()

    def responses(self) -> pd.DataFrame:
        """What faithfulness is computed from: a row for each direction or, under resampling, each window.

        The columns are lens, layer, intervention, the mean KL model_shift and lens_shift, and their cosine.
        """
        if "responses" not in (arrays := self._run.results.arrays):
            raise ValueError("This run made no interventions. `lens_faithfulness` does.")
        rows = [(*key.split("/"), *row) for key, x in arrays["responses"].items() for row in x.T.tolist()]
        columns = ["lens", "layer", "intervention", "model_shift", "lens_shift", "cosine"]
        return pd.DataFrame(rows, columns=columns).astype({"layer": int})

    def export_tuned_lens(self, folder: str | Path) -> None:
        """Write the tuned lens to a new folder, as the tuned-lens package stores one.

        The folder records the model's weights and revision, so the lens is refused on any other checkpoint.
        """
        from optablate_lite.formats.tuned_lens import write_tuned_lens

        lens = self.lens("tuned")
        if len(lens.layers) < lens._engine.n_layers:
            raise ValueError(f"That format holds every layer, and this run fitted only {lens.layers}.")
        layers = [lens._weights[f"tuned/{layer}"].cpu() for layer in lens.layers]
        write_tuned_lens(Path(folder), self._bound().model, lens._engine, layers)

    def plot(self) -> "Figure":
        """The main table by layer, with 95% intervals."""
        from optablate_lite.viz import plot_faithfulness, plot_lenses

        return (plot_lenses if self._main == "kl" else plot_faithfulness)(self.table)

    def __repr__(self) -> str:
        return f"<LensResult: {', '.join(self.table.lens.unique())} of {self.manifest['model']['name']}>"

    def _bound(self) -> "Binding":
        if self._binding is None:
            raise ValueError("A lens needs the model. Give it to `load_run`.")
        return self._binding

    def _weights(self, rms: bool) -> "dict[str, Tensor]":
        import torch

        weights = {
            key: torch.tensor(x).float() for key, x in self._run.results.arrays.get("lenses", {}).items()
        }
        for key, x in weights.items():
            # It was fitted on centred streams. This way it gives the same on any other.
            if key.startswith("tuned") and not rms:
                x[:-1] -= x[:-1].mean(0)
        return weights
