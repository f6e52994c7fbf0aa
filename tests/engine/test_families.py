"""The engine on the families that have sliding windows, soft caps or further norms."""

from dataclasses import replace

import pytest
import torch

from optablate_lite.engine.batch import pack
from optablate_lite.engine.identity import describe, same_model
from optablate_lite.engine.kv_cache import Prefixes, Suffixes
from optablate_lite.engine.layers import ScaledNorm
from optablate_lite.engine.models import checked_engine
from optablate_lite.lenses.samples import TrainingSamples

CPU = torch.device("cpu")
FAMILIES = ["mistral", "qwen3", "gemma2", "gemma3_text", "olmo2"]
PROMPTS = [(0, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14), (0, 5, 6), (0, 5, 11, 7, 8, 12, 13, 3)]
HOOK_POINTS = {
    "pre": "hook_resid_pre",
    "z": "attn.hook_z",
    "attn": "hook_attn_out",
    "neurons": "mlp.hook_post",
    "mlp": "hook_mlp_out",
    "post": "hook_resid_post",
}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_every_position_predicts_what_the_transformers_library_does(load, model_folder, family):
    from transformers import AutoModelForCausalLM

    theirs = AutoModelForCausalLM.from_pretrained(model_folder(family), attn_implementation="eager")
    expected = torch.cat([theirs(torch.tensor([prompt])).logits[0] for prompt in PROMPTS]).log_softmax(-1)
    batch = pack(PROMPTS, CPU, scored=[range(len(prompt)) for prompt in PROMPTS])
    engines = [checked_engine(load(family, raw)) for raw in (False, True)]
    for engine in engines:
        assert_close(engine.predict(batch), expected)
    assert same_model(*map(describe, engines))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("raw", [False, True])
@torch.no_grad()
def test_an_edit_at_each_site_is_a_hook_at_its_hook_point(load, family, raw):
    model = load(family, raw)
    engine = checked_engine(model)
    batch = pack(PROMPTS[:1], CPU)
    for site, point in HOOK_POINTS.items():

        def edit(layer, at, value, kept, site=site):
            return value.cos() if (layer, at) == (1, site) else value

        hooks = [(f"blocks.1.{point}", lambda value, hook: value.cos())]
        expected = model.run_with_hooks(torch.tensor(PROMPTS[:1]), fwd_hooks=hooks)[:, -1].log_softmax(-1)
        assert_close(engine.log_probs(engine.run(batch, engine.embed(batch), edit=edit)), expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("count", [1, 3])
@torch.no_grad()
def test_endings_see_only_their_window_of_the_prefix(load, family, count, either_attention, monkeypatch):
    monkeypatch.setattr("optablate_lite.engine.kv_cache._PIECE_ROWS", 4)
    model = load(family)
    engine = checked_engine(model)
    prompts = PROMPTS[:count]
    lengths = [9, 1, 4][:count]
    endings = [(7,), (8, 9, 10, 3, 4, 5, 6), (11, 7)]
    batch = pack(prompts, CPU)
    prefixes = Prefixes.of(engine.recording(batch).cache, batch, torch.tensor(lengths))
    rows = Suffixes(prefixes, torch.tensor([list(map(len, endings))] * count))
    stream = engine.weights.embed[list(sum(endings, ()) * count)]

    wholes = [prompt[:n] + ending for prompt, n in zip(prompts, lengths, strict=True) for ending in endings]
    expected = torch.stack([model(torch.tensor([whole]))[0, -1].log_softmax(-1) for whole in wholes])
    assert_close(engine.log_probs(engine.run(rows, stream)), expected)


@pytest.mark.parametrize("norm", ["query_norm", "key_norm", "attn_out_norm", "mlp_out_norm"])
def test_the_checksum_covers_the_scales_of_the_further_norms(load, norm):
    engine = checked_engine(load("gemma3_text"))
    *others, last = engine.blocks
    own = getattr(last, norm)
    edited = replace(last, **{norm: ScaledNorm(1.001 * own.scale, own.eps)})
    other = replace(engine, weights=replace(engine.weights, blocks=(*others, edited)))
    assert not same_model(describe(engine), describe(other))


@pytest.mark.parametrize(("size", "tolerance"), [(10**6, 0.02), (200, 0.2)], ids=["whole", "shortlist"])
def test_under_a_cap_a_lenses_training_loss_still_differs_from_kl_by_a_constant(load, size, tolerance):
    engine = checked_engine(load("gemma2"))
    windows = [tuple(range(start, start + 25)) for start in (0, 30, 60, 90)]
    batch = TrainingSamples(engine, windows, [0], 24, 96, size)[0]
    model = engine.log_probs(batch.stream(3))
    kl = (model.exp() * (model - engine.log_probs(batch.stream(0)))).sum(-1).mean()
    above_least = batch.loss(engine, batch.stream(0)) - batch.loss(engine, batch.stream(3))
    assert float(above_least) == pytest.approx(float(kl), rel=tolerance)
