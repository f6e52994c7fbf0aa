import torch

from optablate_lite.engine.models import checked_engine
from optablate_lite.lenses.elicitation import last_streams


def test_queries_that_start_alike_give_what_each_does_alone(any_model):
    engine, prefix = checked_engine(any_model), (0, 9, 8)
    queries = [(5, 6, 7), (5, 6), (5, 7, 7), (6, 6, 7), (5, 6, 7), (5, 6, 7, 4)]
    found = engine.log_probs(last_streams(engine, prefix, queries)[-1])
    alone = [any_model(torch.tensor([prefix + query]))[0, -1].log_softmax(-1) for query in queries]
    assert torch.allclose(found, torch.stack(alone), atol=1e-4)
