import gc
import itertools
import json
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

import optablate_lite as oa
from optablate_lite.data import documents as corpus
from optablate_lite.data.documents import encode_documents, in_turn
from optablate_lite.experiments import lenses as experiments
from optablate_lite.experiments.reproduce import reproduce
from optablate_lite.experiments.request import Request
from optablate_lite.lenses import fit
from optablate_lite.lenses.budgets import BUDGETS
from optablate_lite.lenses.job import LensStudy
from optablate_lite.minimal import kl_divergence
from optablate_lite.runs import units


@pytest.fixture(scope="module")
def folder(model, documents, small_budget, tmp_path_factory):
    out = tmp_path_factory.mktemp("lenses")
    oa.fit_lens(model, documents, budget=small_budget, out=out)
    return out


@pytest.fixture(scope="module")
def tokens(task, documents):
    return torch.tensor(in_turn(encode_documents(task.encoder, documents[:3]), 0).tokens)


def test_no_seed_tests_on_documents_that_another_trains_on(model, documents, small_budget):
    fitting = LensStudy(model, documents, BUDGETS[small_budget], 0, ["fit", "score"]).windows
    later = LensStudy(model, documents[::-1], BUDGETS[small_budget], 1, ["fit", "score"]).windows
    seen = {*fitting["train"].tokens, *fitting["validation"].tokens}
    assert not seen & set(later["test"].tokens)
    assert later["test"].tokens != fitting["test"].tokens


def test_learning_beats_each_lenss_untrained_form_at_every_layer(model, documents, small_budget, monkeypatch):
    # A random model's positions have nothing in common, so the lenses learn at the one where they are scored.
    budget = replace(
        BUDGETS[small_budget],
        positions=1,
        train_windows=4000,
        validation_windows=1000,
        test_windows=500,
    )
    monkeypatch.setitem(BUDGETS, "last", budget)
    rng = np.random.default_rng(0)
    words = " ".join(documents).split()
    result = oa.fit_lens(model, [" ".join(rng.choice(words, 400)) for _ in range(400)], budget="last")
    kl = result.table.pivot(index="layer", columns="lens", values="kl")
    assert (kl.oca < kl["mean"]).all()
    assert (kl["mean"] < kl["resample"]).all()
    assert (kl.tuned < kl.logit).all()
    curves = result.tables["curves"].groupby(["lens", "layer"]).validation
    assert (curves.min() < curves.first()).all()


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("name", ["logit", "tuned", "mean", "oca"])
def test_a_lens_on_a_transformerlens_cache_gives_the_scored_losses(
    load, folder, documents, tokens, raw, name
):
    model = load(raw=raw)
    logits, cache = model.run_with_cache(tokens)
    read = oa.load_run(folder, model).lens(name)(cache["blocks.1.hook_resid_pre"], 1)
    expected = oa.score_lens(model, documents[:3], folder, name, 1).losses(name, 1)
    kl = kl_divergence(logits[:, -1].log_softmax(-1), read[:, -1])
    assert kl.tolist() == pytest.approx(expected, rel=0.005)


def test_the_logit_lens_is_the_models_own_unembedding(any_model, documents, small_budget, tokens):
    stream = any_model.run_with_cache(tokens)[1]["blocks.2.hook_resid_pre"]
    lens = oa.score_lens(any_model, documents[:3], lenses="logit").lens("logit")
    assert torch.allclose(
        lens(stream, 2), any_model.unembed(any_model.ln_final(stream)).log_softmax(-1), atol=1e-4
    )


def test_faithfulness_has_each_lens_intervention_and_metric(model, folder, documents, small_budget):
    result = oa.lens_faithfulness(model, documents, folder, layers=2, budget=small_budget)
    table = result.table
    assert len(table.drop_duplicates(["lens", "intervention", "metric"])) == len(table) == 2 * 5 * 2
    assert (table.low < table.high).all()
    assert table.query("lens == 'oca' and metric == 'direction_similarity'").value.between(0.5, 1).all()
    assert len(result.plot().axes) == 10
    rows = result.responses().query("lens == 'tuned' and intervention == 'project_basis'")
    both = np.log(rows.model_shift).corr(np.log(rows.lens_shift)), rows.cosine.mean()
    assert list(table.query("lens == 'tuned' and intervention == 'project_basis'").value) == pytest.approx(
        both, abs=1e-4
    )


def test_an_interrupted_fit_resumes_to_the_same_bytes(
    model, folder, documents, small_budget, tmp_path, monkeypatch
):
    calls = itertools.count()

    def interrupt(self, share, reached=units.SavedCheckpoint.reached):
        reached(self, share)
        if next(calls) in (25, 70):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(units, "CHECKPOINT_SECONDS", 0)
        patch.setattr(units, "_WORK_PER_SAVE", 0)
        patch.setattr(units.SavedCheckpoint, "reached", interrupt)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                oa.fit_lens(model, documents, budget=small_budget, out=tmp_path)
    resumed = oa.fit_lens(model, documents[::-1], budget=small_budget, out=tmp_path)
    for name in ("kl.csv", "lenses.safetensors", "losses.safetensors"):
        assert (tmp_path / name).read_bytes() == (folder / name).read_bytes()
    assert len(resumed.plot().axes[0].lines) == 5


def test_the_training_streams_are_freed_before_scoring(model, documents, small_budget, monkeypatch):
    made = []

    def watched(*arguments, make=fit.TrainingSamples):
        samples = make(*arguments)
        made.append(weakref.ref(samples))
        return samples

    def checked(self, *arguments, score=LensStudy.score):
        assert [reference() for reference in made] == [None]
        return score(self, *arguments)

    monkeypatch.setattr(fit, "TrainingSamples", watched)
    monkeypatch.setattr(LensStudy, "score", checked)
    gc.disable()  # they must go at once, and not whenever a collection happens
    try:
        oa.fit_lens(model, documents, "tuned,oca", [1, 2], budget=small_budget)
    finally:
        gc.enable()


def test_an_experiment_holds_no_model_and_one_engine(
    model_folder, documents, small_budget, tmp_path, monkeypatch
):
    models = []
    engines = []

    def load(*arguments, load_raw=experiments.load_raw):
        assert not any(reference() for reference in engines)
        model = load_raw(*arguments)
        models.append(weakref.ref(model))
        return model

    def checked(self, runner, work=LensStudy.work):
        assert not any(reference() for reference in models)
        engines.append(weakref.ref(self.engine))
        return work(self, runner)

    monkeypatch.setattr(experiments, "load_raw", load)
    monkeypatch.setattr(experiments, "web_text", lambda data_dir: documents)
    monkeypatch.setattr(LensStudy, "work", checked)
    monkeypatch.setattr(Request, "models", lambda self, stored: [str(model_folder(seed=n)) for n in (0, 1)])
    results = list(reproduce(Request("lenses", None, "cpu", small_budget, 0, tmp_path, None)))
    assert [result.manifest["model"]["name"] for result in results] == ["tiny-gpt2-0", "tiny-gpt2-1"]
    assert len(engines) == 2


def test_bad_requests_are_refused(load, model, folder, documents):
    result = oa.load_run(folder, model)
    for call, message in [
        (lambda: oa.fit_lens(model, documents, "future"), "Unknown lens 'future'. Choose from: logit"),
        (lambda: oa.fit_lens(model, documents, layers=[1, 3]), r"layers \[0, 1, 2\], and not \[3\]"),
        (lambda: oa.fit_lens(model, [None]), "row 1: expected text"),
        (lambda: oa.score_lens(model, ["Too short."]), "0 test window"),
        (lambda: oa.score_lens(model, documents, lenses="oca"), "oca lens must be fitted first"),
        (lambda: oa.score_lens(load(seed=1), documents, folder), "has other weights"),
        (result.responses, "made no interventions"),
        (lambda: oa.load_run(folder).lens(), "needs the model"),
        (lambda: result.lens()(torch.zeros(32), 3), "has no layer 3"),
        (lambda: result.lens()(torch.zeros(4, 16), 1), "ends in 32 numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_hubs_form_and_a_local_copy_give_the_same_documents(tmp_path, monkeypatch):
    import datasets

    (tmp_path / "text").mkdir()
    (tmp_path / "text/webtext.jsonl").write_text(
        "".join(json.dumps({"text": x}) + "\n" for x in ("a\nb", "c"))
    )
    monkeypatch.setattr(corpus, "SOURCE", str(tmp_path / "text"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    assert corpus.web_text(None) == corpus.web_text(tmp_path) == ["a\nb", "c"]


def test_donors_are_saved_only_for_the_resample_lens(model, documents, small_budget, folder):
    alone = oa.fit_lens(model, documents, lenses="oca", layers=[2], budget=small_budget)
    assert alone.lens("mean").layers == oa.load_run(folder, model).lens("resample").layers == [0, 1, 2]
    with pytest.raises(ValueError, match="resample"):
        alone.lens("resample")
