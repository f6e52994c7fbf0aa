"""What a user gets with no budget given, against the stored results. Each job is a command of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import optablate_lite as oa

DATA = Path(__file__).parents[2] / "data"


def stored(name):
    return oa.load_run(DATA / "results" / name)


def test_two_components(measure, record, tmp_path):
    result, seconds, peak = measure("ablate --task ioi --components a9.h9,m0", tmp_path)
    ratios = result.wide().optimal / stored("table1").wide().optimal
    finding = f"optimal gaps {ratios['a9.h9']:.2f} and {ratios['m0']:.2f} times the stored ones"
    record("`ablate` of `a9.h9` and `m0`", seconds, peak, finding)
    assert ratios.max() < 1.15


@pytest.mark.long
def test_all_components(measure, record, tmp_path):
    result, seconds, peak = measure("ablate --task ioi --methods mean,optimal", tmp_path)
    gaps = result.wide()
    assert len(gaps) == 156
    finding = f"median optimal gap {(gaps.optimal / gaps['mean']).median():.1%} of the mean's"
    record("`ablate` of all 156 components, under `mean` and `optimal`", seconds, peak, finding)
    assert peak < 6


@pytest.mark.long
@pytest.mark.parametrize("ablation", ["cf", "mean", "resample", "optimal"])
def test_find_circuit(measure, record, tmp_path, ablation):
    result, seconds, peak = measure(f"circuit find --task ioi --ablation {ablation} --edges 500", tmp_path)
    (gap,) = result.table.gap
    paper = pd.read_csv(DATA / "paper/circuits.csv").set_index(["task", "search", "ablation", "edges"]).gap
    ratio = gap / paper["ioi", "ugs", ablation, 500]
    record(f"a circuit of 500 edges under `{ablation}`", seconds, peak, f"{ratio:.2f} times the paper's gap")
    assert ratio < 1.25


@pytest.mark.long
def test_hand_circuit(measure, record, tmp_path):
    circuit = DATA / "results/circuits/ioi/circuits/manual-optimal.json"
    result, seconds, peak = measure(f"circuit score {circuit} --task ioi --ablation optimal", tmp_path)
    ratio = result.losses().mean() / stored("circuits/ioi").losses("manual-optimal").mean()
    finding = f"{ratio:.2f} times the stored gap"
    record("scoring the hand-found circuit under `optimal`", seconds, peak, finding)
    assert ratio < 1.25


@pytest.mark.long
def test_trace_panel(measure, record, tmp_path):
    result, seconds, peak = measure(
        f"trace --facts {DATA / 'samples/facts.csv'} --sites attn --positions last", tmp_path
    )
    keys = ["method", "site", "position", "window", "layer"]
    both = stored("tracing/samples").table.merge(result.table, on=keys, suffixes=("", "_auto"))
    outside = abs(both.aie_auto - both.aie_auto.clip(both.low, both.high))
    finding = f"{sum(outside == 0)} of {len(both)} effects inside the stored intervals"
    record("one panel of a trace", seconds, peak, finding)
    assert outside.max() < 0.03  # the intervals leave out the randomness of training


@pytest.mark.skipif(os.cpu_count() != 2, reason="needs a machine on which one busy process crowds a job")
def test_busy_machine(measure, record, tmp_path):
    command = "ablate --task ioi --components a6.h4 --budget quick"
    _, alone, _ = measure(command, tmp_path / "alone")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            _, crowded, _ = measure(command, tmp_path / "crowded")
        finally:
            busy.kill()
    record("`quick`: one head beside a busy process", result=f"{crowded / alone:.1f} times as long as alone")
    assert crowded < 2 * alone
