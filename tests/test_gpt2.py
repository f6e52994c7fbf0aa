"""The real model, and the runs stored from it."""

import pytest
import torch

import optablate_lite as oa
from optablate_lite.ablation.scoring import PromptBatch, Scorer
from optablate_lite.engine.components import parse_component
from optablate_lite.engine.models import checked_engine
from optablate_lite.experiments.reproduce import STORED


@pytest.fixture(scope="module")
def engine(gpt2):
    return checked_engine(gpt2)


@pytest.fixture(scope="module")
def task(gpt2):
    return oa.ioi(gpt2)


@torch.no_grad()
def test_log_probabilities_match_the_models(gpt2, engine, task):
    prompts = task.test[:4]
    expected = torch.stack([gpt2(task.tokenize(prompt.text))[0, -1].log_softmax(-1) for prompt in prompts])
    torch.testing.assert_close(PromptBatch(engine, prompts).full, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "component", "method"),
    [("optimizer", "a9.h9", "optimal"), ("optimizer", "m0", "mean"), ("optimizer", "a6.h4", "adam")],
)
def test_todays_engine_and_plain_hooks_give_the_stored_gaps(
    gpt2, engine, task, hooked_gaps, name, component, method
):
    stored, prompts = oa.load_run(STORED / name), task.test[:3]
    constant = torch.tensor(stored.constant(component, method))
    expected = pytest.approx(stored.losses(component, method)[:3], rel=0.005)
    assert Scorer(engine, prompts).gaps(parse_component(component), constant).numpy() == expected
    assert hooked_gaps(gpt2, prompts, stored.hooks(component, method)) == expected
