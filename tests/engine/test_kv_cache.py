import pytest
import torch

from optablate_lite.engine.batch import pack
from optablate_lite.engine.kv_cache import Prefixes, Suffixes
from optablate_lite.engine.models import checked_engine


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("endings", [[(7,), (8, 9, 10), (11, 7)], [(4,)]])
def test_endings_that_share_a_prefix_predict_what_whole_prompts_do(
    any_model, endings, count, either_attention, monkeypatch
):
    monkeypatch.setattr("optablate_lite.engine.kv_cache._PIECE_ROWS", 2)  # so that pieces cut through endings
    engine = checked_engine(any_model)
    prompts, lengths = [(0, 5, 6, 3), (0, 5, 9), (0, 2, 2, 2, 2, 1)][:count], [4, 1, 5][:count]
    batch = pack(prompts, engine.device)
    cache = engine.recording(batch).cache
    rows = Suffixes(
        Prefixes.of(cache, batch, torch.tensor(lengths)), torch.tensor([list(map(len, endings))] * count)
    )
    stream = engine.add_positions(engine.weights.embed[list(sum(endings, ()) * count)], rows.positions)

    wholes = [prompt[:n] + ending for prompt, n in zip(prompts, lengths, strict=True) for ending in endings]
    expected = torch.stack([any_model(torch.tensor([whole]))[0, -1].log_softmax(-1) for whole in wholes])
    assert torch.allclose(engine.log_probs(engine.run(rows, stream)), expected, atol=1e-4)
