"""The checks of the exercises, and the trials that `make book` puts them through."""

import ast
import runpy
import tomllib
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import nbformat
import numpy as np
import pytest
import torch

from optablate_lite import viz

ROOT = Path(__file__).parents[2]
SCRIPT = runpy.run_path(ROOT / "scripts" / "exercises.py")
WRONG_ANSWERS = tomllib.loads(SCRIPT["WRONG_ANSWERS"].read_text(encoding="utf-8"))
CHAPTERS = sorted((ROOT / "book").glob("*.ipynb"))
each_chapter = pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda path: path.stem)


def exercises(chapter):
    """Each exercise's check, by the name of the function that the reader writes."""
    cells = nbformat.read(chapter, as_version=4).cells
    checks = [index for index, cell in enumerate(cells) if "check" in cell.metadata.get("tags", [])]
    return {ast.parse(cells[index - 1].source).body[0].name: cells[index].source for index in checks}


@each_chapter
def test_every_exercise_has_a_wrong_answer(chapter):
    wrong_answers = WRONG_ANSWERS.get(chapter.stem, {})
    assert list(wrong_answers) == list(exercises(chapter))
    for function, answers in wrong_answers.items():
        assert {ast.parse(answer["code"]).body[0].name for answer in answers} == {function}


@each_chapter
def test_every_assertion_of_a_check_says_what_it_expected(chapter):
    for check in exercises(chapter).values():
        for node in ast.walk(ast.parse(check)):
            if isinstance(node, ast.Assert):
                assert node.msg is not None, ast.unparse(node)
                assert ast.unparse(node.msg).lstrip("f'\"").startswith("Expected "), ast.unparse(node)


STRICT = "assert two() == 2, 'Expected two.'"


@pytest.mark.parametrize(
    ("check", "solution", "error"),
    [
        pytest.param(STRICT, 2, None, id="sound"),
        pytest.param(STRICT, 3, AssertionError, id="wrong solution"),
        pytest.param("assert True", 2, pytest.fail.Exception, id="ignores the answer"),
        pytest.param("assert two() > 0, 'Expected two.'", 2, pytest.fail.Exception, id="passes a mistake"),
        pytest.param("assert two() == 2", 2, AssertionError, id="gives no reason"),
        pytest.param("assert two() == 2, 'Expected one.'", 2, AssertionError, id="gives another reason"),
    ],
)
def test_a_trial_needs_a_right_solution_and_a_check_that_explains_a_mistake(check, solution, error):
    wrong_answer = {"code": "two = lambda: 1", "says": "two"}
    code = SCRIPT["trial"](
        f"with viz.checking():\n    {check}", [wrong_answer], f"```python\ntwo = lambda: {solution}\n```"
    )
    with pytest.raises(error) if error else nullcontext():
        exec(code, {"two": Mock(side_effect=NotImplementedError)})


def test_a_check_tells_a_stub_from_a_right_answer_and_a_wrong_one(capsys):
    with viz.checking():
        raise NotImplementedError
    with viz.checking():
        pass
    with pytest.raises(AssertionError), viz.checking():
        raise AssertionError
    assert [line[:8] for line in capsys.readouterr().out.splitlines()] == ["Not trie", "Correct."]


@pytest.mark.parametrize(
    "found", [[1, 2], (1.004, 2), np.array([1, 2]), torch.tensor([1.0, 2], requires_grad=True)]
)
def test_an_answer_may_come_in_any_container(found):
    viz.expect("the gaps", found, [torch.tensor(1.0), 2])


@pytest.mark.parametrize(
    ("found", "expected", "message"),
    [
        (1.01, 1, "Expected the gap to be 1, but got 1.01. A hint."),
        (np.nan, 1, "Expected the gap to be 1, but got nan. A hint."),
        ([1, 3], [1, 2 / 3], "Expected the gap to be [1, 0.6667], but got [1, 3]. A hint."),
        (1, [1, 1], "Expected the gap to have the shape (2,), but got the shape (). A hint."),
        (np.eye(5), np.ones((5, 5)), "Expected the gap to have 1 at index [0, 1], but got 0. A hint."),
        (None, 1, "Expected the gap to be 1, but got None. Is a return missing?"),
    ],
)
def test_a_wrong_answer_is_told_what_was_expected(found, expected, message):
    with pytest.raises(AssertionError) as failure:
        viz.expect("the gap", found, expected, "A hint.")
    assert str(failure.value) == message
