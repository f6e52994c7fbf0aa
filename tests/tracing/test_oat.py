import pytest
import torch

from optablate_lite.data.facts import encode_facts, read_facts
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.loop import Schedule
from optablate_lite.tracing import oat
from optablate_lite.tracing.restore import NOTHING


@pytest.fixture(scope="module")
def facts(model, task, facts_of):
    return encode_facts(task.encoder, read_facts(facts_of(model)), 0)


def train(engine, facts, how):
    fitter = oat.VectorFitter(engine, facts, facts)
    mean = oat.mean_subject(engine, facts)
    mean_loss = float(fitter.validation_losses(mean, [NOTHING]))
    return fitter.fit(mean, mean_loss, NOTHING, how, Checkpoint())


@pytest.mark.parametrize(("optimizer", "rate"), [("fast", 0.012), ("scaled_adam", 0.2)])
def test_each_optimizer_lowers_the_loss(engine, facts, optimizer, rate):
    checks = train(engine, facts[:45], oat.VectorFit(Schedule(30, 15, True), rate, optimizer)).checks
    assert checks[-1].loss < 0.9 * checks[0].loss


@pytest.mark.parametrize(("name", "length"), [("adam", 0.001), ("scaled_adam", 0.002)])
def test_adams_first_step_moves_each_coordinate_by_its_rate(name, length):
    embeddings = torch.tensor([[3.0, -1], [-1, -1]])  # with a standard deviation of 2
    optimizer = oat.VectorFit(Schedule(1, 1), 0.001, name).make_optimizer(embeddings)
    vector = torch.zeros(2)
    step, _ = optimizer.update(torch.tensor([[3.0, 1], [-1, -5]]), optimizer.init(vector), vector)
    assert step.tolist() == pytest.approx([length, -length], 1e-4)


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
