"""Lenses that go to the tuned-lens package or come from it, and the checkpoints that they belong to."""

import json
import re
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformer_lens
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM
from tuned_lens import TunedLens

import optablate_lite as oa
from optablate_lite.ablation.losses import kl_divergence
from optablate_lite.data.documents import encode_documents, in_turn

MANUAL = Path(__file__).parents[2] / "book/reference/lenses.md"
REPOSITORY = "lab/tiny"
COMMITS = {"main": "a" * 40, "step1": "b" * 40}


@pytest.fixture(scope="module")
def fitted(model, documents, small_budget):
    return oa.fit_lens(model, documents, "tuned", budget=small_budget)


@pytest.fixture(scope="module")
def tokens(task, documents):
    return torch.tensor(in_turn(encode_documents(task.encoder, documents[:3]), 0).tokens)


@pytest.fixture(scope="module")
def score(documents, small_budget):
    def score(model, lens):
        return oa.score_lens(model, documents[:3], lens, "tuned", 1, budget=small_budget).losses("tuned", 1)

    return score


@pytest.fixture
def manuals_lens(model_folder, fitted, tmp_path, monkeypatch):
    """Run the manual's lines as they stand, where "gpt2" is a tiny model. They also let tuned-lens work."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_folder(), "gpt2")
    fitted.export_tuned_lens("my-lens")
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec(next(block for block in blocks if "TunedLens" in block), names)
    yield names["lens"]
    del transformer_lens.HookedTransformer


@pytest.fixture
def hub(model_folder, tmp_path, monkeypatch):
    """An offline cache of the Hub, with two revisions of a model. They differ only in one MLP."""
    repository = tmp_path / "hub" / f"models--{REPOSITORY.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    for revision, commit in COMMITS.items():
        (repository / "refs" / revision).write_text(commit)
        snapshot = shutil.copytree(model_folder(), repository / "snapshots" / commit)
        if revision == "step1":
            plain = AutoModelForCausalLM.from_pretrained(snapshot)
            plain.transformer.h[1].mlp.c_proj.weight.data *= 0.8
            plain.save_pretrained(snapshot)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def load(revision):
        model = TransformerBridge.boot_transformers(REPOSITORY, revision=revision, device="cpu")
        model.enable_compatibility_mode(disable_warnings=True)
        return model.eval()

    return load


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_tuned_lens_still_needs_the_manuals_remedy(model_folder):
    with pytest.raises(ImportError, match="HookedTransformer"):
        TunedLens.from_model(AutoModelForCausalLM.from_pretrained(model_folder()))


def test_an_exported_lens_predicts_the_same_in_the_tuned_lens_package(model, fitted, tokens, manuals_lens):
    streams = AutoModelForCausalLM.from_pretrained("gpt2")(tokens, output_hidden_states=True).hidden_states
    cache = model.run_with_cache(tokens)[1]
    for layer in range(3):
        ours = fitted.lens("tuned")(cache[f"blocks.{layer}.hook_resid_pre"], layer)
        assert torch.allclose(manuals_lens(streams[layer], layer).log_softmax(-1), ours, atol=1e-4)
    written = json.loads(Path("my-lens/config.json").read_text())
    assert written["unembed_hash"] == manuals_lens.unembed.unembedding_hash()
    with pytest.raises(ValueError, match="is not empty"):
        fitted.export_tuned_lens("my-lens")


def test_an_exported_lens_goes_by_the_weights_and_not_by_the_name(
    model, load, model_folder, fitted, score, tmp_path
):
    fitted.export_tuned_lens(tmp_path / "lens")
    renamed = oa.load_model(shutil.copytree(model_folder(), tmp_path / "renamed"), "cpu")
    for same in (model, load(raw=True), renamed):
        assert score(same, tmp_path / "lens") == pytest.approx(score(model, fitted), rel=1e-3)
    namesake = oa.load_model(shutil.copytree(model_folder(seed=1), tmp_path / model_folder().name), "cpu")
    with pytest.raises(ValueError, match=r"another checkpoint of tiny-gpt2-0: .* has other weights"):
        score(namesake, tmp_path / "lens")
    edit_config(tmp_path / "lens", optablate_model="damaged")
    with pytest.raises(ValueError, match="does not hold a tuned lens"):
        score(model, tmp_path / "lens")


def test_an_exported_lens_records_its_revision(hub, documents, small_budget, score, tmp_path):
    oa.fit_lens(hub("step1"), documents, "tuned", budget=small_budget).export_tuned_lens(tmp_path / "lens")
    assert json.loads((tmp_path / "lens/config.json").read_text())["base_model_revision"] == COMMITS["step1"]
    with pytest.raises(ValueError, match=f"another checkpoint of {REPOSITORY} .revision {COMMITS['step1']}"):
        score(hub("main"), tmp_path / "lens")


@pytest.mark.usefixtures("manuals_lens")
def test_a_lens_saved_by_the_tuned_lens_package_scores_the_same_here(
    load, model_folder, tokens, score, tmp_path
):
    plain = AutoModelForCausalLM.from_pretrained(model_folder()).requires_grad_(False)
    theirs = TunedLens.from_model(plain).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for parameter in theirs.layer_translators.parameters():
        parameter.normal_(std=0.2, generator=generator)
    theirs.save(tmp_path / "uncentred")
    with pytest.warns(UserWarning, match="reads the mean of the stream"):
        score(load(), tmp_path / "uncentred")
    for translator in theirs:
        translator.weight -= translator.weight.mean(1, keepdim=True)
    theirs.save(tmp_path)
    output = plain(tokens, output_hidden_states=True)
    expected = kl_divergence(
        output.logits.log_softmax(-1), theirs(output.hidden_states[1], 1).log_softmax(-1)
    )
    for raw in (False, True):
        assert score(load(raw=raw), tmp_path) == pytest.approx(expected[:, -1].tolist(), rel=0.005)
    with pytest.raises(ValueError, match=r"lens for .*tiny-gpt2-0, of 3 layers by 32, not for tiny-gpt2-1"):
        score(load(seed=1), tmp_path)
    (tmp_path / "params.pt").write_text("damaged")
    with pytest.raises(ValueError, match="does not hold a tuned lens"):
        score(load(), tmp_path)


@pytest.mark.usefixtures("manuals_lens")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_packages_hash_tells_checkpoints_of_one_name_apart(load, model_folder, score, tmp_path, dtype):
    TunedLens.from_model(AutoModelForCausalLM.from_pretrained(model_folder(), dtype=dtype)).save(tmp_path)
    score(load(), tmp_path)
    edit_config(tmp_path, base_model_name_or_path="tiny-gpt2-1")
    for raw in (False, True):
        with pytest.raises(ValueError, match="its unembed_hash is not this model's"):
            score(load(raw=raw, seed=1), tmp_path)


@pytest.mark.usefixtures("manuals_lens")
def test_the_packages_revision_tells_checkpoints_of_one_hash_apart(hub, score, tmp_path):
    plain = AutoModelForCausalLM.from_pretrained(REPOSITORY, revision="step1")
    TunedLens.from_model(plain, model_revision="step1").save(tmp_path)
    score(hub("step1"), tmp_path)
    with pytest.raises(ValueError, match=r"\(revision step1\): this model predicts differently"):
        score(hub("main"), tmp_path)
    edit_config(tmp_path, base_model_revision="step2", unembed_hash=None)
    with pytest.raises(ValueError, match=r"revision step2 of lab/tiny, which cannot be downloaded"):
        score(hub("main"), tmp_path)
    edit_config(tmp_path, base_model_revision=None)
    score(hub("main"), tmp_path)
