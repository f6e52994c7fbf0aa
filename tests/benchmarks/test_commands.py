"""Whole commands, each in a process of its own, so that start-up and peak memory count."""

import os
import sys
import time

import pytest

import optablate_lite as oa


def measure(command, out):
    began = time.perf_counter()
    arguments = [sys.executable, "-m", "optablate_lite", *command.split(), "--out", str(out)]
    quiet = [(os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, arguments, os.environ, file_actions=quiet), 0)
    assert status == 0
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    print(f"optablate {command}: {time.perf_counter() - began:.0f} s, {peak:.1f} GB")
    return oa.load_run(out)


# A head of the first layer is the slowest, since every later layer runs again.
@pytest.mark.parametrize(
    ("command", "components"),
    [("ablate --task ioi --components a0.h1", 1), ("reproduce table1 --budget quick", 156)],
)
def test_the_quick_budget(command, components, tmp_path):
    assert len(measure(command, tmp_path).table) == 6 * components


def test_our_optimizer_against_adam(tmp_path):
    table = measure("reproduce optimizer", tmp_path).tables["optimizers"]
    seconds = table.groupby("optimizer").seconds.sum()
    print(f"Ours took {seconds['fast'] / seconds['adam']:.1%} of Adam's processor time.")
    assert len(table) == 2 * 6
