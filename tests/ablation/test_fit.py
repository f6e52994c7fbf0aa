from dataclasses import replace

import pytest
import torch

import optablate_lite as oa
from optablate_lite import minimal
from optablate_lite.ablation import fast_start
from optablate_lite.ablation.budgets import BUDGETS
from optablate_lite.ablation.fast_start import FastStart
from optablate_lite.ablation.fit import TrainingBatches
from optablate_lite.ablation.methods import count_slots, mean_constants
from optablate_lite.ablation.scoring import PromptBatch
from optablate_lite.data.task import Prompt
from optablate_lite.engine.batch import pack
from optablate_lite.engine.targets import Component
from optablate_lite.optimize.fisher import probe
from optablate_lite.optimize.loop import Schedule

COMPONENTS = [Component(0, 1), Component(1), Component(2, 3), Component(2)]


@pytest.fixture
def budget(monkeypatch, small_budget):
    def change(**changes):
        monkeypatch.setitem(BUDGETS, small_budget, replace(BUDGETS[small_budget], **changes))
        return small_budget

    return change


def test_one_backward_pass_gives_each_components_own_gradient(engine, task):
    prompts = task.train[:3]
    tokens = [prompt.tokens for prompt in prompts]
    slots = count_slots("per_position", tokens)
    means = mean_constants(engine, COMPONENTS, [pack(tokens, engine.device)], slots)
    signs = probe(PromptBatch(engine, prompts).full, torch.Generator().manual_seed(0))
    for component, g, y in FastStart(engine, means, prompts, 3, 0, slots)._sample(
        prompts, torch.Generator().manual_seed(0)
    ):
        for index, prompt in enumerate(prompts):
            clean = PromptBatch(engine, [prompt]).clean
            shift, share = (
                torch.zeros_like(means[component], requires_grad=True),
                torch.zeros((), requires_grad=True),
            )
            slots, value = clean.batch.positions.clamp(max=len(shift) - 1), clean.value(component)
            moved = value + shift[slots] + share * (value - means[component][slots])
            expected = torch.autograd.grad(clean.ablated(component, moved)[0] @ signs[index], [shift, share])
            assert (g[index] - expected[0][1:].flatten()).norm() < 0.03 * g[index].norm()
            assert y[index] == pytest.approx(float(expected[1]), abs=0.03 * float(y.abs().max()))


@pytest.mark.parametrize("constants", ["per_position", "shared"])
def test_the_fast_start_alone_beats_the_mean_on_test_prompts(model, task, budget, constants):
    chosen = budget(start_samples=1500, validation_prompts=900, test_prompts=240, min_gap=1e9)
    result = oa.ablate(model, task, ["a2.h3"], ["mean", "optimal"], constants=constants, budget=chosen)
    mean, optimal = result.table.itertuples()
    assert (optimal.winner, optimal.train_prompts) == ("fast_start", 1500)
    assert optimal.gap < mean.gap
    assert result.tables["curves"].candidate.tolist() == ["mean", "fast_start"]


@pytest.mark.parametrize("optimizer", ["fast", "adam"])
def test_under_a_loss_that_rewards_an_answer_the_constant_steers(model, task, budget, optimizer):
    def token_five(full, ablated):
        return -ablated[:, 5]

    chosen = budget(min_gap=1e9, adam=Schedule(60, 30))
    result = oa.ablate(
        model, task, ["m2"], ["mean", "optimal"], loss=token_five, optimizer=optimizer, budget=chosen
    )
    mean, optimal = result.table.itertuples()
    assert optimal.winner == "gradient_steps"
    assert optimal.gap < mean.gap - 0.05
    assert ("start" in result.manifest["compute"]["stages"]) == (optimizer == "fast")


def test_a_constant_does_not_depend_on_the_other_components_or_the_test_prompts(model, task, budget):
    small_budget = budget(start_samples=600, validation_prompts=600)
    alone = oa.ablate(model, replace(task, test=task.test[50:56]), ["m1"], ["optimal"], budget=small_budget)
    together = oa.ablate(model, task, ["a0.h0", "a1.h0", "m1"], budget=small_budget)
    assert (together.constant("m1") != together.constant("m1", "mean")).any()
    assert alone.constant("m1") == pytest.approx(together.constant("m1"), abs=1e-4)


def test_steps_take_fresh_prompts_and_each_is_counted_once(engine, task):
    batches = TrainingBatches(engine, task.train[:70], 15, first=30, seed=0)
    assert batches(2)[0].prompts == task.train[45:60]
    assert [batches.distinct(30, steps) for steps in (0, 2, 50)] == [30, 60, 70]


def test_the_paper_budget_takes_the_steps_of_the_papers_optimiser(model, task):
    """With three training prompts, every batch is the same in both."""
    few = replace(task, name="prompts", train=[task.train[0]] * 2 + [task.train[30]], test=task.test[:2])
    few = replace(few, validation=few.train * 4, given_test=False)
    result = oa.ablate(model, few, "m1", "mean,optimal", budget=oa.Budget("paper", steps=20))
    tokens = torch.tensor([prompt.tokens for prompt in few.train])
    mean = torch.tensor(result.constant("m1", "mean"))
    expected = minimal.optimal_constant(model, [tokens], "m1", steps=20) - mean
    found = torch.tensor(result.constant("m1")) - mean
    assert (found - expected).norm() < 0.05 * expected.norm()


def test_a_step_taken_in_parts_is_the_same_step(model, task, small_budget, monkeypatch):
    def curve():
        return oa.ablate(model, task, ["m1"], ["optimal"], budget=small_budget).tables["curves"].validation

    whole = curve()
    monkeypatch.setattr("optablate_lite.engine.transformer.MAX_TOKENS", 100)
    assert curve().tolist() == pytest.approx(whole.tolist(), rel=1e-3)


def test_the_start_takes_prompts_shorter_than_any_in_the_mean(engine, task):
    means = mean_constants(engine, [Component(0, 1)], [pack([task.train[0].tokens], engine.device)], slots=10)
    ((_, g, _),) = FastStart(engine, means, [], 1, 0, 10)._sample([Prompt("", (0, 5, 6))], torch.Generator())
    assert g.view(9, -1).any(1).tolist() == [True] * 2 + [False] * 7


@pytest.mark.parametrize("memory", [2**29, 2**18])
def test_a_start_gathered_in_two_units_is_the_same_start(model, task, budget, monkeypatch, memory):
    def starts():
        chosen = budget(start_samples=150, min_gap=1e9)
        result = oa.ablate(model, task, ["a1.h0", "m1"], ["optimal"], budget=chosen)
        return result.tables["curves"].validation.tolist()

    monkeypatch.setattr(fast_start, "MEMORY_BYTES", memory)
    whole = starts()
    monkeypatch.setattr(fast_start, "_ONE_UNIT", 0)
    assert fast_start.spans(150) == [range(60), range(60, 150)]
    assert starts() == pytest.approx(whole, rel=1e-4)
