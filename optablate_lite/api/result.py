"""What every job's result has. Nothing here needs torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd

from optablate_lite.runs.files import Run


@dataclass(frozen=True, repr=False)
class Result:
    _run: Run = field(repr=False)
    _TABLE: ClassVar[str]
    _TYPES: ClassVar[dict[str, str]] = {"converged": "boolean"}  # of the columns that may have empty cells

    @property
    def _main(self) -> str:
        return self._TABLE

    @property
    def table(self) -> pd.DataFrame:
        """The run's main table."""
        table = self._run.results.tables[self._main]
        return table.astype({column: kind for column, kind in self._TYPES.items() if column in table})

    @property
    def tables(self) -> Mapping[str, pd.DataFrame]:
        """Every table of the run by its file's name, without `.csv`."""
        tables = self._run.results.tables
        return {name: table.copy() for name, table in tables.items()} | {self._main: self.table}

    @property
    def manifest(self) -> Mapping[str, Any]:
        """The run's settings, and where and how long it ran."""
        return self._run.manifest
