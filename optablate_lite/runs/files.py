"""The files of a run folder. Nothing here needs torch."""

import hashlib
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors.numpy
from numpy.typing import NDArray

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
PARTIAL = ".partial"

Manifest = dict[str, Any]
Arrays = dict[str, NDArray[Any]]  # in fp32, but for lenses' weights


@dataclass(frozen=True)
class Results:
    """Each table is `NAME.csv`, each set of arrays `NAME.safetensors`, and each document `NAME.json`."""

    tables: dict[str, pd.DataFrame]
    arrays: dict[str, Arrays]
    documents: dict[str, Any] = field(default_factory=dict)

    def files(self) -> dict[str, bytes]:
        return (
            {f"{k}.csv": v.to_csv(index=False, lineterminator="\n").encode() for k, v in self.tables.items()}
            | {f"{k}.safetensors": safetensors.numpy.save(v) for k, v in self.arrays.items()}
            | {
                f"{k}.json": json.dumps(v, allow_nan=False).encode() + b"\n"
                for k, v in self.documents.items()
            }
        )


@dataclass(frozen=True)
class Run:
    """A finished run."""

    manifest: Manifest
    results: Results


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A place to write `path`'s content. After any failure, `path` is either as it was or complete."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with atomically(path) as partial:
        partial.write_bytes(content)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=2).encode() + b"\n")


def read_manifest(folder: Path) -> Manifest:
    try:
        manifest: Manifest = json.loads((folder / MANIFEST).read_bytes())
        newer = manifest["format_version"] > FORMAT_VERSION
        manifest["job"], manifest["complete"], manifest["model"]["log_probs"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{folder} is not a run folder: it has no {MANIFEST} written by optablate."
        ) from error
    if newer:
        raise ValueError(f"{folder} was written by a newer optablate-lite. Upgrade to open it.")
    return manifest


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write_run(folder: Path, run: Run) -> None:
    """The manifest goes last, since it is what marks the run as complete."""
    checksums = {}
    for name, content in run.results.files().items():
        (folder / name).parent.mkdir(exist_ok=True)
        write_atomically(folder / name, content)
        checksums[name] = checksum(content)
    write_manifest(folder, run.manifest | {"checksums": checksums})


def read_run(folder: Path) -> Run:
    manifest = read_manifest(folder)
    if not manifest["complete"]:
        raise ValueError(f"The run in {folder} has not finished. Repeat its command to resume it.")
    results = Results({}, {})
    for name in manifest["files"]:
        path = folder / name
        key = name.removesuffix(path.suffix)
        try:
            content = _read_checked(folder, name, manifest)
            if path.suffix == ".csv":
                results.tables[key] = pd.read_csv(io.BytesIO(content))
            elif path.suffix == ".json":
                results.documents[key] = json.loads(content)
            else:
                results.arrays[key] = safetensors.numpy.load(content)
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise ValueError(
                f"{path} is missing or damaged ({error}). Put the original back, or delete the folder and "
                "run the job again."
            ) from error
    return Run(manifest, results)


def _read_checked(folder: Path, name: str, manifest: Manifest) -> bytes:
    """A file's content, unless it has changed. Where the manifest has no checksums, a cut row still shows."""
    content = (folder / name).read_bytes()
    expected = manifest.get("checksums", {}).get(name)
    if expected is not None and checksum(content) != expected:
        raise ValueError("it has changed since the run wrote it, perhaps by being saved from a spreadsheet")
    if name.endswith(".csv") and not content.endswith(b"\n"):
        raise ValueError("its last row is cut short")
    return content
