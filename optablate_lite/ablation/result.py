"""What `ablate` and `screen` return, and the same read back from their folders. Only hooks need torch."""

import re
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from optablate_lite.arguments import select
from optablate_lite.runs.result import Result, estimates_text
from optablate_lite.stats import Difference, paired_difference

if TYPE_CHECKING:
    from matplotlib.axes import Axes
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

    def losses(self, component: Any, method: str = "optimal") -> NDArray[np.float32]:
        """The gap on each test prompt, in the order of `task.test`."""
        return self._run.contents.arrays["losses"][self._key(component, method)].copy()

    def constant(self, component: Any, method: str = "optimal") -> NDArray[np.float32]:
        """`[slot, width]`: position p gets slot min(p, slots - 1). Slot 0 is the unablated value at BOS."""
        constant = self._run.contents.arrays["constants"].get(self._key(component, method))
        if constant is None:
            raise ValueError(f"The method {method!r} has no constant: its value depends on the prompt.")
        return constant.copy()

    def hooks(
        self,
        component: Any,
        method: str = "optimal",
        *,
        prompt: Any = None,
        spans: Mapping[str, str] | None = None,
    ) -> list[tuple[str, Callable[..., Any]]]:
        """Hooks that ablate `component`, for `model.run_with_hooks(tokens, fwd_hooks=...)`.

        Tokens must start with BOS, as those of `task.tokenize` do. Pad a batch on the right.

        Args:
            prompt: If the tokens will be this prompt and a continuation, `@last` stays at the prompt's end.
            spans: By name, the words of each span, for a prompt that is not one of the run's own.
        """
        from optablate_lite.ablation.hooks import AblationHooks

        return AblationHooks(self._run, self._binding, self._key(component, method), prompt, spans).hooks()

    def generate(
        self,
        component: Any,
        prompt: Any,
        method: str = "optimal",
        *,
        max_new_tokens: int = 20,
        spans: Mapping[str, str] | None = None,
    ) -> str:
        """The text with which the model continues `prompt`, greedily, while `component` is ablated.

        The prompt is a string or chat messages. The method "none" gives the full model's text.
        """
        from optablate_lite.ablation.hooks import generate

        if self._binding is None:
            raise ValueError("Generating needs the model. Give it to `load_run`.")
        hooks = [] if method == "none" else self.hooks(component, method, prompt=prompt, spans=spans)
        return generate(self._binding, hooks, prompt, max_new_tokens)

    def compare(self, a: Any, b: Any) -> Difference:
        """The gap of `a` minus that of `b`, with a 95% interval from their differences prompt by prompt.

        Each is a component, which means its optimal gap, or a pair such as `("a9.h9", "mean")`.
        """
        one, other = (self.losses(*each) if isinstance(each, tuple) else self.losses(each) for each in (a, b))
        return paired_difference(one, other)

    def wide(self, values: str = "gap") -> pd.DataFrame:
        """A row for each component and a column for each method, ready for `to_latex`.

        `values` is "gap", "stderr", or the name of a metric.
        """
        if values in ("gap", "stderr"):
            return _wide(self.table, values)
        metrics = self.tables.get("metrics", pd.DataFrame({"metric": []}))
        _require_held("values", values, {"gap", "stderr", *metrics.metric})
        return _wide(metrics[metrics.metric == values], "value")

    def plot(
        self, top: int = 20, *, ax: "Axes | None" = None, methods: str | Iterable[str] | None = None
    ) -> "Figure":
        """The `top` components' gaps under each method, or under those named, with 95% intervals.

        Given `ax`, it draws there, and returns that figure.
        """
        from optablate_lite.viz import plot_gaps

        table = self.table
        shown = select("method", methods, table.method.unique().tolist())
        return plot_gaps(table[table.method.isin(shown)], top, self._unit, ax)

    def __repr__(self) -> str:
        options = self.manifest["options"]
        model = self.manifest["model"]["name"]
        methods = ", ".join(options["methods"])
        return f"<AblationResult: {len(options['components'])} components of {model}, {methods}>"

    @property
    def _unit(self) -> str:
        loss = self.manifest["options"]["loss"]["name"]
        return "nats" if loss == "kl_divergence" else f"units of {loss}"

    def _key(self, component: Any, method: str) -> str:
        """The name of an ablation in the run's arrays, from names in any letter case."""
        options = self.manifest["options"]
        spellings = {"".join(name.lower().split()): name for name in options["components"]}
        component = "".join(str(component).lower().split())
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
        return "\n".join([*lines, *self._steering(), *self._metrics_lines(list(ranked[:_SUMMARIZED]))])

    def _steering(self) -> list[str]:
        """Name the components whose constant does better by the user's loss than the model itself does."""
        table = self.table
        steered = table[(table.method == "optimal") & (table.gap < 0)].component
        if self._unit == "nats" or steered.empty:
            return []
        return [
            f"The optimal gap is negative for {len(steered)} component(s) (first: {steered.iloc[0]}). That "
            "is steering: the constant\npushes the model towards what this loss rewards, so the gap does not "
            "measure importance.\nFit on KL, which is the default, and report this quantity as a metric."
        ]

    def _metrics_lines(self, components: list[str]) -> list[str]:
        metrics = self.tables.get("metrics")
        if metrics is None:
            return []
        lines = []
        for name, rows in metrics.groupby("metric", sort=False):
            written = _wide(rows.assign(text=estimates_text(rows, "value")), "text").loc[components]
            lines.append(f"\n{name} ± standard error (none is the full model):")
            lines.append(written.rename_axis(index=None, columns=None).to_string())
        return lines

    def _views(self) -> "tuple[dict[str, Figure], list[Frame]]":
        from optablate_lite.viz import head_explorer

        single = self.table[self.table.component.str.fullmatch(_HEAD_OR_MLP)]
        explorers = [head_explorer(single, self._unit)] if len(single) else []
        return {"The largest loss gaps, under each method.": self.plot()}, explorers

    def _engine_for(self, model: Any) -> "AnyEngine":
        from optablate_lite.engine.models import plain_engine

        if self.manifest["options"].get("plain_hooks"):
            return plain_engine(model, [])
        return super()._engine_for(model)


class ScreenResult(Result):
    """Estimates of many gaps at once, from `screen`.

    `table` has a row for each component and method: estimate, stderr, n, and too_large, which marks an
    estimate that is beyond the range of the expansion behind it.
    """

    _JOB = "screen"
    _TITLE = "Screen"
    _TABLE = "estimates"

    def top(self, k: int = 10, method: str | None = None) -> list[str]:
        """The names of the `k` components with the largest estimates, to give to `ablate`.

        They are ranked under `method`: by default `optimal` or, if the screen had none, its first method.
        """
        if not isinstance(k, Integral) or k < 1:
            raise ValueError(f"Ask for 1 or more components, and not {k!r}.")
        names = self._ranked(method).component[:k].tolist()
        if not self.manifest["options"].get("directions") and not self.manifest["options"].get(
            "dictionaries"
        ):
            return names
        from optablate_lite.ablation.manifest import with_members

        return with_members(self._run, names, self._binding.dictionaries if self._binding else ())

    def wide(self) -> pd.DataFrame:
        """The estimates, with a row for each component and a column for each method."""
        return _wide(self.table, "estimate")

    def plot(
        self, top: int = 20, *, ax: "Axes | None" = None, methods: str | Iterable[str] | None = None
    ) -> "Figure":
        """The `top` components' estimates under each method, or under those named, with 95% intervals."""
        from optablate_lite.viz import plot_gaps

        table = self.table
        shown = select("method", methods, table.method.unique().tolist())
        return plot_gaps(table[table.method.isin(shown)], top, ax=ax)

    def __repr__(self) -> str:
        model = self.manifest["model"]["name"]
        methods = ", ".join(self.manifest["options"]["methods"])
        return f"<ScreenResult: {self.table.component.nunique():,} components of {model}, {methods}>"

    def _ranked(self, method: str | None) -> pd.DataFrame:
        methods = self.manifest["options"]["methods"]
        method = method or ("optimal" if "optimal" in methods else methods[0])
        _require_held("method", method, set(methods))
        table = self.table
        return table[table.method == method].sort_values("estimate", ascending=False, kind="stable")

    def _findings(self) -> str:
        table = self.table
        ranked = self._ranked(None)
        shown = ranked.component[:_SUMMARIZED]
        rows = table[table.component.isin(shown)]
        marks = rows.too_large.map({True: " !", False: ""})
        written = _wide(rows.assign(text=estimates_text(rows, "estimate") + marks), "text").loc[shown]
        lines = [
            f"Estimated gap in nats ± standard error on {table.n[0]} test prompts, for the {len(shown)} of "
            f"{len(ranked):,} components\nwith the largest {ranked.method.iloc[0]} estimate:",
            written.rename_axis(index=None, columns=None).to_string(),
        ]
        if table.too_large.any():
            lines.append(
                f"{table.too_large.sum()} estimate(s) are too large for the expansion to hold (marked !), "
                "and may be off by ten times or more."
            )
        lines.append(f"To measure these gaps: ablate with the components {','.join(shown[:5])}")
        return "\n".join(lines)

    def _views(self) -> "tuple[dict[str, Figure], list[Frame]]":
        return {"The largest estimates of the loss gap, under each method.": self.plot()}, []


def _wide(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """Spread one column out by component and method, both in the table's order."""
    wide = table.pivot(index="component", columns="method", values=column)
    return wide.loc[table.component.unique(), table.method.unique()]


def _require_held(kind: str, name: str, held: set[str]) -> None:
    if name not in held:
        names = sorted(held)
        listed = names if len(names) <= _LISTED else [*names[:2], "…", names[-1]]
        raise ValueError(f"This run has no {kind} {name!r}. It has: {', '.join(listed)}.")
