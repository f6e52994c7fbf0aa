"""The time and memory of each chapter, and of commands under the quick budget."""

from pathlib import Path

import pytest

import optablate_lite as oa

CHAPTERS = sorted((Path(__file__).parents[2] / "book").glob("*.ipynb"))


@pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda path: path.stem)
def test_a_chapter_as_a_reader_first_runs_it(chapter, spawn):
    """With its exercises still to do."""
    assert spawn(chapter.stem, "jupyter", "execute", chapter)[1] < 6


# A head of the first layer is the slowest, since every later layer runs again.
@pytest.mark.parametrize(
    ("command", "components"),
    [("ablate --task ioi --components a0.h1 --budget quick", 1), ("reproduce table1 --budget quick", 156)],
)
def test_the_quick_budget(command, components, measure, tmp_path):
    assert len(measure(command, tmp_path)[0].table) == 6 * components


def test_ten_times_the_prompts(gpt2, measure, tmp_path, monkeypatch):
    """Given files, means are over every training prompt and every test prompt is scored."""
    task, seconds = oa.ioi(gpt2), []
    monkeypatch.chdir(tmp_path)
    for count in (300, 3000):
        for split in ("train", "test"):
            texts = [prompt.text for prompt in getattr(task, split)[:count]]
            (tmp_path / f"{split}.txt").write_text("\n".join(texts))
        command = "ablate --prompts train.txt --test-prompts test.txt --components a9.h9 --budget quick"
        run, taken, peak = measure(command, str(count))
        seconds.append(taken)
        assert set(run.table.n) == {count}
        assert peak < 6
    assert seconds[1] < 10 * seconds[0]


def test_our_optimizer_against_adam(measure, tmp_path):
    table = measure("reproduce optimizer", tmp_path)[0].tables["optimizers"]
    seconds = table.groupby("optimizer").seconds.sum()
    print(f"Ours took {seconds['fast'] / seconds['adam']:.1%} of Adam's processor time.")
    gaps = table.pivot(index="component", columns="optimizer", values="gap")
    assert (gaps.fast / gaps.adam).max() < 1.1
    assert seconds["fast"] < 0.25 * seconds["adam"]
