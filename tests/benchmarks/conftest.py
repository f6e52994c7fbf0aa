"""Whole commands, each in a process of its own, so that start-up and peak memory count."""

import os
import sys
import time

import pytest

import optablate_lite as oa


def _spawn(label, *arguments):
    began, arguments = time.perf_counter(), [sys.executable, "-m", *map(str, arguments)]
    quiet = [(os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, arguments, os.environ, file_actions=quiet), 0)
    assert status == 0
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    seconds = time.perf_counter() - began
    print(f"{label}: {seconds:.0f} s, {peak:.1f} GB")
    return seconds, peak


def _measure(command, out):
    cost = _spawn(f"optablate {command}", "optablate_lite", *command.split(), "--out", out)
    return oa.load_run(out), *cost


@pytest.fixture
def spawn():
    """Runs a Python module, and gives its seconds and its peak memory in gigabytes."""
    return _spawn


@pytest.fixture
def measure():
    """Runs an `optablate` command, and gives its result, seconds and peak memory."""
    return _measure
