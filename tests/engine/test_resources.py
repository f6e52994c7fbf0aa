from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from optablate_lite.engine.models import checked_engine
from optablate_lite.engine.resources import GB, Footprint, memory_scale

CPU, GPU = torch.device("cpu"), torch.device("cuda")
SHORT = Footprint(fixed=2 * GB, per_token=4_000_000, longest=25)


def test_a_limit_shrinks_batches_and_caches_but_never_enlarges_them_on_a_processor():
    scales = [memory_scale(SHORT, CPU, limit) for limit in (None, 3.6 * GB, 100 * GB)]
    assert scales == pytest.approx([1, 0.2, 1])


@pytest.mark.parametrize(("gigabytes", "scale"), [(4, 1.1 / 3.5), (16, 10.7 / 3.5), (80, 8)])
def test_a_gpus_batches_go_by_its_memory(monkeypatch, gigabytes, scale):
    gpu = SimpleNamespace(total_memory=gigabytes * GB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    assert memory_scale(SHORT, GPU, None) == pytest.approx(scale)


def test_a_prompt_that_does_not_fit_is_refused_with_a_length_and_a_limit_that_would():
    long = Footprint(fixed=2 * GB, per_token=4_000_000, longest=1000, usual_room=2 * GB)
    with pytest.raises(ValueError, match=r"up to 500 tokens would fit.*Budget\(memory=6\.9\)"):
        memory_scale(long, CPU, None)
    assert memory_scale(long, CPU, 6.9 * GB) > 0


def test_batches_follow_the_scale(model):
    engine, prompts = checked_engine(model), [(0, *[token] * 23) for token in range(256)]
    sizes = []
    for scale in (0.25, 1, 4):
        sizes.append(max(map(len, replace(engine, memory_scale=scale).batches(prompts))))
    assert sizes == [16, 64, 256]


def test_bf16_is_not_tried_where_it_would_not_be_used(model, monkeypatch):
    monkeypatch.setattr("optablate_lite.engine.transformer.search_dtype", lambda _: torch.float32)
    monkeypatch.setattr("optablate_lite.engine.transformer.Engine.in_precision", pytest.fail)
    assert checked_engine(model).search_dtype == torch.float32
