"""What a user gets with no budget given, against the stored results. Each job is a command of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import optablate_lite as oa

DATA = Path(__file__).parents[2] / "data"


def stored(name):
    return oa.load_run(DATA / "results" / name)


def test_the_readmes_example(measure, tmp_path):
    result, *_ = measure("ablate --task ioi --components a9.h9,m0", tmp_path)
    for component in ("a9.h9", "m0"):
        ratio = result.losses(component).mean() / stored("table1").losses(component).mean()
        print(f"{component}: {ratio:.2f} times the stored optimal gap")
        assert ratio < 1.15


def test_every_component(measure, tmp_path):
    result, _, peak = measure("ablate --task ioi --methods mean,optimal", tmp_path)
    gaps = result.table.pivot(index="component", columns="method", values="gap")
    print(f"The median optimal gap is {(gaps.optimal / gaps['mean']).median():.1%} of the mean's.")
    assert len(gaps) == 156
    assert peak < 6


def test_the_hand_found_circuit(measure, tmp_path):
    circuit = DATA / "results/circuits/ioi/circuits/manual-optimal.json"
    result, *_ = measure(f"circuit score {circuit} --task ioi --ablation optimal", tmp_path)
    ratio = result.losses().mean() / stored("circuits/ioi").losses("manual-optimal").mean()
    print(f"{ratio:.2f} times the stored gap")
    assert ratio < 1.25


def test_one_panel_of_a_trace(measure, tmp_path):
    result, *_ = measure(
        f"trace --facts {DATA / 'samples/facts.csv'} --sites attn --positions last", tmp_path
    )
    keys = ["method", "site", "position", "window", "layer"]
    both = stored("tracing/samples").table.merge(result.table, on=keys, suffixes=("", "_auto"))
    outside = abs(both.aie_auto - both.aie_auto.clip(both.low, both.high))
    print(
        f"{sum(outside == 0)} of {len(both)} effects are in the stored intervals, all to {outside.max():.3f}"
    )
    assert outside.max() < 0.03  # the intervals leave out the randomness of training


@pytest.mark.skipif(os.cpu_count() != 2, reason="needs a machine on which one busy process crowds a job")
def test_a_job_beside_a_busy_process(measure, tmp_path):
    command = "ablate --task ioi --components a6.h4 --budget quick"
    _, alone, _ = measure(command, tmp_path / "alone")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            _, crowded, _ = measure(command, tmp_path / "crowded")
        finally:
            busy.kill()
    print(f"{crowded / alone:.1f} times as long beside a busy process")
    assert crowded < 2 * alone
