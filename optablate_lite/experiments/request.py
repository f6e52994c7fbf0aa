"""What `optablate reproduce` is asked for, and how an ordinary job becomes one of the book's experiments."""

import gc
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from optablate_lite.runs.folder import MANIFEST, read_manifest
from optablate_lite.runs.job import Job, Outcome, command_line
from optablate_lite.runs.reuse import Settings
from optablate_lite.runs.units import CHECKOUT

STORED = CHECKOUT / "data" / "results"
SAMPLES = CHECKOUT / "data" / "samples"


@dataclass(frozen=True)
class Request:
    """The arguments of `optablate reproduce`."""

    name: str
    model: str | None  # by default, the experiment's own
    device: str | None
    budget: str
    seed: int
    out: Path
    data_dir: Path | None
    scheduler: str | None = None

    def models(self, stored: list[str]) -> list[str]:
        """The models for an experiment that the paper runs on GPT-2 XL, and the book on those `stored`."""
        if self.model is not None:
            return [self.model]
        return {"paper": ["gpt2-xl"], "book": stored}.get(self.budget, ["gpt2"])

    def run(self, job: Job[Outcome], folder: str = "", data: Mapping[str, Any] | None = None) -> Outcome:
        """Run a job as this experiment, in a `folder` under `out`. `data` says where its data came from.

        A job holds no model. So if the caller holds none either, GPT-2 large's own 4 GB are freed first.
        """
        gc.collect()
        settings = as_experiment(job.settings, self.name, folder, data)
        return replace(job, settings=settings).run(self.out / folder, scheduler=self.scheduler)


def as_experiment(
    settings: Settings, name: str, folder: str = "", data: Mapping[str, Any] | None = None
) -> Settings:
    """Return a job's settings as those of the experiment `name`. Warns if the stored run had other data."""
    model = settings.model["name"]
    of_this_model = STORED / f"{name}-{Path(model).name}"  # a second model's run, as of Table 1
    stored = of_this_model if of_this_model.exists() else STORED / name / folder
    if (stored / MANIFEST).exists() and read_manifest(stored)["data"]["sha256"] != settings.data["sha256"]:
        warnings.warn(
            f"These prompts differ from those of the stored {name}, so the numbers will too.", stacklevel=2
        )
    flags = {"model": model, "budget": settings.budget["name"], "seed": settings.seed}
    return replace(
        settings,
        data={**settings.data, **(data or {})},
        options={**settings.options, "experiment": name},
        command=command_line(f"reproduce {name}", flags),
    )
