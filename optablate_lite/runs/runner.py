"""Runs a job's stages, in a folder that can be resumed or in memory."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from tqdm import tqdm

from optablate_lite.engine.models import same_model
from optablate_lite.runs import files
from optablate_lite.runs.files import Manifest, Results, Run
from optablate_lite.runs.provenance import provenance
from optablate_lite.runs.units import Cost, Elsewhere, Output, SavedCheckpoint, Tensors, Unit

_UNITS, LOCK, _CHECKPOINT = "units", ".lock", ".checkpoint.safetensors"
_LONGEST = 150
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
# With the model, what fixes a run's numbers. The rest of the manifest only describes it.
_IDENTITY = ("job", "data", "seed", "budget", "options", "samples")


@dataclass
class Runner:
    folder: Path | None
    device: torch.device
    progress: bool
    elsewhere: Elsewhere | None = None
    costs: dict[str, dict[str, Cost]] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # for the manifest, of samples that the work chose

    def stage(self, stage: str, units: Mapping[str, Unit]) -> dict[str, Tensors]:
        """The outputs of independent units, computing only those that the folder lacks."""
        paths = {name: self._path(stage, name) for name in units}
        done = {
            name: Output.load(path, self.device) for name, path in paths.items() if path and path.exists()
        }
        hidden = not self.progress or not units
        with tqdm(desc=stage, total=len(units), initial=len(done), disable=hidden, bar_format=_BAR) as bar:

            def report(share: float) -> None:
                bar.update(min(len(done) + share, len(units)) - bar.n)

            def compute(name: str) -> Output:
                path = paths[name]
                checkpoint = SavedCheckpoint(path and path.with_suffix(_CHECKPOINT), self.device, report)
                return Output(units[name](checkpoint), checkpoint.cost())

            missing = {name: unit for name, unit in units.items() if name not in done}
            here = ((name, compute(name)) for name in missing)
            for name, output in self.elsewhere(missing) if self.elsewhere else here:
                done[name] = output
                if path := paths[name]:
                    output.save(path)
                    path.with_suffix(_CHECKPOINT).unlink(missing_ok=True)
                report(0)
        self.costs.setdefault(stage, {}).update({name: done[name].cost for name in units})
        return {name: done[name].tensors for name in units}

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
) -> Run:
    """Do whatever `out` still lacks of the job that `settings` describes, and return the finished run."""
    manifest = {"format_version": files.FORMAT_VERSION, "complete": False} | settings | provenance(device)
    manifest = json.loads(json.dumps(manifest))
    folder = None if out is None else Path(out)

    def finish() -> Run:
        runner = Runner(folder, device, progress, elsewhere)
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
    if differing:
        raise ValueError(
            f"{folder} holds a run with other settings ({', '.join(differing[:4])}). Nothing was changed; "
            "choose another folder."
        )
    return bool(found["complete"])


def _differences(name: str, found: object, wanted: object) -> Iterator[str]:
    if isinstance(found, dict) and isinstance(wanted, dict):
        for key in found | wanted:
            yield from _differences(f"{name}.{key}", found.get(key), wanted.get(key))
    elif found != wanted:
        yield name
