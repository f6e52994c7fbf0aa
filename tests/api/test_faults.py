"""What can go wrong in any job, tried in every job."""

import errno
import multiprocessing
import random
import threading
import time
from collections import Counter
from functools import partial

import cloudpickle
import pandas as pd
import pytest
import torch
from small_budgets import APPLICATIONS
from tqdm import tqdm

import optablate_lite as oa
from optablate_lite.data.ioi import WORDS
from optablate_lite.engine.transformer import Architecture
from optablate_lite.runs import units
from optablate_lite.runs.job import run_in_folder
from optablate_lite.runs.result import Result

JOBS = ["ablate", "screen", "circuit", "trace", "lens", "faithfulness", "elicit"]
PRELOADED = ["optablate_lite.experiments.reproduce", "transformer_lens.model_bridge"]
PATIENCE = 120  # seconds, for a job that takes about one
pytestmark = pytest.mark.filterwarnings("ignore:.*lose their first demonstrations")


@pytest.fixture(scope="module")
def fitted(model, documents, small_budget, tmp_path_factory):
    """Without its model, so that it can be sent to another process."""
    oa.fit_lens(model, documents, "oca", 2, budget=small_budget, out=(out := tmp_path_factory.mktemp("lens")))
    return oa.load_run(out)


@pytest.fixture(params=JOBS)
def job(request, model, task, small_budget, facts_of, documents, fitted):
    """A function of a model and the common options."""
    examples = [(word, "Mary" if i % 2 else "John") for i, word in enumerate(WORDS["names"][:60])]
    function, *arguments = {
        "ablate": (oa.ablate, task, "a0.h1,m1"),
        "screen": (oa.screen, task, "a*.*,m1.n*"),
        "circuit": (oa.find_circuit, task, "optimal", 150),
        "trace": (oa.trace, facts_of(model), "attn", "last", 1),
        "lens": (oa.fit_lens, documents, "tuned,oca", 2),
        "faithfulness": (oa.lens_faithfulness, documents, fitted),
        "elicit": (oa.elicit, examples, fitted),
    }[request.param]
    return lambda model, **options: function(
        model, *arguments, budget=small_budget, progress=False, **options
    )


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    """Drawing it would take most of each run."""
    monkeypatch.setattr(Result, "_write_report", lambda *_: None)


def assert_same(one, other):
    for name, table in oa.load_run(one).tables.items():
        tables = (table, oa.load_run(other).tables[name])
        pd.testing.assert_frame_equal(
            *(t.drop(columns="seconds", errors="ignore") for t in tables), check_exact=True
        )


def run_elsewhere(prepare, seconds=None):
    """Time `prepare()()` in another process. None if it was killed, `seconds` after it was prepared.

    The process is not forked from this one, whose threads may hold locks and whose progress bars share a
    lock with every child: a child that was killed while it held that one would leave it locked for good.
    """

    def main(pipe):
        tqdm.set_lock(threading.RLock())
        work = prepare()
        pipe.send("prepared")
        work()

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    ours, theirs = context.Pipe()
    scope = {"main": cloudpickle.dumps(main), "pipe": theirs}
    child = context.Process(target=exec, args=["import pickle; pickle.loads(main)(pipe)", scope])
    child.start()
    try:
        theirs.close()
        assert ours.poll(PATIENCE)
        ours.recv()
        began = time.monotonic()
        child.join(seconds or PATIENCE)
    finally:
        child.kill()
        child.join()
    assert child.exitcode in (0, -9)
    return None if child.exitcode else time.monotonic() - began


def test_kills_at_random_moments_lose_no_unit_and_change_no_number(job, model_folder, tmp_path):
    weights = model_folder()

    def save(self, path, save=units.Output.save):
        save(self, path)
        with (tmp_path / "saved").open("a") as log:
            print(path, file=log)

    def prepare(name):
        torch.set_num_threads(1)
        for application in APPLICATIONS:
            known, budget = application()
            known["test"] = budget
        units.Output.save = save
        units.CHECKPOINT_SECONDS = 0
        Result._write_report = lambda *_: None
        return partial(job, oa.load_model(weights, "cpu"), out=tmp_path / str(name))

    whole = run_elsewhere(partial(prepare, "unbroken"))
    assert whole
    rng, kills, folder = random.Random(0), 0, 0
    while kills < 5:
        if took := run_elsewhere(partial(prepare, folder), rng.uniform(0, whole)):
            folder, whole = folder + 1, max(took, whole / 2)
        else:
            kills += 1
    assert run_elsewhere(partial(prepare, folder))
    for name in range(folder + 1):
        assert_same(tmp_path / "unbroken", tmp_path / str(name))
    saves = Counter(
        line for line in (tmp_path / "saved").read_text().splitlines() if ".checkpoint" not in line
    )
    assert set(saves.values()) == {1}


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_fault_leaves_the_model_alone_and_the_folder_to_this_run(job, model, tmp_path, monkeypatch, fault):
    def fail(*_):
        raise fault

    def state():
        hooks = {name: (len(x._forward_hooks), len(x._backward_hooks)) for name, x in model.named_modules()}
        return hooks, model.training, dict(vars(model.cfg)), [x.requires_grad for x in model.parameters()]

    before = state()
    monkeypatch.setattr(units.Output, "save", fail)
    with pytest.raises(type(fault)):
        job(model, out=tmp_path)
    assert state() == before
    with pytest.raises(ValueError, match="has not finished"):
        oa.load_run(tmp_path)
    manifest = (tmp_path / "manifest.json").read_bytes()
    with pytest.raises(ValueError, match="other settings"):
        job(model, out=tmp_path, seed=1)
    assert (tmp_path / "manifest.json").read_bytes() == manifest


def test_a_folder_of_other_files_is_left_alone(job, model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="holds other files"):
        job(model, out=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_prediction_that_is_not_a_number_is_an_error(job, model, monkeypatch):
    def spoilt(*arguments, **options):
        plain = Architecture.norm
        monkeypatch.setattr(Architecture, "norm", lambda self, x: plain(self, x) * torch.nan)
        return run_in_folder(*arguments, **options)

    monkeypatch.setattr("optablate_lite.runs.job.run_in_folder", spoilt)
    with pytest.raises(ValueError, match="NaN"):
        job(model)


@pytest.mark.parametrize("job", ["faithfulness", "elicit"], indirect=True)
def test_lenses_of_another_model_of_the_same_shape_are_refused(job, load):
    with pytest.raises(ValueError, match="has other weights"):
        job(load(seed=1))


def test_a_fact_past_the_context_is_refused_with_the_limit(model, facts_of):
    with pytest.raises(ValueError, match=r"row 81.*context is 48"):
        oa.trace(model, [*facts_of(model), ("Mary" + " and John" * 30, "Mary", "went")])


def test_no_job_stores_the_users_text(model, small_budget, documents, tmp_path):
    odd = "=zebra </script> $"
    fitted = oa.fit_lens(
        model, [odd + text for text in documents], "oca", 2, budget=small_budget, out=tmp_path / "lens"
    )
    task = oa.Task.from_prompts(model, [f"{odd} {name}" for name in WORDS["names"][:20]])
    oa.find_circuit(model, task, "mean", 150, budget=small_budget, out=tmp_path / "circuit")
    examples = [(f"zebra {word}", "Mary" if i % 2 else "John") for i, word in enumerate(WORDS["names"][:20])]
    oa.elicit(model, examples, fitted, budget=small_budget, out=tmp_path / "elicit")
    stored = list(tmp_path.rglob("*.*"))
    assert len(stored) > 10
    assert not any(b"zebra" in path.read_bytes() for path in stored)
