import math

import pytest

from optablate_lite.runs import runner
from optablate_lite.runs.runner import Timetable, Work

PLAN = {"start": Work(1, 200, flexible=True), "fit": Work(4, 600, flexible=True), "score": Work(2, 100)}


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(runner.time, "monotonic", lambda: now[0])
    return now


def test_with_no_limit_nothing_is_cut_short():
    table = Timetable(PLAN, speed=10)
    assert (table.expected_seconds(), table.allowance("fit")) == (90, math.inf)


def test_a_limit_first_pays_for_scoring_and_time_that_is_saved_goes_to_later_fits(clock):
    table = Timetable(PLAN, speed=10, deadline=50)
    assert (table.expected_seconds(), table.allowance("start"), table.allowance("score")) == (
        50,
        10,
        math.inf,
    )
    clock[0] = 4
    table.finished("start")
    assert table.allowance("fit") == pytest.approx((50 - 4 - 10) / 4)
