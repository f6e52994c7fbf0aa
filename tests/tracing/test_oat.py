import pytest
import torch

from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.loop import Schedule
from optablate_lite.tasks.facts import encode_facts
from optablate_lite.tracing import oat
from optablate_lite.tracing.restore import NOTHING


@pytest.fixture(scope="module")
def facts(model, task, facts_of):
    return encode_facts(task.encoder, [("", *fact) for fact in facts_of(model)], 0)


def train(engine, facts, fit):
    trainer = oat.Trainer(engine, facts, facts)
    first = trainer.validation_losses(mean := oat.mean_subject(engine, facts), [NOTHING])
    return trainer.fit(mean, float(first), NOTHING, fit, Checkpoint())


@pytest.mark.parametrize(("optimizer", "rate"), [("fast", 0.012), ("scaled_adam", 0.2)])
def test_each_optimizer_lowers_the_loss(engine, facts, optimizer, rate):
    losses = train(engine, facts[:45], oat.VectorFit(Schedule(30, 15, True), rate, optimizer))["curve"][:, 1]
    assert losses[-1] < 0.9 * losses[0]


def test_the_authors_first_step_moves_each_coordinate_by_their_rate():
    rule = oat.VectorFit(Schedule(1, 1), 0.001, "adam").rule(torch.eye(2))
    assert rule(torch.tensor([[3.0, 1], [-1, -5]]), 1, {}).tolist() == pytest.approx([0.001, -0.001], 1e-4)


@pytest.mark.parametrize(("count", "size"), [(7, 7), (39, 20), (45, 20)])
def test_batches_are_of_one_size_and_leave_no_fact_out(engine, facts, count, size, monkeypatch):
    seen = []

    def note(engine, clean, vector, window):
        seen.append(clean.facts)
        return torch.zeros(len(clean.facts), len(vector))

    monkeypatch.setattr(oat, "fact_gradients", note)
    train(engine, facts[:count], oat.VectorFit(Schedule(3, 3), 0.012))
    assert [len(batch) for batch in seen] == [size] * 3
    assert {fact for batch in seen for fact in batch} == set(facts[:count])
