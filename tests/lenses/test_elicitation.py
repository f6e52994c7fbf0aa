from dataclasses import replace

import pytest
import torch

from optablate_lite import minimal
from optablate_lite.engine.models import checked_engine
from optablate_lite.lenses.elicitation import query_streams

PREFIX = (0, 9, 8)
QUERIES = [(5, 6, 7), (5, 6), (5, 7, 7), (6, 6, 7), (5, 6, 7), (5, 6, 7, 4)]


@pytest.mark.parametrize("memory_scale", [1.0, 0.003], ids=["one part", "three parts"])
def test_queries_that_open_alike_give_at_every_layer_what_each_does_alone(any_model, memory_scale):
    engine = replace(checked_engine(any_model), memory_scale=memory_scale)
    streams = query_streams(engine, PREFIX, QUERIES)
    for index, query in enumerate(QUERIES):
        tokens = torch.tensor([PREFIX + query])
        entering = minimal.last_activations(any_model, tokens, "hook_resid_pre")
        expected = torch.cat(
            [minimal.logit_lens(any_model, entering)[:, 0], minimal.predict(any_model, tokens)]
        )
        assert torch.allclose(engine.log_probs(streams[:, index]), expected, atol=1e-4)
