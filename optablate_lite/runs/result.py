"""What every job's result has: its tables, a summary in text, and a report. Nothing here needs torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from optablate_lite.runs.folder import Run, write_atomically
from optablate_lite.stats import unconverged

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from optablate_lite.engine.plain import AnyEngine
    from optablate_lite.runs.binding import Binding
    from optablate_lite.viz import Frame

REPORT = "report.html"


@dataclass(frozen=True, repr=False)
class Result:
    """A finished run. Each kind of job has a subclass, which sets the names in capitals."""

    _run: Run = field(repr=False)
    _binding: "Binding | None" = field(default=None, repr=False)  # the run's model, if it is at hand

    _JOB: ClassVar[str]  # the kind of job, as a manifest names it
    _TITLE: ClassVar[str]  # of its report
    _TABLE: ClassVar[str]  # its main table
    _HEADLINES: ClassVar[tuple[str, ...]] = ()  # tables that experiments add, and a summary shows whole
    _TYPES: ClassVar[dict[str, str]] = {"converged": "boolean"}  # of the columns that may have empty cells

    @property
    def table(self) -> pd.DataFrame:
        """The run's main table."""
        table = self._run.contents.tables[self._main_table]
        return table.astype({column: kind for column, kind in self._TYPES.items() if column in table})

    @property
    def tables(self) -> Mapping[str, pd.DataFrame]:
        """Every table of the run by its file's name, without `.csv`."""
        tables = self._run.contents.tables
        return {name: table.copy() for name, table in tables.items()} | {self._main_table: self.table}

    @property
    def manifest(self) -> Mapping[str, Any]:
        """The run's settings, and where and how long it ran."""
        return self._run.manifest

    def summary(self) -> str:
        """The run in a few lines of text, as its command prints it."""
        headlines = [table_text(table) for name, table in self.tables.items() if name in self._HEADLINES]
        parts = [self._findings(), *headlines, _convergence(self.table)]
        return "\n\n".join(part for part in parts if part)

    @property
    def _main_table(self) -> str:
        return self._TABLE

    def _findings(self) -> str:
        """The part of the summary that is particular to this kind of job."""
        raise NotImplementedError

    def _views(self) -> "tuple[dict[str, Figure], list[Frame]]":
        """The report's figures, by their captions, and its explorers."""
        raise NotImplementedError

    def _engine_for(self, model: Any) -> "AnyEngine":
        """Build an engine of the kind that made the run."""
        from optablate_lite.engine.models import checked_engine

        return checked_engine(model)

    def _write_report(self, folder: Path) -> None:
        from optablate_lite.viz import report_page

        manifest = self._run.manifest
        page = report_page(
            f"{self._TITLE} of {manifest['model']['name']}",
            manifest["command"],
            self.summary(),
            *self._views(),
            [name for name in manifest["files"] if name.endswith(".csv")],
            json.dumps(manifest, indent=2, ensure_ascii=False),
        )
        write_atomically(folder / REPORT, page.encode())


def table_text(table: pd.DataFrame) -> str:
    """Write a table for a summary."""
    return table.to_string(index=False, float_format="{:.3g}".format, na_rep="undefined")


def convergence_marks(table: pd.DataFrame) -> list[str]:
    """A star for each row whose fit has not converged, and nothing for the others."""
    return ["*" if short else "" for short in unconverged(table)]


def estimates_text(table: pd.DataFrame, column: str) -> list[str]:
    """Write each row's value with its standard error, if it has one, and its convergence mark."""
    rows = zip(table[column], table.stderr, convergence_marks(table), strict=True)
    return [f"{value:.3g} ± {error:.1g}".removesuffix(" ± nan") + mark for value, error, mark in rows]


def _convergence(table: pd.DataFrame) -> str:
    """Say whether the fitted rows converged, or nothing if there are none."""
    fitted = table.converged.count() if "converged" in table else 0
    if not fitted:
        return ""
    short = unconverged(table).sum()
    if not short:
        return f"All {fitted} fitted result(s) converged."
    return (
        f"{short} of {fitted} fitted result(s) had not converged when the budget ran out (marked *).\n"
        "They may change with more steps. Use the budget auto with no time limit, or ask for more steps."
    )
