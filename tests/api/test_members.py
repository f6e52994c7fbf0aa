"""Positions, neurons, directions and features, each against hooks that are written out here."""

import numpy as np
import pytest
import torch

import optablate_lite as oa

pytestmark = pytest.mark.filterwarnings("ignore:For . component")
STREAM = "blocks.1.hook_resid_pre"
VECTORS = torch.randn(6, 32, generator=torch.Generator().manual_seed(0))


class Dictionary(torch.nn.Module):
    """With the attributes of an SAELens dictionary. Its features overlap, and do not reconstruct."""

    def __init__(self, threshold=0.1):
        super().__init__()
        self.W_dec = torch.nn.Parameter(VECTORS / 6)
        self.threshold = threshold

    def encode(self, activations):
        return (activations @ self.W_dec.T - self.threshold).relu()


@torch.no_grad()
def activation(model, tokens, hook):
    return model.run_with_cache(torch.tensor([tokens]), names_filter=hook)[1][hook][0]


def gap(model, prompt, hooked_gaps, point, change):
    """`change` takes and gives the `[position, ...]` activation at a hook point."""
    return hooked_gaps(model, [prompt], [(point, lambda value, hook: change(value[0].clone())[None])])[0]


def name_position(prompt, token, which):
    return [position for position, each in enumerate(prompt.tokens) if each == token][which]


PLACES = {
    "3": lambda prompt: 3,
    "last": lambda prompt: len(prompt.tokens) - 1,
    "io": lambda prompt: name_position(prompt, prompt.answer, 0),
    "s2": lambda prompt: name_position(prompt, prompt.distractor, -1),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_place_has_one_constant_from_its_own_tokens_and_only_they_change(
    model, task, small_budget, hooked_gaps, place
):
    name, point, at = f"m0@{place}", "blocks.0.hook_mlp_out", PLACES[place]
    result = oa.ablate(model, task, name, "mean,cf", budget=small_budget)
    mean = torch.stack([activation(model, each.tokens, point)[at(each)] for each in task.train[:30]]).mean(0)
    np.testing.assert_allclose(result.constant(name, "mean")[1:], mean[None], atol=1e-5)
    for index, prompt in enumerate(task.test[:3]):
        position = torch.tensor([at(prompt)])
        donated = activation(model, prompt.counterfactual, point)[position]
        for method, new in (("mean", mean[None]), ("cf", donated)):
            expected = gap(
                model, prompt, hooked_gaps, point, lambda x, p=position, n=new: x.index_copy(0, p, n)
            )
            assert result.losses(name, method)[index] == pytest.approx(expected, rel=0.005, abs=1e-7)


def test_a_neuron_is_its_value_after_the_activation(any_model, small_budget, hooked_gaps):
    task = oa.ioi(any_model)
    result = oa.ablate(any_model, task, "m1.n5,m2.n7", "zero", budget=small_budget)
    for layer, neuron in ((1, 5), (2, 7)):

        def zeroed(neurons, neuron=neuron):
            neurons[1:, neuron] = 0
            return neurons

        point = f"blocks.{layer}.mlp.hook_post"
        expected = [gap(any_model, prompt, hooked_gaps, point, zeroed) for prompt in task.test[:6]]
        assert result.losses(f"m{layer}.n{neuron}", "zero") == pytest.approx(expected, rel=0.005, abs=1e-7)
    assert "plain_hooks" not in result.manifest["options"]


@pytest.mark.filterwarnings("ignore:Using plain hooks")
@pytest.mark.parametrize("point", [STREAM, "blocks.1.hook_attn_out", "blocks.2.hook_resid_post"])
def test_zeroing_a_subspace_projects_it_out_of_the_models_own_activation(
    any_model, small_budget, hooked_gaps, point
):
    task = oa.ioi(any_model)
    subspace = oa.Direction(point, [3 * VECTORS[0], VECTORS[0] + VECTORS[1]])
    result = oa.ablate(any_model, task, [subspace], "zero", budget=small_budget)
    projection = torch.linalg.pinv(VECTORS[:2]) @ VECTORS[:2]

    def projected(stream):
        stream[1:] -= stream[1:] @ projection
        return stream

    expected = [gap(any_model, prompt, hooked_gaps, point, projected) for prompt in task.test[:6]]
    assert result.losses(subspace, "zero") == pytest.approx(expected, rel=0.005, abs=1e-7)


def test_features_move_along_their_decoder_rows_by_their_values_before_any_moved(
    model, task, small_budget, hooked_gaps
):
    dictionary = Dictionary()
    features = oa.Features(STREAM, dictionary)
    both = features[1] + features[4]
    result = oa.ablate(model, task, both, "zero,optimal", budget=small_budget)

    def without(stream):
        stream[1:] -= dictionary.encode(stream[1:])[:, [1, 4]] @ dictionary.W_dec[[1, 4]]
        return stream

    expected = [gap(model, prompt, hooked_gaps, STREAM, without) for prompt in task.test[:6]]
    assert result.losses(both, "zero") == pytest.approx(expected, rel=0.005, abs=1e-7)
    assert max(expected) > 1e-4
    assert "plain_hooks" not in result.manifest["options"]
    assert dictionary.W_dec.grad is None


@pytest.fixture(scope="module")
def features():
    return oa.Features(STREAM, Dictionary().encode, VECTORS / 6, name="sae")


@pytest.fixture(scope="module")
def every_kind(features):
    direction = oa.Direction("blocks.0.mlp.hook_post", torch.arange(128.0).sin(), name="wave")
    mixed = "a0.h1" + direction @ 4 + features[2] @ "s2" + "m2.n3@last"
    return ["a1.h2@last", "m0@s1", "m1.n5", direction, features[3], mixed, "a0.h0@2+a0.h0@5"]


def test_every_kind_is_saved_and_comes_back_as_hooks_and_is_scored_again(
    model, task, small_budget, hooked_gaps, tmp_path, features, every_kind
):
    oa.ablate(model, task, every_kind, budget=small_budget, out=tmp_path)
    result = oa.load_run(tmp_path, model, task, features)
    assert len(result.table) == 6 * len(every_kind)
    for row in result.table.itertuples():
        expected = hooked_gaps(model, task.test[:2], result.hooks(row.component, row.method))
        assert result.losses(row.component, row.method)[:2] == pytest.approx(expected, rel=0.005, abs=1e-7), (
            row
        )
    again = oa.score_constants(model, task, tmp_path, features=features, budget=small_budget)
    assert again.wide().optimal.tolist() == pytest.approx(result.wide().optimal.tolist(), rel=1e-4)

    with pytest.raises(ValueError, match="does not hold its encoder"):
        oa.load_run(tmp_path, model).hooks("sae.f3")
    other = oa.Features(STREAM, Dictionary(threshold=0.7), name="sae")
    with pytest.raises(ValueError, match="other dictionaries"):
        oa.score_constants(model, task, tmp_path, features=other)


@pytest.mark.parametrize("optimizer", ["fast", "adam"])
def test_a_placed_member_keeps_one_vector_beside_one_that_has_many(model, task, optimizer):
    budget = oa.Budget(steps=40, test_prompts=30)
    result = oa.ablate(model, task, "m2@last+a0.h1", "mean,optimal", optimizer=optimizer, budget=budget)
    constant = result.constant("m2@last+a0.h1")
    assert result.table.winner[1] == "gradient_steps", result.tables["curves"]
    np.testing.assert_allclose(constant[2:, :32], constant[1:-1, :32], atol=1e-5)
    assert abs(constant[2, 32:] - constant[1, 32:]).max() > 0.01


def test_the_fit_at_a_place_beats_the_mean(model, task):
    result = oa.ablate(model, task, "m2@last", "mean,optimal")
    assert result.compare(("m2@last", "optimal"), ("m2@last", "mean")).high < 0


def test_wildcards_stand_for_each_in_turn(model, task, small_budget):
    table = oa.ablate(model, task, "A1.*@last, m*", "zero", budget=small_budget).table
    assert table.component.tolist() == ["m0", "m1", "m2", *(f"a1.h{head}@last" for head in range(4))]


@pytest.mark.parametrize(
    ("component", "message"),
    [
        ("m0@0", "position 0 is BOS"),
        ("m0@-1", "After @ comes last"),
        ("m0@40", "has no position 40"),
        ("m0@verb", "no span 'verb'. It has: last, io, s1, s2"),
        ("m0.n128", r"neurons m0\.n0 to m2\.n127"),
        (lambda: oa.Direction(STREAM, torch.ones(31)), "vectors of 31 numbers, and .* has 32"),
        (lambda: oa.Direction(STREAM, [VECTORS[0], 2 * VECTORS[0]]), "combination"),
        (lambda: oa.Direction(STREAM, torch.zeros(32)), "is zero"),
        (lambda: oa.Direction("blocks.7.hook_resid_pre", VECTORS[0]), "no hook point"),
        (lambda: oa.Direction(STREAM, VECTORS[0]) + oa.Direction(STREAM, VECTORS[1]), "not orthogonal"),
        (lambda: [oa.Direction(STREAM, vector, name="one") for vector in VECTORS], "are called one"),
        (lambda: oa.Features(STREAM, Dictionary().encode, VECTORS[:5])[0], "must give 5 values"),
        (lambda: oa.Features(STREAM, Dictionary())[6], "features 0 to 5"),
    ],
)
def test_a_bad_component_is_refused_before_any_file(model, task, tmp_path, component, message):
    with pytest.raises(ValueError, match=message):
        oa.ablate(model, task, component() if callable(component) else component, out=tmp_path)
    assert not list(tmp_path.iterdir())


def test_another_vector_under_the_same_name_is_another_run(model, task, small_budget, tmp_path):
    def run(vector):
        direction = oa.Direction(STREAM, vector, name="mine")
        oa.ablate(model, task, direction, "zero", budget=small_budget, out=tmp_path)

    run(VECTORS[0])
    with pytest.raises(ValueError, match="other settings"):
        run(VECTORS[1])
