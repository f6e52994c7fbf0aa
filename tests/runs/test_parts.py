from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from optablate_lite.runs import parts
from optablate_lite.runs.folder import Contents, Run, read_run
from optablate_lite.runs.job import run_in_folder
from optablate_lite.runs.parts import add_part
from optablate_lite.runs.reuse import Settings
from optablate_lite.runs.runner import Runner

MODEL = {"name": "toy", "fingerprint": "0", "log_probs": [0.0]}
SETTINGS = Settings("circuit", MODEL, data={}, seed=0, budget={}, options={}, samples={}, command="all")


def add(folder, name, meanwhile=lambda: None, **changed):
    def work(runner):
        meanwhile()
        runner.single("search", name, torch.Tensor, lambda _: torch.zeros(1))
        table = pd.DataFrame({"part": [name] * 2, "gap": [1 / 3, 0.1 + 0.2]})
        arrays = {name: np.ones(2, "float32"), "shared": np.zeros(1, "float32")}
        return Contents({"frontier": table}, {"losses": arrays}, {f"circuits/{name}": [name]})

    def run(own):
        return run_in_folder(replace(SETTINGS, command=name), work, Runner(own, torch.device("cpu")))

    add_part(folder, replace(SETTINGS, **changed), name, run)


def check(folder, names):
    run = read_run(folder)
    rows = [f"{name},{gap!r}" for name in names for gap in (1 / 3, 0.1 + 0.2)]
    assert (folder / "frontier.csv").read_text().splitlines() == ["part,gap", *rows]
    assert set(run.contents.arrays["losses"]) == {*names, "shared"}
    assert run.contents.documents == {f"circuits/{name}": [name] for name in names}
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
        return Run({"files": ["frontier.csv"]}, Contents({}, {}))

    assert list(add_part(tmp_path, SETTINGS, "both", run).manifest["parts"]) == ["both"]
    check(tmp_path, ["both"])


def test_an_interrupted_merge_is_finished_without_repeating_rows_or_work(tmp_path, monkeypatch):
    add(tmp_path, "first")
    write = parts.write_manifest

    def interrupted(folder, manifest):
        if "second" in manifest.get("parts", ()):
            raise KeyboardInterrupt
        write(folder, manifest)

    monkeypatch.setattr(parts, "write_manifest", interrupted)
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
