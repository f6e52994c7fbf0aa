"""What `ablate` returns, and the same thing read back from its folder. Only hooks need torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from optablate_lite.api.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from optablate_lite.api.binding import Binding


@dataclass(frozen=True)
class AblationResult(Result):
    """The loss gaps of one `ablate` run, and the replacements that gave them.

    `table` has a row for each component and method: gap, stderr, n and, for `optimal`, train_prompts,
    winner and converged.
    """

    _binding: "Binding | None" = field(default=None, repr=False)
    _TABLE = "gaps"
    _TYPES: ClassVar = {"train_prompts": "Int64", "winner": "string", "converged": "boolean"}

    def losses(self, component: str, method: str = "optimal") -> NDArray[np.float32]:
        """The gap on each test prompt, in the order of `task.test`."""
        return self._run.results.arrays["losses"][self._key(component, method)].copy()

    def constant(self, component: str, method: str = "optimal") -> NDArray[np.float32]:
        """`[row, width]`: position p gets row min(p, rows - 1). Row 0 is the unablated value at BOS."""
        if (key := self._key(component, method)) not in self._run.results.arrays["constants"]:
            raise ValueError(f"The method {method!r} has no constant: its value depends on the prompt.")
        return self._run.results.arrays["constants"][key].copy()

    def hooks(self, component: str, method: str = "optimal") -> list[tuple[str, Callable[..., Any]]]:
        """Hooks that ablate `component`, for `model.run_with_hooks(tokens, fwd_hooks=...)`.

        Tokens must start with BOS, as those of `task.tokenize` do. Pad a batch on the right.
        """
        from optablate_lite.api.binding import Binding

        key = self._key(component, method)
        return (self._binding or Binding(self._run.manifest)).hooks(
            key, self._run.results.arrays["constants"].get(key)
        )

    def plot(self, top: int = 20) -> "Figure":
        """The `top` components' gaps under each method, with 95% intervals."""
        from optablate_lite.viz import plot_gaps

        return plot_gaps(self.table, top, self._unit)

    @property
    def _unit(self) -> str:
        loss = self.manifest["options"]["loss"]["name"]
        return "nats" if loss == "kl_divergence" else f"units of {loss}"

    def __repr__(self) -> str:
        options, model = self.manifest["options"], self.manifest["model"]["name"]
        methods = ", ".join(options["methods"])
        return f"<AblationResult: {len(options['components'])} components of {model}, {methods}>"

    def _key(self, component: str, method: str) -> str:
        spelled = {name.lower(): name for name in self.manifest["options"]["components"]}
        tidy = "".join(component.lower().split())
        names = spelled.get(tidy, tidy), method.strip().lower()
        keys = [key.split("/") for key in self._run.results.arrays["losses"]]
        for index, kind in enumerate(("component", "method")):
            if names[index] not in (held := sorted({key[index] for key in keys})):
                listed = ", ".join(held if len(held) <= 12 else [*held[:2], "…", held[-1]])
                raise ValueError(f"This run has no {kind} {names[index]!r}. It has: {listed}.")
        return "/".join(names)
