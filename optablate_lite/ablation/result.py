"""What `ablate` returns, and the same thing read back from its folder. Only hooks need torch."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from optablate_lite.runs.result import Result, estimates_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from optablate_lite.engine.plain import AnyEngine
    from optablate_lite.viz import Frame

_SUMMARIZED = 10  # components
_LISTED = 12  # names, in a message
_HEAD_OR_MLP = re.compile(r"a\d+\.h\d+|m\d+")


class AblationResult(Result):
    """The loss gaps of one `ablate` run, and the replacements that gave them.

    `table` has a row for each component and method: gap, stderr, n and, for `optimal`, train_prompts,
    winner and converged.
    """

    _JOB = "ablate"
    _TITLE = "Ablations"
    _TABLE = "gaps"
    _HEADLINES = ("table1", "optimizers")
    _TYPES: ClassVar = {"train_prompts": "Int64", "winner": "string", "converged": "boolean"}

    def losses(self, component: str, method: str = "optimal") -> NDArray[np.float32]:
        """The gap on each test prompt, in the order of `task.test`."""
        return self._run.contents.arrays["losses"][self._key(component, method)].copy()

    def constant(self, component: str, method: str = "optimal") -> NDArray[np.float32]:
        """`[slot, width]`: position p gets slot min(p, slots - 1). Slot 0 is the unablated value at BOS."""
        constant = self._run.contents.arrays["constants"].get(self._key(component, method))
        if constant is None:
            raise ValueError(f"The method {method!r} has no constant: its value depends on the prompt.")
        return constant.copy()

    def hooks(self, component: str, method: str = "optimal") -> list[tuple[str, Callable[..., Any]]]:
        """Hooks that ablate `component`, for `model.run_with_hooks(tokens, fwd_hooks=...)`.

        Tokens must start with BOS, as those of `task.tokenize` do. Pad a batch on the right.
        """
        from optablate_lite.ablation.hooks import ablation_hooks

        key = self._key(component, method)
        constant = self._run.contents.arrays["constants"].get(key)
        return ablation_hooks(self.manifest, self._binding, key, constant)

    def plot(self, top: int = 20) -> "Figure":
        """The `top` components' gaps under each method, with 95% intervals."""
        from optablate_lite.viz import plot_gaps

        return plot_gaps(self.table, top, self._unit)

    def __repr__(self) -> str:
        options = self.manifest["options"]
        model = self.manifest["model"]["name"]
        methods = ", ".join(options["methods"])
        return f"<AblationResult: {len(options['components'])} components of {model}, {methods}>"

    @property
    def _unit(self) -> str:
        loss = self.manifest["options"]["loss"]["name"]
        return "nats" if loss == "kl_divergence" else f"units of {loss}"

    def _key(self, component: str, method: str) -> str:
        """The name of an ablation in the run's arrays, from names in any letter case."""
        options = self.manifest["options"]
        spellings = {name.lower(): name for name in options["components"]}
        component = "".join(component.lower().split())
        component = spellings.get(component, component)
        method = method.strip().lower()
        keys = [key.split("/") for key in self._run.contents.arrays["losses"]]
        _require_held("component", component, {held for held, _ in keys})
        _require_held("method", method, {held for _, held in keys})
        return f"{component}/{method}"

    def _findings(self) -> str:
        table = self.table
        methods = self.manifest["options"]["methods"]
        ranking = "optimal" if "optimal" in methods else methods[0]
        ranked = table[table.method == ranking].sort_values("gap", ascending=False).component
        written = table.assign(text=estimates_text(table, "gap"))
        wide = written.pivot(index="component", columns="method", values="text")
        heading = f"Loss gap in {self._unit} ± standard error on {table.n[0]} test prompts"
        if len(ranked) > _SUMMARIZED:
            heading += f", for the {_SUMMARIZED} of {len(ranked)} components with the largest {ranking} gap"
        shown = wide.loc[ranked[:_SUMMARIZED], methods].rename_axis(index=None, columns=None)
        lines = [f"{heading}:", shown.to_string()]
        winners = [f"{winner} {count}" for winner, count in table.winner.value_counts().items()]
        if winners:
            lines.append(f"Best on validation prompts: {', '.join(winners)}.")
        return "\n".join(lines)

    def _views(self) -> "tuple[dict[str, Figure], list[Frame]]":
        from optablate_lite.viz import head_explorer

        single = self.table[self.table.component.str.fullmatch(_HEAD_OR_MLP)]
        explorers = [head_explorer(single, self._unit)] if len(single) else []
        return {"The largest loss gaps, under each method.": self.plot()}, explorers

    def _engine_for(self, model: Any) -> "AnyEngine":
        from optablate_lite.ablation.hooks import targets_of
        from optablate_lite.engine.models import plain_engine

        if self.manifest["options"].get("plain_hooks"):
            return plain_engine(model, list(targets_of(self.manifest).values()))
        return super()._engine_for(model)


def _require_held(kind: str, name: str, held: set[str]) -> None:
    if name not in held:
        names = sorted(held)
        listed = names if len(names) <= _LISTED else [*names[:2], "…", names[-1]]
        raise ValueError(f"This run has no {kind} {name!r}. It has: {', '.join(listed)}.")
