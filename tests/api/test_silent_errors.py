"""Ways in which `ablate` could give a wrong number without a word."""

import json
from contextlib import contextmanager

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import optablate_lite as oa
from optablate_lite.data.task import without_strays

pytestmark = pytest.mark.filterwarnings("ignore:Using plain hooks", "ignore:For . component")


@pytest.fixture(scope="module")
def texts(task):
    return [prompt.text for prompt in task.train[:125]]


@pytest.fixture(scope="module")
def own(model, texts):
    return oa.Task.from_prompts(model, texts[:95], test_prompts=texts[95:])


def late_hook(z, hook):
    return z * (torch.arange(z.shape[1]) < 16)[:, None, None]


def test_a_hook_on_late_positions_is_part_of_the_model(model, own, hooked_gaps):
    with model.hooks([("blocks.1.attn.hook_z", late_hook)]):
        result = oa.ablate(model, own, "m0", "zero")
        with pytest.raises(ValueError, match="differ from its own"):
            oa.find_circuit(model, own, "mean", 20)
    hooks = [("blocks.1.attn.hook_z", late_hook)]
    with torch.no_grad():
        prompt = max(own.test, key=lambda prompt: len(prompt.tokens))
        tokens = torch.tensor([prompt.tokens])
        full = model.run_with_hooks(tokens, fwd_hooks=hooks)[0, -1].log_softmax(-1)
        ablated = model.run_with_hooks(tokens, fwd_hooks=hooks + result.hooks("m0", "zero"))[0, -1]
    expected = float(full.exp() @ (full - ablated.log_softmax(-1)))
    assert result.losses("m0", "zero")[own.test.index(prompt)] == pytest.approx(expected, rel=1e-3)


def test_a_hook_on_one_rare_token_is_noticed(model, texts):
    task = oa.Task.from_prompts(model, [*texts, "?" + texts[0][4:]])
    rare, other = model.tokenizer.convert_tokens_to_ids(["?", "!"])
    swap = [("embed.hook_in", lambda tokens, hook: tokens.masked_fill(tokens == rare, other))]
    with model.hooks(swap):
        assert oa.ablate(model, task, "m0", "zero").manifest["options"]["plain_hooks"]
    assert "plain_hooks" not in oa.ablate(model, task, "m0", "zero").manifest["options"]


def test_rotary_frequencies_that_change_with_length_give_the_models_own_gaps(
    model_folder, hooked_gaps, tmp_path
):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 2.0, "attention_factor": 1.0}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "original_max_position_embeddings": 18}
    AutoModelForCausalLM.from_pretrained(model_folder("llama"), rope_parameters=rope).save_pretrained(
        tmp_path
    )
    AutoTokenizer.from_pretrained(model_folder("llama")).save_pretrained(tmp_path)
    model = oa.load_model(tmp_path, "cpu")
    task = oa.ioi(model)
    assert {len(prompt.tokens) > 18 for prompt in task.test[:15]} == {True, False}
    result = oa.ablate(model, task, "m1", "zero", budget=oa.Budget("quick", test_prompts=15))
    expected = hooked_gaps(model, task.test[:15], result.hooks("m1", "zero"))
    assert result.losses("m1", "zero").tolist() == pytest.approx(expected, rel=1e-3)


def test_a_folder_is_not_reused_after_the_loss_has_changed(model, own, tmp_path):
    def run(direction):
        def loss(full, ablated):
            first, second = (full, ablated)[::direction]
            return (first.exp() * (first - second)).sum(-1)

        return oa.ablate(model, own, "m2", "mean", loss=loss, out=tmp_path).table.gap[0]

    assert run(1) == run(1)
    with pytest.raises(ValueError, match=r"other settings \(.*loss"):
        run(-1)


def test_a_folder_is_not_reused_after_one_prompts_answer_has_changed(model, own, tmp_path):
    answers = dict.fromkeys((prompt.text for prompt in own.test), 5)

    def loss(full, ablated, prompts):
        return -ablated[range(len(prompts)), [answers.get(prompt.text, 5) for prompt in prompts]]

    oa.ablate(model, own, "m2", "mean", loss=loss, out=tmp_path)
    answers[own.test[-1].text] = 9
    with pytest.raises(ValueError, match=r"other settings \(loss\)"):
        oa.ablate(model, own, "m2", "mean", loss=loss, out=tmp_path)


@pytest.mark.parametrize("component", ["m2", "blocks.1.hook_resid_pre"])
def test_a_folder_is_not_reused_after_any_one_embedding_has_changed(model_folder, own, tmp_path, component):
    model = oa.load_model(model_folder("gpt_neox"), "cpu")
    oa.ablate(model, own, component, "mean", out=tmp_path)
    model.original_model.get_input_embeddings().weight.data[own.test[-1].tokens[-2]] *= 1.05
    with pytest.raises(ValueError, match=r"other settings \(model\)"):
        oa.ablate(model, own, component, "mean", out=tmp_path)


def test_a_folder_is_not_reused_after_a_hook_was_added(model, own, tmp_path):
    oa.ablate(model, own, "blocks.0.hook_mlp_out", "mean", out=tmp_path)
    with model.hooks([("blocks.1.attn.hook_z", late_hook)]), pytest.raises(ValueError, match=r"\(model\)"):
        oa.ablate(model, own, "blocks.0.hook_mlp_out", "mean", out=tmp_path)


def cut(path):
    path.write_text(path.read_text()[: path.read_text().index("0.") + 3])


def save_from_a_spreadsheet(path):
    pd.read_csv(path).round(2).to_csv(path, sep=";", index=False)


@pytest.mark.parametrize(
    ("damage", "checksums"), [(cut, True), (save_from_a_spreadsheet, True), (cut, False)]
)
def test_a_table_that_has_changed_is_refused_and_left_as_it_is(model, own, tmp_path, damage, checksums):
    oa.ablate(model, own, "m2", "mean", out=tmp_path)
    if not checksums:
        manifest = json.loads((tmp_path / "manifest.json").read_text())
        del manifest["checksums"]
        (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    damage(table := tmp_path / "gaps.csv")
    damaged = table.read_bytes()
    for reopen in (lambda: oa.load_run(tmp_path), lambda: oa.ablate(model, own, "m2", "mean", out=tmp_path)):
        with pytest.raises(ValueError, match=r"gaps\.csv is missing or damaged"):
            reopen()
    assert table.read_bytes() == damaged


def test_a_few_short_prompts_move_no_gap(model, texts, own, hooked_gaps):
    strays = ["Hello", "Mary", "Then the", "When John and", "A"]
    with_strays = oa.Task.from_prompts(model, [*texts[:95], *strays], test_prompts=texts[95:])
    results = [oa.ablate(model, task, "m0", "mean,resample") for task in (own, with_strays)]
    assert results[1].constant("m0", "mean") == pytest.approx(results[0].constant("m0", "mean"), abs=1e-5)
    assert results[1].manifest["samples"]["strays"] == 5
    usual, found = (result.table for result in results)
    assert (abs(found.gap - usual.gap) <= 2 * usual.stderr).all()
    by_hooks = hooked_gaps(model, own.test[:3], results[1].hooks("m0", "resample"))
    assert by_hooks == pytest.approx(results[1].losses("m0", "resample")[:3], rel=0.005)


def test_short_prompts_that_are_more_than_one_in_twenty_are_kept(model, texts):
    task = oa.Task.from_prompts(model, [*texts[:94], *"abcdef"], test_prompts=texts[95:])
    assert without_strays(task) == task


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def rounded_products():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


STATES = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "float64": lambda: default_dtype(torch.float64),
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "tf32": rounded_products,
    "inference": torch.inference_mode,
}


@pytest.fixture(scope="module")
def every_job(task, model, facts_of, documents, small_budget):
    """A function from a model to the numbers of each kind of job."""
    facts, options = facts_of(model), {"budget": small_budget, "progress": False}

    def run(model):
        lenses = oa.fit_lens(model, documents, "tuned,oca", 2, **options)
        return [
            oa.ablate(model, task, "a0.h1", **options).tables["curves"].validation.tolist(),
            oa.ablate(model, task, "blocks.1.hook_resid_pre", **options).tables["curves"].validation.tolist(),
            oa.find_circuit(model, task, "optimal", 150, **options).table.gap.tolist(),
            oa.trace(model, facts, "attn", "last", 1, **options).table.p_restored.tolist(),
            lenses.table.kl.tolist(),
            oa.lens_faithfulness(model, documents, lenses, **options).table.value.tolist(),
        ]

    return run, run(model)


@pytest.mark.parametrize("state", STATES)
def test_torchs_global_state_changes_no_number(model_folder, every_job, state):
    run, expected = every_job
    with STATES[state]():
        assert run(oa.load_model(model_folder(), "cpu")) == expected


def test_a_model_that_its_user_loaded_in_inference_mode_gives_the_same_numbers(model_folder, load, every_job):
    from transformer_lens.model_bridge import TransformerBridge

    run, _ = every_job
    with torch.inference_mode():
        model = TransformerBridge.boot_transformers(str(model_folder()), device="cpu").eval()
    before = list(map(id, model.parameters()))
    assert run(model) == run(load(raw=True))
    assert list(map(id, model.parameters())) == before
