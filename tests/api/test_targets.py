"""Sets of components, hook points and models that the engine does not cover."""

import numpy as np
import pytest
import torch

import optablate_lite as oa

SET = "m1+a0.h1+a1.h3+a1.h0"
POINTS = [
    "blocks.1.hook_resid_pre",
    "blocks.0.mlp.hook_post[5]",
    "blocks.1.attn.hook_v",
    "blocks.0.attn.hook_k[1]+m2",
]


def plain(*args, **options):
    with pytest.warns(UserWarning, match="Using plain hooks, which are several times slower"):
        return oa.ablate(*args, progress=False, **options)


def test_a_set_is_ablated_as_its_hooks_say(any_model, small_budget, hooked_gaps):
    task = oa.ioi(any_model)
    result = oa.ablate(any_model, task, [SET], budget=small_budget)
    for method in result.table.method:
        expected = hooked_gaps(any_model, task.test[:6], result.hooks(SET, method))
        assert result.losses(SET, method) == pytest.approx(expected, rel=0.005, abs=1e-5)
    assert result.table.gap.min() > 0.01


def test_a_sets_mean_is_its_members_and_a_joint_fit_beats_separate_ones(model, task, hooked_gaps):
    parts = SET.split("+")
    result = oa.ablate(model, task, [SET, *parts], "mean,optimal")
    means = np.concatenate([result.constant(part, "mean") for part in parts], axis=1)
    np.testing.assert_allclose(result.constant(" M1 + a0.h1+a1.h3+a1.h0", "mean"), means, atol=1e-6)
    separate = hooked_gaps(model, task.test[:30], [hook for part in parts for hook in result.hooks(part)])
    assert result.losses(SET).mean() < min(np.mean(separate), 0.9 * result.losses(SET, "mean").mean())


def test_plain_hooks_give_the_engines_gaps_and_fit_as_well(model, task):
    ours = oa.ablate(model, task, "a1.h2").table
    theirs = plain(model, task, "blocks.1.attn.hook_z[2]").table
    fixed = (ours.method != "optimal").to_numpy()
    np.testing.assert_allclose(theirs.gap[fixed], ours.gap[fixed], rtol=0.005)
    assert (theirs.gap[~fixed].to_numpy() < 1.1 * ours.gap[~fixed].to_numpy()).all()


def test_any_hook_point_is_ablated_as_its_hooks_say(model, task, small_budget, hooked_gaps, tmp_path):
    plain(model, task, POINTS, budget=small_budget, out=tmp_path)
    result = oa.load_run(tmp_path, model, task)
    assert [result.constant(point).shape[1] for point in POINTS] == [32, 1, 32, 8 + 32]
    for point in POINTS:
        expected = hooked_gaps(model, task.test[:6], result.hooks(point))
        assert result.losses(point) == pytest.approx(expected, rel=0.005, abs=1e-6)
    with pytest.raises(ValueError, match="on the engine"):
        result.hooks(POINTS[0], "cf")


def test_a_whole_stream_from_the_twin_gives_the_twins_prediction(model, task, small_budget):
    result = plain(model, task, POINTS[:1], "cf", budget=small_budget)
    with torch.no_grad():
        prompt = task.test[0]
        own, twin = model(torch.tensor([prompt.tokens, prompt.counterfactual]))[:, -1].log_softmax(-1)
    assert result.losses(POINTS[0], "cf")[0] == pytest.approx(float(own.exp() @ (own - twin)), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("blocks.1.hook_resid_mdi", "no hook point .* Nearest: blocks.1.hook_resid_mid"),
        ("blocks.1.attn.hook_pattern", r"laid out as \[prompt, position"),
        ("embed.hook_in", "real numbers"),
        ("blocks.1.attn.hook_z[4]", "below 4"),
        ("blocks.1.hook_mlp_in", "set_use_hook_mlp_in"),
        ("a0.h0+m3", "Unknown component"),
        ("a0.h0+", "Unknown component"),
    ],
)
def test_what_cannot_be_ablated_is_refused(model, task, name, message):
    with pytest.raises(ValueError, match=message):
        oa.ablate(model, task, [name])


def test_another_architecture_is_ablated_and_left_as_it_was(load, small_budget, hooked_gaps):
    model = load("bloom", raw=True)
    task, calls = oa.ioi(model), []
    with model.hooks([("blocks.0.hook_mlp_out", lambda value, hook: calls.append(1))]):
        result = plain(model.train(), task, "a0.h1,m1", budget=small_budget)
        assert model.training
        calls.clear()
        model.eval()(task.tokenize("When Mary"))
    assert calls == [1]
    assert all(parameter.grad is None for parameter in model.parameters())
    expected = hooked_gaps(model, task.test[:6], result.hooks("a0.h1"))
    assert result.losses("a0.h1") == pytest.approx(expected, rel=0.005)


def test_the_other_jobs_refuse_it_by_name(load, documents):
    model = load("bloom", raw=True)
    for job in (
        lambda: oa.find_circuit(model, oa.ioi(model), "cf", 10),
        lambda: oa.trace(model, [("Mary went to", "Mary", "the")] * 5),
        lambda: oa.fit_lens(model, documents),
    ):
        with pytest.raises(ValueError, match=r"Only `ablate` can run .*BloomForCausalLM"):
            job()


def test_a_set_of_every_component_can_be_saved(model, task, small_budget, tmp_path, monkeypatch):
    monkeypatch.setattr("optablate_lite.runs.runner._LONGEST_NAME", 20)
    every = "+".join(f"a{layer}.h{head}" for layer in range(3) for head in range(4))
    result = oa.ablate(model, task, [every], "optimal", budget=small_budget, out=tmp_path)
    assert len(oa.load_run(tmp_path).hooks(every)) == 2 + 3
    assert result.constant(every).shape[1] == 3 * 32
