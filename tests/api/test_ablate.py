import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import optablate_lite as oa

METHODS = ["zero", "mean", "resample", "cf_mean", "optimal", "cf"]
TEXTS = [f"Then {name} walked to the" for name in "abcdefghij"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs") / "run"


@pytest.fixture(scope="module")
def result(model, task, small_budget, folder):
    return oa.ablate(model, task, ["a1.h2", "m0"], budget=small_budget, out=folder)


def test_hooks_reproduce_every_gap(any_model, small_budget, hooked_gaps):
    task = oa.ioi(any_model)
    result = oa.ablate(any_model, task, ["a0.h3", "m1", "a2.h0"], budget=small_budget)
    for row in result.table.itertuples():
        found = hooked_gaps(any_model, task.test[:2], result.hooks(row.component, row.method))
        assert found == pytest.approx(result.losses(row.component, row.method)[:2], rel=0.005)


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "llama"])
def test_compatibility_mode_changes_no_gap(load, task, small_budget, architecture):
    methods = [method for method in METHODS if method != "optimal"]
    tables = [
        oa.ablate(load(architecture, raw), task, "a0.h3,m1", methods, budget=small_budget).table
        for raw in (False, True)
    ]
    pd.testing.assert_frame_equal(*tables, rtol=1e-3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_constants_are_fitted_even_where_the_caller_has_turned_gradients_off(
    model, task, small_budget, result, mode
):
    with mode():
        table = oa.ablate(model, task, ["a1.h2", "m0"], budget=small_budget).table
    pd.testing.assert_frame_equal(table, result.table)


def test_the_table_summarises_the_losses(result):
    assert result.table.method.tolist() == METHODS * 2
    for row in result.table.itertuples():
        losses = pd.Series(result.losses(row.component, row.method))
        assert (row.gap, row.stderr, row.n) == pytest.approx((losses.mean(), losses.sem(), 6), rel=1e-5)
        assert pd.isna(row.winner) == pd.isna(row.train_prompts) == (row.method != "optimal")
    assert [label.get_text() for label in result.plot(top=1).axes[0].get_yticklabels()] == ["m0"]


@pytest.mark.parametrize("method", METHODS)
@torch.no_grad()
def test_hooks_work_on_a_batch_padded_on_the_right(model, task, result, method):
    prompts = [torch.tensor(prompt.tokens) for prompt in task.test[:4]]
    hooks = result.hooks("a1.h2", method)
    together = model.run_with_hooks(torch.nn.utils.rnn.pad_sequence(prompts, True, 0), fwd_hooks=hooks)
    for prompt, logits in zip(prompts, together, strict=True):
        alone = model.run_with_hooks(prompt[None], fwd_hooks=hooks)[0]
        torch.testing.assert_close(logits[: len(prompt)], alone, atol=1e-4, rtol=0)


def test_hooks_refuse_what_they_cannot_ablate_rightly(model, load, task, result):
    tokens = task.tokenize("Then the park")
    for other, given in [(model, tokens[:, 1:]), (load(seed=1), tokens)]:
        with pytest.raises(ValueError, match="do not fit this run"):
            other.run_with_hooks(given, fwd_hooks=result.hooks("a1.h2"))
    with pytest.raises(ValueError, match="has no counterfactual"):
        model.run_with_hooks(tokens, fwd_hooks=result.hooks("a1.h2", "cf"))
    with pytest.raises(ValueError, match=r"no component 'm1'\. It has: a1\.h2, m0"):
        result.hooks("m1")


def test_a_saved_run_gives_the_same_table_and_hooks(load, task, result, folder, hooked_gaps):
    raw = load(raw=True)
    opened = oa.load_run(folder, raw, task)
    pd.testing.assert_frame_equal(opened.table, result.table)
    for method in ("optimal", "resample"):
        found = hooked_gaps(raw, task.test[:6], opened.hooks("a1.h2", method))
        assert found == pytest.approx(result.losses("a1.h2", method), rel=0.005)


def test_a_saved_run_refuses_another_model_or_task(model, load, result, folder):
    with pytest.raises(ValueError, match="tiny-gpt2-1 has other weights"):
        oa.load_run(folder, load(seed=1))
    with pytest.raises(ValueError, match="other prompts"):
        oa.load_run(folder, model, oa.ioi(model, seed=1))
    with pytest.raises(ValueError, match="the model and the task"):
        oa.load_run(folder).hooks("m0", "cf")


def test_a_folder_holds_no_path_and_opens_without_torch(result, folder, model_folder):
    manifest = (folder / "manifest.json").read_text()
    assert sorted(path.name for path in folder.iterdir()) == sorted(
        [*json.loads(manifest)["files"], "manifest.json", "report.html"]
    )
    assert str(folder.parent) not in manifest
    assert str(model_folder().parent) not in manifest
    code = "import sys, optablate_lite.cli; optablate_lite.load_run(sys.argv[1]).table; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code, folder], text=True).split()


def test_given_test_prompts_are_all_scored_and_a_long_one_uses_the_last_constant(model, small_budget):
    task = oa.Task.from_prompts(model, TEXTS, test_prompts=[text + " park to the" for text in TEXTS])
    result = oa.ablate(model, task, ["m0"], ["mean"], budget=small_budget)
    assert (result.table.n[0], result.manifest["samples"]["means"]) == (10, 10)
    with torch.no_grad(), model.hooks(result.hooks("m0", "mean")):
        values = model.run_with_cache(torch.tensor([task.test[0].tokens]))[1]["blocks.0.hook_mlp_out"][0]
    np.testing.assert_array_equal(values[-4:], [result.constant("m0", "mean")[-1]] * 4)


def test_with_too_few_prompts_the_mean_wins_and_the_user_is_told(model, small_budget):
    task = oa.Task.from_prompts(model, TEXTS[:2], test_prompts=TEXTS[2:])
    with pytest.warns(UserWarning, match="'optimal' is the mean.*give more prompts"):
        table = oa.ablate(model, task, ["m0"], budget=small_budget).table.set_index("method")
    assert table.index.tolist() == ["zero", "mean", "resample", "optimal"]
    assert table.loc["optimal", ["gap", "winner", "train_prompts"]].tolist() == [table.gap["mean"], "mean", 2]


def test_a_loss_can_read_the_prompts_and_the_full_models_is_subtracted(model, task, small_budget):
    def wrong(full, ablated, prompts):
        return -ablated[range(len(prompts)), [prompt.answer for prompt in prompts]]

    result, prompt = oa.ablate(model, task, ["m0"], ["zero"], loss=wrong, budget=small_budget), task.test[4]
    with torch.no_grad():
        runs = (
            model.run_with_hooks(task.tokenize(prompt.text), fwd_hooks=h)
            for h in ([], result.hooks("m0", "zero"))
        )
        full, ablated = (float(logits[0, -1].log_softmax(-1)[prompt.answer]) for logits in runs)
    assert result.losses("m0", "zero")[4] == pytest.approx(full - ablated, rel=0.005)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"methods": ["average"]}, "Unknown method 'average'. Choose from: zero, mean"),
        ({"methods": ["cf"]}, "needs a counterfactual"),
        ({"components": ["a3.h0"]}, "a0.h0 to a2.h3"),
        ({"task": TEXTS}, "Task.from_prompts"),
        ({"constants": "one"}, "per_position, shared"),
        ({"budget": "huge"}, "quick, book, paper"),
        ({"optimizer": "sgd"}, "fast, adam"),
        ({"loss": lambda full, ablated: ablated.sum()}, "one number for each prompt"),
        ({"loss": lambda full, ablated: ablated[:, 0].log()}, "NaN or infinite"),
        ({"loss": lambda full, ablated: ablated.argmax(-1).float()}, "needs a loss with a gradient"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(model, tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        oa.ablate(model, out=tmp_path / "run", **{"task": oa.Task.from_prompts(model, TEXTS)} | arguments)
    assert not (tmp_path / "run").exists()


@pytest.mark.filterwarnings("ignore:For 1 component")
def test_the_model_and_the_global_seed_are_left_as_they_were(load, task, small_budget):
    model = load(raw=True).train()

    def state():
        weights = [(p.sum().item(), p.requires_grad, p.grad) for p in model.parameters()]
        hooks = [point.has_hooks() for point in model.hook_dict.values()]
        return weights, hooks, [module.training for module in model.modules()], torch.get_rng_state().tolist()

    before = state()
    oa.ablate(model, task, ["m0"], budget=small_budget)
    after = state()
    model.eval()
    assert after == before


def test_a_slightly_edited_model_is_another_model(model_folder, task, small_budget, result, folder):
    edited = oa.load_model(model_folder(), "cpu")
    edited.blocks[1].mlp.b_out.data[0] += 0.3
    with pytest.raises(ValueError, match=r"other settings \(model\)"):
        oa.ablate(edited, task, ["a1.h2", "m0"], budget=small_budget, out=folder)
    with pytest.raises(ValueError, match="other weights"):
        oa.load_run(folder, edited)


def test_a_numpy_seed_is_the_same_seed(model, small_budget, result):
    seed = np.int64(0)
    again = oa.ablate(model, oa.ioi(model, seed), ["a1.h2", "m0"], budget=small_budget, seed=seed)
    pd.testing.assert_frame_equal(again.table, result.table)
    assert oa.Task.from_prompts(model, TEXTS, seed=seed).test == oa.Task.from_prompts(model, TEXTS).test


@pytest.mark.parametrize("method", ["mean", "resample"])
def test_hooks_refuse_padding_on_the_left(model, task, result, method):
    tokens = torch.nn.functional.pad(task.tokenize("Then the park"), (1, 0))
    with pytest.raises(ValueError, match="BOS twice"):
        model.run_with_hooks(tokens, fwd_hooks=result.hooks("m0", method))
