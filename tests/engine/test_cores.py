import threading

import pytest
import torch

from optablate_lite.engine import torch_state


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("two_threads")
def test_a_job_that_is_short_of_time_gets_an_idle_team_which_ends_with_it(monkeypatch):
    started, before = threading.Event(), set(threading.enumerate())

    def keep(*arguments, keep=torch_state._keep_idle_team):
        started.set()
        keep(*arguments)

    monkeypatch.setattr(torch_state, "_keep_idle_team", keep)
    with torch_state.sharing_cores():
        assert started.wait(60)  # waiting takes no processor time
        assert torch.get_num_threads() == 2
    assert set(threading.enumerate()) <= before
