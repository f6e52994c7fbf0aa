import numpy as np
import pytest
from typer.testing import CliRunner

import optablate_lite as oa
from optablate_lite.cli import app


@pytest.fixture(scope="module")
def saved(model, task, small_budget, tmp_path_factory):
    oa.ablate(model, task, "a0.h1,m0+m1", budget=small_budget, out=(folder := tmp_path_factory.mktemp("run")))
    return folder


def test_on_the_runs_own_task_the_gaps_are_the_runs(model, task, small_budget, saved):
    again, first = oa.score_constants(model, task, saved, budget=small_budget), oa.load_run(saved)
    assert list(again.table.method.unique()) == ["zero", "mean", "cf_mean", "optimal"]
    for component, method in zip(again.table.component, again.table.method, strict=True):
        np.testing.assert_array_equal(again.losses(component, method), first.losses(component, method))


def test_every_listed_prompt_is_scored_in_order(model, task, small_budget, saved, hooked_gaps):
    prompts = task.train[100:110]
    result = oa.score_constants(model, [p.text for p in prompts], oa.load_run(saved), budget=small_budget)
    assert result.losses("m0+m1") == pytest.approx(
        hooked_gaps(model, prompts, result.hooks("m0+m1")), rel=0.005
    )


def test_the_command_scores_a_file_of_one_prompt(model_folder, saved, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("When Mary and John went to the\n")
    flags = ["--from", saved, "--prompts", file, "--model", model_folder(), "--out", tmp_path / "out"]
    done = CliRunner().invoke(app, ["score", *map(str, flags)])
    assert done.exit_code == 0, done.output
    result = oa.load_run(tmp_path / "out")
    assert set(result.table.n) == {1}
    assert result.manifest["command"].startswith("optablate score --from DIR --prompts FILE --model")


def test_another_model_and_a_run_without_constants_are_refused(load, model, task, small_budget, saved):
    with pytest.raises(ValueError, match="other weights"):
        oa.score_constants(load(seed=1), ["When Mary"], saved)
    with pytest.raises(ValueError, match="holds no constants"):
        oa.score_constants(model, task, oa.ablate(model, task, "m0", "cf", budget=small_budget))
