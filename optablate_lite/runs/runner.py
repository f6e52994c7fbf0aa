"""Runs a job's stages, in a folder that can be resumed or in memory."""

import hashlib
import json
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from tqdm import tqdm

from optablate_lite.engine.models import same_model
from optablate_lite.runs import files
from optablate_lite.runs.files import Manifest, Results, Run
from optablate_lite.runs.provenance import provenance
from optablate_lite.runs.timetable import Timetable, in_words
from optablate_lite.runs.units import Cost, Elsewhere, Output, SavedCheckpoint, Tensors, Unit, run_unit

_UNITS, LOCK, _CHECKPOINT = "units", ".lock", ".checkpoint.safetensors"
_LONGEST = 150
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
# With the model, what fixes a run's numbers. The rest of the manifest only describes it.
_IDENTITY = ("job", "data", "seed", "budget", "options", "samples")
_ROUNDING = 2e-3  # by which another machine may change the numbers of a signature, as a share of the largest
_LONG_JOB = 60  # seconds


@dataclass
class Runner:
    folder: Path | None
    device: torch.device
    progress: bool
    elsewhere: Elsewhere | None = None
    timetable: Timetable = field(default_factory=lambda: Timetable({}, speed=1))
    costs: dict[str, dict[str, Cost]] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # for the manifest, of samples that the work chose

    def stage(self, stage: str, units: Mapping[str, Unit]) -> dict[str, Tensors]:
        """The outputs of independent units, computing only those that the folder lacks."""
        paths = {name: self._path(stage, name) for name in units}
        done = {name: output for name, path in paths.items() if (output := Output.load(path, self.device))}
        self.timetable.finished(stage, len(done))
        hidden = not self.progress or not units
        with tqdm(desc=stage, total=len(units), initial=len(done), disable=hidden, bar_format=_BAR) as bar:

            def report(share: float) -> None:
                bar.update(min(len(done) + share, len(units)) - bar.n)

            def timed(name: str) -> Unit:
                return partial(run_unit, units[name], self.timetable.allowance(stage))

            def compute(name: str) -> Output:
                path = paths[name]
                checkpoint = SavedCheckpoint(path and path.with_suffix(_CHECKPOINT), self.device, report)
                return Output(timed(name)(checkpoint), checkpoint.cost())

            missing = {name: timed(name) for name in units if name not in done}
            here = ((name, compute(name)) for name in missing)
            for name, output in self.elsewhere(missing) if self.elsewhere else here:
                done[name] = output
                self.timetable.finished(stage)
                if path := paths[name]:
                    output.save(path)
                    path.with_suffix(_CHECKPOINT).unlink(missing_ok=True)
                report(0)
        self.costs.setdefault(stage, {}).update({name: done[name].cost for name in units})
        return {name: done[name].tensors for name in units}

    def announce(self) -> None:
        """Say how long a long job should take, and warn if it cannot keep to its time limit."""
        if self.elsewhere:  # the workers' speed is not known
            return
        timetable = self.timetable
        if timetable.spare_seconds() < 0:
            warnings.warn(
                "The time limit leaves no time to fit anything: the rest of the job takes about "
                f"{in_words(timetable.fixed_seconds())}. Allow more seconds, or fewer test prompts.",
                stacklevel=2,
            )
        if self.progress and (seconds := timetable.expected_seconds()) > _LONG_JOB:
            kept = "" if self.folder else " Give `out=` to keep its work if it is interrupted."
            print(
                f"From start to end, this job should take about {in_words(seconds)}.{kept}", file=sys.stderr
            )

    def spent(self) -> dict[str, Any]:
        """The manifest's record of compute time, and of the commits that did the work."""
        stages = {
            stage: total_cost(list(map(asdict, costs.values())))
            for stage, costs in self.costs.items()
            if costs
        }
        commits = (cost.git_commit for costs in self.costs.values() for cost in costs.values())
        totals = total_cost(list(stages.values()))
        return totals | {"stages": stages, "git_commits": list(dict.fromkeys(filter(None, commits)))}

    def _path(self, stage: str, name: str) -> Path | None:
        if len(name) > _LONGEST:  # of a large set of components, which no file system would take
            name = hashlib.sha256(name.encode()).hexdigest()
        return self.folder and self.folder / _UNITS / f"{stage}.{name}.safetensors"


def total_cost(costs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {key: round(sum(cost[key] for cost in costs), 1) for key in ("seconds", "cpu_seconds")}


def run_job(
    settings: Manifest,
    work: Callable[[Runner], Results],
    out: str | Path | None,
    device: torch.device,
    progress: bool,
    elsewhere: Elsewhere | None = None,
    timetable: Timetable | None = None,
) -> Run:
    """Do whatever `out` still lacks of the job that `settings` describes, and return the finished run."""
    manifest = {"format_version": files.FORMAT_VERSION, "complete": False} | settings | provenance(device)
    manifest = json.loads(json.dumps(manifest))
    folder = None if out is None else Path(out)

    def finish() -> Run:
        runner = Runner(folder, device, progress, elsewhere, timetable or Timetable({}, speed=1))
        runner.announce()
        results = work(runner)
        done = {"complete": True, "compute": runner.spent(), "files": list(results.files())}
        return Run(manifest | ({"counts": runner.counts} if runner.counts else {}) | done, results)

    if folder is None:
        return finish()
    with claimed(folder, manifest):
        if not is_complete(folder, manifest):
            files.write_manifest(folder, manifest)
            (folder / _UNITS).mkdir(exist_ok=True)
            files.write_run(folder, finish())
        shutil.rmtree(folder / _UNITS, ignore_errors=True)
    (folder / LOCK).unlink(missing_ok=True)
    return files.read_run(folder)


@contextmanager
def claimed(folder: Path, manifest: Manifest, wait: float = 0) -> Iterator[None]:
    is_complete(folder, manifest)  # refuses before a lock file is left in someone else's folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / LOCK).acquire(timeout=wait)
    except Timeout as error:
        raise ValueError(f"Another process is writing to {folder}.") from error
    except OSError as error:
        raise ValueError(f"Cannot write to {folder}: {error.strerror}.") from error
    with lock:
        yield


def is_complete(folder: Path, manifest: Manifest) -> bool:
    """Whether `folder` holds this run, finished. Refuses a folder that holds anything but this run."""
    if folder.is_file():
        raise ValueError(f"{folder} is a file. Choose a new or empty folder.")
    held = sorted({path.name for path in folder.glob("*")} - {LOCK, files.MANIFEST + files.PARTIAL})
    if not held:
        return False
    if files.MANIFEST not in held:
        raise ValueError(f"{folder} holds other files, such as {held[0]}. Choose a new or empty folder.")
    found = files.read_manifest(folder)
    differing = [name for key in _IDENTITY for name in _differences(key, found.get(key), manifest[key])]
    if not same_model(found["model"], manifest["model"]):
        differing.insert(0, "model")
    elif not differing:
        differing = _changed_signatures(found, manifest)
    if differing:
        raise ValueError(
            f"{folder} holds a run with other settings ({', '.join(differing[:4])}). Nothing was changed; "
            "choose another folder."
        )
    return bool(found["complete"])


def _changed_signatures(found: Manifest, wanted: Manifest) -> list[str]:
    """Which of the model and the loss give other numbers on the job's own prompts than they did."""
    changed = []
    for name, saved in found.get("signatures", {}).items():
        now = wanted.get("signatures", {}).get(name, [])
        tolerance = _ROUNDING * max(map(abs, saved))
        if len(now) != len(saved) or any(abs(a - b) > tolerance for a, b in zip(saved, now, strict=True)):
            changed.append(name)
    return changed


def _differences(name: str, found: object, wanted: object) -> Iterator[str]:
    if isinstance(found, dict) and isinstance(wanted, dict):
        for key in found | wanted:
            yield from _differences(f"{name}.{key}", found.get(key), wanted.get(key))
    elif found != wanted:
        yield name
