"""Hooks give the run's number or an error, whatever the tokens, the model and PyTorch's global state."""

import json
import shutil
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch.nn.functional import pad

import optablate_lite as oa

BOS = 0
# In GPT-NeoX, m0 and the embedding read only their own token, so their value at BOS is the same anywhere.
COMPONENTS = ["m0", "a1.h2", "a0.h1+m2"]
POINTS = ["hook_embed", "blocks.1.hook_resid_pre", "blocks.0.mlp.hook_post[5]", "blocks.1.ln1.hook_scale"]
METHODS = ["zero", "mean", "resample", "cf_mean", "optimal", "cf"]


@pytest.fixture(scope="module")
def neox(load):
    return load("gpt_neox")


@pytest.fixture(scope="module")
def folders(neox, task, small_budget, tmp_path_factory):
    """Runs by the engine and by plain hooks, and a copy of each whose manifest does not give BOS."""
    root = tmp_path_factory.mktemp("runs")
    oa.ablate(neox, task, COMPONENTS, budget=small_budget, out=root / "engine")
    with warnings.catch_warnings(action="ignore"):
        oa.ablate(neox, task, POINTS, "mean,optimal", budget=small_budget, out=root / "plain")
    for name in ("engine", "plain"):
        path = shutil.copytree(root / name, root / f"{name}-without-bos") / "manifest.json"
        manifest = json.loads(path.read_text())
        assert manifest["model"].pop("bos") == BOS
        path.write_text(json.dumps(manifest))
    return root


@pytest.fixture(params=["engine", "plain", "engine-without-bos", "plain-without-bos"])
def folder(request, folders):
    return folders / request.param


@pytest.fixture(params=["given the model", "not given the model"])
def ablations(request, folder, neox, task):
    """The hooks of each component and method of a run, with its gap on the first test prompt."""
    bound = request.param == "given the model"
    result = oa.load_run(folder, neox, task) if bound else oa.load_run(folder)
    return [
        (result.hooks(row.component, row.method), result.losses(row.component, row.method)[0])
        for row in result.table.itertuples()
        if bound or row.method not in ("resample", "cf")
    ]


@pytest.fixture(scope="module")
def lens_folder(neox, documents, small_budget, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lenses")
    oa.fit_lens(neox, documents, layers=[1], budget=small_budget, out=folder)
    return folder


def first_prompt(task):
    return torch.tensor([task.test[0].tokens])


def test_one_bos_gives_the_runs_gap(neox, task, ablations, hooked_gaps):
    for hooks, gap in ablations:
        assert hooked_gaps(neox, task.test[:1], hooks) == pytest.approx([gap], rel=0.005, abs=1e-6)


def test_a_missing_or_doubled_bos_and_left_padding_are_refused(neox, task, ablations):
    tokens = first_prompt(task)
    mistakes = [tokens[:, 1:], pad(tokens, (1, 0), value=BOS)]
    for padding in (BOS, 7):
        mistakes.append(torch.cat([pad(tokens, (0, 1), value=BOS), pad(tokens, (1, 0), value=padding)]))
    for hooks, _ in ablations:
        for mistake in mistakes:
            with pytest.raises(ValueError, match="BOS"):
                neox.run_with_hooks(mistake, fwd_hooks=hooks)


@pytest.mark.parametrize(("name", "bound"), [("engine", False), ("engine-without-bos", True)])
def test_a_missing_bos_is_refused_where_the_activations_do_not_show_it(neox, task, folders, name, bound):
    """In real models, some MLPs write nearly the same at the first position whatever its token is."""
    result = oa.load_run(folders / name, neox if bound else None)
    at_bos = torch.tensor(result.constant("m0", "mean")[0])

    def same_at_first_position(output, hook):
        return torch.cat([at_bos.expand_as(output[:, :1]), output[:, 1:]], dim=1)

    hooks = [("blocks.0.hook_mlp_out", same_at_first_position), *result.hooks("m0", "mean")]
    neox.run_with_hooks(first_prompt(task), fwd_hooks=hooks)
    with pytest.raises(ValueError, match="does not start with BOS"):
        neox.run_with_hooks(first_prompt(task)[:, 1:], fwd_hooks=hooks)


def test_generating_with_a_key_value_cache_is_refused(neox, task, ablations):
    for hooks, _ in ablations:
        with neox.hooks(hooks), pytest.raises(ValueError, match=r"BOS|key-value cache"):
            neox.generate(first_prompt(task), max_new_tokens=2, do_sample=False, verbose=False)


def test_tokens_that_start_with_bos_cannot_continue_a_cache(neox, task, ablations):
    tokens = first_prompt(task)
    for hooks, _ in ablations:
        cache = neox.original_model(tokens[:, :3], use_cache=True).past_key_values
        with pytest.raises(ValueError, match="continue a key-value cache"):
            neox.run_with_hooks(tokens, fwd_hooks=hooks, past_key_values=cache)


def test_hooks_can_be_added_one_by_one(neox, task, ablations):
    hooks, _ = ablations[0]
    expected = neox.run_with_hooks(first_prompt(task), fwd_hooks=hooks)
    try:
        for where, hook in hooks:
            neox.add_hook(where, hook)
        assert torch.equal(neox(first_prompt(task)), expected)
    finally:
        neox.reset_hooks()


def test_generating_without_a_cache_ablates_every_step(neox, task, folders):
    hooks = oa.load_run(folders / "engine").hooks("m0", "mean")
    expected = first_prompt(task)
    for _ in range(3):
        following = neox.run_with_hooks(expected, fwd_hooks=hooks)[:, -1:].argmax(-1)
        expected = torch.cat([expected, following], dim=1)
    with neox.hooks(hooks):
        found = neox.generate(
            first_prompt(task), max_new_tokens=3, do_sample=False, use_past_kv_cache=False, verbose=False
        )
    assert found.tolist() == expected.tolist()


def test_donors_of_an_earlier_pass_are_not_used_on_a_residual_stream(neox, task, folders):
    hooks = oa.load_run(folders / "engine", neox, task).hooks("a1.h2", "resample")
    stream = neox.run_with_cache(first_prompt(task))[1]["blocks.1.hook_resid_pre"]
    neox.run_with_hooks(first_prompt(task), fwd_hooks=hooks)
    with pytest.raises(ValueError, match="Run the model on tokens"):
        neox.run_with_hooks(stream, start_at_layer=1, fwd_hooks=hooks)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


STATES = {
    "inference mode": torch.inference_mode,
    "float64": lambda: default_dtype(torch.float64),
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
}


@pytest.mark.parametrize("state", STATES)
def test_another_model_or_mode_is_refused_in_any_state(load, task, folder, state):
    result = oa.load_run(folder)
    others = [(load("gpt_neox", seed=1), name) for name in result.table.component.unique()]
    if folder.name.startswith("engine"):
        others.append((load("gpt_neox", raw=True), "a1.h2"))
    for other, name in others:
        if state == "autocast" and name in POINTS[2:]:  # one number, which rounding hides
            continue
        with STATES[state](), pytest.raises(ValueError, match="do not fit this run"):
            other.run_with_hooks(first_prompt(task), fwd_hooks=result.hooks(name, "mean"))


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("method", METHODS)
def test_hooks_put_in_the_same_values_in_any_state(neox, task, folders, state, method):
    def ablated_values():
        hooks = oa.load_run(folders / "engine", neox, task).hooks("a1.h2", method)
        with neox.hooks(hooks):
            return neox.run_with_cache(first_prompt(task))[1]["blocks.1.attn.hook_z"][0, 1:, 2]

    with STATES[state]():
        found = ablated_values()
    torch.testing.assert_close(found, ablated_values().to(found.dtype), atol=0, rtol=0)


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("name", ["logit", "tuned", "resample", "oca"])
def test_a_lens_gives_the_same_in_any_state(neox, task, lens_folder, state, name):
    stream = neox.run_with_cache(first_prompt(task))[1]["blocks.1.hook_resid_pre"]
    expected = oa.load_run(lens_folder, neox).lens(name)(stream, 1)
    with STATES[state]():
        lens = oa.load_run(lens_folder, neox).lens(name)
        assert torch.equal(lens(stream.clone(), 1), expected)
    stream.requires_grad_()
    lens(stream, 1)[0, -1, 0].backward()
    assert stream.grad.any()
    with torch.no_grad():
        assert not lens(stream, 1).requires_grad
