"""The files of a run folder. Nothing here needs torch."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
from numpy.typing import NDArray

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
PARTIAL = ".partial"

Manifest = dict[str, Any]
Arrays = dict[str, NDArray[np.float32]]


@dataclass(frozen=True)
class Run:
    """A finished run. Each table is `NAME.csv`, and each set of arrays `NAME.safetensors`."""

    manifest: Manifest
    tables: Mapping[str, pd.DataFrame]
    arrays: Mapping[str, Arrays]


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


def write_run(folder: Path, run: Run) -> None:
    """The manifest goes last, since it is what marks the run as complete."""
    for name, table in run.tables.items():
        write_atomically(folder / f"{name}.csv", table.to_csv(index=False, lineterminator="\n").encode())
    for name, arrays in run.arrays.items():
        write_atomically(folder / f"{name}.safetensors", safetensors.numpy.save(arrays))
    write_manifest(folder, run.manifest)


def read_run(folder: Path) -> Run:
    manifest = read_manifest(folder)
    if not manifest["complete"]:
        raise ValueError(f"The run in {folder} has not finished. Repeat its command to resume it.")
    tables, arrays = {}, {}
    for name in manifest["files"]:
        path = folder / name
        try:
            if path.suffix == ".csv":
                tables[path.stem] = pd.read_csv(path)
            else:
                arrays[path.stem] = safetensors.numpy.load_file(path)
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise ValueError(f"{path} is missing or damaged ({error}).") from error
    return Run(manifest, tables, arrays)
