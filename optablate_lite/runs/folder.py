"""The files of a run folder. Nothing here needs torch."""

import hashlib
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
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
class Contents:
    """What a job found. A table is `NAME.csv`, arrays are `NAME.safetensors`, and a document `NAME.json`."""

    tables: dict[str, pd.DataFrame]
    arrays: dict[str, Arrays]
    documents: dict[str, Any] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # of samples that the work chose, for the manifest

    def files(self) -> dict[str, bytes]:
        """Each file's name and bytes."""
        files = {}
        for name, table in self.tables.items():
            files[f"{name}.csv"] = table.to_csv(index=False, lineterminator="\n").encode()
        for name, arrays in self.arrays.items():
            files[f"{name}.safetensors"] = safetensors.numpy.save(arrays)
        for name, document in self.documents.items():
            files[f"{name}.json"] = json.dumps(document, allow_nan=False).encode() + b"\n"
        return files

    def with_tables(self, **tables: pd.DataFrame) -> "Contents":
        """The same contents, with more tables."""
        return replace(self, tables=self.tables | tables)


@dataclass(frozen=True)
class Run:
    """A finished run."""

    manifest: Manifest
    contents: Contents


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Give a place to write `path`'s content. After any failure, `path` is either as it was or complete."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Write a whole file, or leave it as it was."""
    with atomically(path) as partial:
        partial.write_bytes(content)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write the folder's `manifest.json`."""
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=2).encode() + b"\n")


def read_manifest(folder: Path) -> Manifest:
    """Read the manifest of a run, finished or not, and refuse a folder that is not one of ours."""
    try:
        manifest: Manifest = json.loads((folder / MANIFEST).read_bytes())
        newer = manifest["format_version"] > FORMAT_VERSION
        # Another program's manifest would lack one of these.
        manifest["job"], manifest["complete"], manifest["model"]["log_probs"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{folder} is not a run folder: it has no {MANIFEST} written by optablate."
        ) from error
    if newer:
        raise ValueError(f"{folder} was written by a newer optablate-lite. Upgrade to open it.")
    return manifest


def checksum(content: bytes) -> str:
    """The hash by which a manifest knows that a file is as it was written."""
    return hashlib.sha256(content).hexdigest()


def write_run(folder: Path, run: Run) -> None:
    """Write a finished run. The manifest goes last, since it is what marks the run as complete."""
    checksums = {}
    for name, content in run.contents.files().items():
        (folder / name).parent.mkdir(exist_ok=True)
        write_atomically(folder / name, content)
        checksums[name] = checksum(content)
    write_manifest(folder, run.manifest | {"checksums": checksums})


def read_run(folder: Path) -> Run:
    """Read a finished run, and refuse one whose files have changed."""
    manifest = read_manifest(folder)
    if not manifest["complete"]:
        raise ValueError(f"The run in {folder} has not finished. Repeat its command to resume it.")
    contents = Contents({}, {})
    for name in manifest["files"]:
        path = folder / name
        key = name.removesuffix(path.suffix)
        try:
            content = _read_checked(folder, name, manifest)
            if path.suffix == ".csv":
                contents.tables[key] = pd.read_csv(io.BytesIO(content))
            elif path.suffix == ".json":
                contents.documents[key] = json.loads(content)
            else:
                contents.arrays[key] = safetensors.numpy.load(content)
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise ValueError(
                f"{path} is missing or damaged ({error}). Put the original back, or delete the folder and "
                "run the job again."
            ) from error
    return Run(manifest, contents)


def _read_checked(folder: Path, name: str, manifest: Manifest) -> bytes:
    """A file's content, unless it has changed. Where the manifest has no checksums, a cut row still shows."""
    content = (folder / name).read_bytes()
    expected = manifest.get("checksums", {}).get(name)
    if expected is not None and checksum(content) != expected:
        raise ValueError("it has changed since the run wrote it, perhaps by being saved from a spreadsheet")
    if name.endswith(".csv") and not content.endswith(b"\n"):
        raise ValueError("its last row is cut short")
    return content
