import errno
import json
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from filelock import FileLock

import optablate_lite as oa
from optablate_lite.runs import job, units
from optablate_lite.runs.folder import Contents, read_manifest, read_run
from optablate_lite.runs.reuse import Settings
from optablate_lite.runs.runner import Runner

CPU = torch.device("cpu")
SETTINGS = Settings("squares", {"fingerprint": "0", "log_probs": []}, {}, 0, {}, {}, {})
RESULTS = ["gaps.csv", "curves.csv", "constants.safetensors", "losses.safetensors"]


def contents(folder, names=None):
    return {name: (folder / name).read_bytes() for name in names or [path.name for path in folder.iterdir()]}


def squares(out, computed, **changes):
    def unit(number):
        computed.append(number)
        return {"x": torch.tensor([float(number**2)])}

    def work(runner):
        found = runner.stage(
            "square", dict[str, torch.Tensor], {str(n): lambda _, n=n: unit(n) for n in range(4)}
        )
        return Contents({}, {"squares": {name: tensors["x"].numpy() for name, tensors in found.items()}})

    run = job.run_in_folder(replace(SETTINGS, **changes), work, Runner(Path(out), CPU))
    return [float(run.contents.arrays["squares"][str(n)][0]) for n in range(4)]


@pytest.mark.parametrize("optimizer", ["fast", "adam"])
def test_a_run_interrupted_again_and_again_ends_byte_for_byte_as_an_unbroken_one(
    model, task, small_budget, tmp_path, monkeypatch, optimizer
):
    def run(name):
        oa.ablate(model, task, "a0.h1,m1", optimizer=optimizer, budget=small_budget, out=tmp_path / name)

    def interrupt(self, share, reached=units.SavedCheckpoint.reached):
        reached(self, share)
        raise KeyboardInterrupt

    run("unbroken")
    monkeypatch.setattr(units, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(units.SavedCheckpoint, "reached", interrupt)
    for _ in range({"fast": 3 + 2 * 4, "adam": 2 * 6}[optimizer]):  # once after each chunk and each step
        with pytest.raises(KeyboardInterrupt):
            run("broken")
        with pytest.raises(ValueError, match="has not finished"):
            oa.load_run(tmp_path / "broken")
    run("broken")
    assert contents(tmp_path / "broken", RESULTS) == contents(tmp_path / "unbroken", RESULTS)


def test_a_kill_in_the_middle_of_a_write_loses_only_that_unit(tmp_path):
    code = f"""
import os, runpy, safetensors.torch

def save(tensors, path, metadata, save=safetensors.torch.save_file):
    save(tensors, path, metadata)
    if tensors["x"] == 4:
        os.truncate(path, 20)
        os.kill(os.getpid(), 9)

safetensors.torch.save_file = save
runpy.run_path({__file__!r})["squares"]({str(tmp_path)!r}, [])
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -signal.SIGKILL
    computed = []
    assert squares(tmp_path, computed) == [0, 1, 4, 9]
    assert computed == [2, 3]
    assert sorted(contents(tmp_path)) == ["manifest.json", "squares.safetensors"]


def test_a_full_disk_keeps_the_finished_units(tmp_path, monkeypatch):
    def save(tensors, path, metadata, save=safetensors.torch.save_file):
        save(tensors, path, metadata)
        if tensors["x"] == 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(safetensors.torch, "save_file", save)
        with pytest.raises(OSError, match="No space"):
            squares(tmp_path, [])
    assert list(contents(tmp_path / "units")) == ["square.0.safetensors"]
    computed = []
    assert squares(tmp_path, computed) == [0, 1, 4, 9]
    assert computed == [1, 2, 3]


def test_a_finished_run_is_neither_computed_again_nor_overwritten(tmp_path):
    squares(tmp_path, [])
    before = contents(tmp_path)
    computed = []
    assert squares(tmp_path, computed) == [0, 1, 4, 9]
    with pytest.raises(ValueError, match=r"other settings \(seed\)"):
        squares(tmp_path, computed, seed=1)
    assert (computed, contents(tmp_path)) == ([], before)


@pytest.mark.parametrize(
    ("name", "out", "message"),
    [
        ("notes.txt", ".", "holds other files"),
        ("manifest.json", ".", "not a run folder"),
        ("a", "a", "is a file"),
    ],
)
def test_other_files_are_left_alone(tmp_path, name, out, message):
    (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match=message):
        squares(tmp_path / out, [])
    assert contents(tmp_path) == {name: b"{}"}


def test_two_runs_cannot_share_a_folder(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(ValueError, match="Another process"):
        squares(tmp_path, [])


def test_a_damaged_run_and_a_newer_format_are_refused(tmp_path):
    squares(tmp_path, [])
    (tmp_path / "squares.safetensors").write_bytes(b"cut")
    with pytest.raises(ValueError, match=r"squares\.safetensors is missing or damaged"):
        read_run(tmp_path)
    (tmp_path / "manifest.json").write_text(json.dumps(read_manifest(tmp_path) | {"format_version": 99}))
    with pytest.raises(ValueError, match="newer"):
        read_run(tmp_path)


@pytest.mark.parametrize(
    "damage",
    [lambda content: content[:30], lambda content: content[:-1] + b"\x7f", lambda content: b""],
    ids=["cut", "one byte changed", "empty"],
)
def test_a_damaged_unit_is_computed_again(tmp_path, monkeypatch, damage):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(job, "write_run", interrupt)
        with pytest.raises(KeyboardInterrupt):
            squares(tmp_path, [])
    unit = tmp_path / "units" / "square.2.safetensors"
    unit.write_bytes(damage(unit.read_bytes()))
    computed = []
    assert squares(tmp_path, computed) == [0, 1, 4, 9]
    assert computed == [2]
