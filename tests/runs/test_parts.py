import numpy as np
import pandas as pd
import pytest
import torch

from optablate_lite.runs import files
from optablate_lite.runs.parts import add_part
from optablate_lite.runs.runner import run_job

SETTINGS = {
    "job": "circuit",
    "model": {"name": "toy", "fingerprint": "0", "log_probs": [0.0]},
    **{key: {} for key in ("data", "budget", "options", "samples")},
    "seed": 0,
    "command": "all",
}


def add(folder, name, meanwhile=lambda: None, **changed):
    def work(runner):
        meanwhile()
        runner.stage("search", {name: lambda _: {"x": torch.zeros(1)}})
        table = pd.DataFrame({"part": [name] * 2, "gap": [1 / 3, 0.1 + 0.2]})
        arrays = {name: np.ones(2, "float32"), "shared": np.zeros(1, "float32")}
        return files.Results({"frontier": table}, {"losses": arrays}, {f"circuits/{name}": [name]})

    def run(own):
        return run_job(SETTINGS | {"command": name}, work, own, torch.device("cpu"), progress=False)

    add_part(folder, SETTINGS | changed, name, run)


def check(folder, names):
    run = files.read_run(folder)
    rows = [f"{name},{gap!r}" for name in names for gap in (1 / 3, 0.1 + 0.2)]
    assert (folder / "frontier.csv").read_text().splitlines() == ["part,gap", *rows]
    assert set(run.results.arrays["losses"]) == {*names, "shared"}
    assert run.results.documents == {f"circuits/{name}": [name] for name in names}
    assert [part["command"] for part in run.manifest["parts"].values()] == names
    assert {path.name for path in folder.iterdir()} == {
        "circuits",
        "frontier.csv",
        "losses.safetensors",
        "manifest.json",
    }


def test_a_part_can_be_added_while_another_runs_and_none_runs_twice(tmp_path):
    add(tmp_path, "slow", meanwhile=lambda: add(tmp_path, "fast"))
    add(tmp_path, "fast", meanwhile=pytest.fail)
    check(tmp_path, ["fast", "slow"])


def test_a_part_that_another_process_merged_first_is_left_as_it_is(tmp_path):
    def run(own):
        add(tmp_path, "both")
        return files.Run({"files": ["frontier.csv"]}, files.Results({}, {}))

    assert list(add_part(tmp_path, SETTINGS, "both", run).manifest["parts"]) == ["both"]
    check(tmp_path, ["both"])


def test_an_interrupted_merge_is_finished_without_repeating_rows_or_work(tmp_path, monkeypatch):
    add(tmp_path, "first")
    write = files.write_manifest

    def interrupted(folder, manifest):
        if "second" in manifest.get("parts", ()):
            raise KeyboardInterrupt
        write(folder, manifest)

    monkeypatch.setattr(files, "write_manifest", interrupted)
    with pytest.raises(KeyboardInterrupt):
        add(tmp_path, "second")
    monkeypatch.undo()
    add(tmp_path, "second", meanwhile=pytest.fail)
    check(tmp_path, ["first", "second"])


def test_a_part_with_other_settings_is_refused_before_it_runs(tmp_path):
    add(tmp_path, "first")
    with pytest.raises(ValueError, match=r"other settings \(seed\)"):
        add(tmp_path, "second", meanwhile=pytest.fail, seed=1)
    check(tmp_path, ["first"])


def test_a_part_is_not_merged_into_a_table_that_has_changed(tmp_path):
    add(tmp_path, "first")
    (tmp_path / "frontier.csv").write_text("part,gap\nfirst,0.3\n")
    with pytest.raises(ValueError, match=r"frontier\.csv is missing or damaged"):
        add(tmp_path, "second")
    assert (tmp_path / "parts" / "second" / "frontier.csv").exists()
