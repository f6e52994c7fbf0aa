"""A new built-in task is one file, here `gifts`, and one line in `TASKS`."""

import pandas as pd
import pytest
from typer.testing import CliRunner

from optablate_lite.data.encoder import Encoder
from optablate_lite.data.generated import Candidate, generated_task
from optablate_lite.data.inputs import TASKS, load_inputs
from optablate_lite.data.ioi import WORDS
from optablate_lite.data.task import Prompt


def gifts(model, seed=0):
    """Someone gives an object. In the counterfactual, someone else does."""
    encoder = Encoder(model)

    def draw(index, rng):
        giver, other = rng.sample(WORDS["names"], 2)
        gift = rng.choice(WORDS["objects"])
        text = f"Then {giver} gave a {gift} to"
        counterfactual = f"Then {other} gave a {gift} to"
        return Candidate(text, lambda: Prompt(text, encoder(text), encoder(counterfactual)))

    return generated_task("gifts", draw, encoder, seed)


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(TASKS, "gifts", gifts)


def test_a_new_task_is_loaded_by_its_name(registered, model_folder, model):
    _, task = load_inputs(str(model_folder()), "cpu", "gifts", None, None, seed=3)
    assert task.name == "gifts"
    assert task.test[:5] == gifts(model, seed=3).test[:5] != gifts(model, seed=0).test[:5]
    with pytest.raises(ValueError, match=r"Unknown task 'sums'\. Choose from: ioi, greater_than, gifts"):
        load_inputs(str(model_folder()), "cpu", "sums", None, None, seed=0)


def test_a_new_task_is_ablated_from_the_command_line(
    registered, model_folder, model, small_budget, hooked_gaps, tmp_path
):
    from optablate_lite.cli import app

    command = f"ablate --task gifts --components m1 --methods zero --budget {small_budget}".split()
    done = CliRunner().invoke(app, [*command, "--model", str(model_folder()), "--out", str(tmp_path / "run")])
    assert done.exit_code == 0, done.output

    def zero_after_bos(output, hook):
        output = output.clone()
        output[:, 1:] = 0
        return output

    (scored,) = pd.read_csv(tmp_path / "run/gaps.csv").itertuples()
    gaps = hooked_gaps(model, gifts(model).test[: scored.n], [("blocks.1.hook_mlp_out", zero_after_bos)])
    assert scored.gap == pytest.approx(sum(gaps) / len(gaps), rel=1e-3)


def test_a_file_that_is_not_to_be_split_is_all_for_testing(model_folder, tmp_path):
    path = tmp_path / "prompts.csv"
    path.write_text("prompt,counterfactual\nThen Tom,Then Mary\nWhen Tom,When Mary\n")
    _, task = load_inputs(str(model_folder()), "cpu", None, path, None, seed=0, split=False)
    assert task.train == task.validation == []
    assert [task.encoder.pieces(prompt.counterfactual) for prompt in task.test] == [
        ["Then", " Mary"],
        ["When", " Mary"],
    ]


def test_a_bad_file_is_refused_before_the_model_is_looked_for(tmp_path):
    with pytest.raises(ValueError, match=r"absent\.csv: no such file"):
        load_inputs(str(tmp_path / "no-model"), "cpu", None, tmp_path / "absent.csv", None, seed=0)
