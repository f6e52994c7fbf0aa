"""Whole commands, each in a process of its own, so that start-up and peak memory count."""

import os
import sys
import time
from pathlib import Path

import pytest

import optablate_lite as oa

CHAPTERS = sorted((Path(__file__).parents[2] / "book").glob("*.ipynb"))


def spawn(label, *arguments):
    began, arguments = time.perf_counter(), [sys.executable, "-m", *map(str, arguments)]
    quiet = [(os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, arguments, os.environ, file_actions=quiet), 0)
    assert status == 0
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    seconds = time.perf_counter() - began
    print(f"{label}: {seconds:.0f} s, {peak:.1f} GB")
    return seconds, peak


def measure(command, out):
    cost = spawn(f"optablate {command}", "optablate_lite", *command.split(), "--out", out)
    return oa.load_run(out), *cost


@pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda path: path.stem)
def test_a_chapter_as_a_reader_first_runs_it(chapter):
    """With its exercises still to do."""
    assert spawn(chapter.stem, "jupyter", "execute", chapter)[1] < 6


# A head of the first layer is the slowest, since every later layer runs again.
@pytest.mark.parametrize(
    ("command", "components"),
    [("ablate --task ioi --components a0.h1", 1), ("reproduce table1 --budget quick", 156)],
)
def test_the_quick_budget(command, components, tmp_path):
    assert len(measure(command, tmp_path)[0].table) == 6 * components


def test_ten_times_the_prompts(gpt2, tmp_path, monkeypatch):
    """Given files, means are over every training prompt and every test prompt is scored."""
    task, seconds = oa.ioi(gpt2), []
    monkeypatch.chdir(tmp_path)
    for count in (300, 3000):
        for split in ("train", "test"):
            texts = [prompt.text for prompt in getattr(task, split)[:count]]
            (tmp_path / f"{split}.txt").write_text("\n".join(texts))
        command = "ablate --prompts train.txt --test-prompts test.txt --components a9.h9"
        run, taken, peak = measure(command, str(count))
        seconds.append(taken)
        assert set(run.table.n) == {count}
        assert peak < 6
    assert seconds[1] < 10 * seconds[0]


def test_our_optimizer_against_adam(tmp_path):
    table = measure("reproduce optimizer", tmp_path)[0].tables["optimizers"]
    seconds = table.groupby("optimizer").seconds.sum()
    print(f"Ours took {seconds['fast'] / seconds['adam']:.1%} of Adam's processor time.")
    assert len(table) == 2 * 6
