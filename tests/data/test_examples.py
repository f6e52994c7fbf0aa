import json
from pathlib import Path

import pytest

from optablate_lite.data.examples import SETS, public_examples, read_examples

STORED_MANIFEST = Path(__file__).parents[2] / "data/results/elicitation/gpt2-large/manifest.json"


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the hub. It gives one row of each set, or what the returned dictionary has for it."""
    replies = {}

    def load_dataset(path, split, **options):
        (name,) = (name for name, spec in SETS.items() if spec["source"] == {"path": path, **options})
        row = dict.fromkeys(SETS[name]["fields"], "words") | {SETS[name]["label"]: 0}
        reply = replies.get(name, [row])
        if isinstance(reply, Exception):
            raise reply
        return reply

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    return replies


def stored_sets(without):
    names = json.loads(STORED_MANIFEST.read_text())["data"]["source"]
    return [name for name in names if name not in without]


def test_the_stored_runs_sets_are_downloaded_as_far_as_the_hub_has_them(hub):
    with pytest.warns(UserWarning, match="no copy of unnatural"):
        assert [each.name for each in public_examples(None)] == stored_sets(without=["unnatural"])


def test_a_set_that_cannot_be_had_is_left_out_with_its_reason(hub):
    hub["sst2"] = ConnectionError("timed out")
    hub["trec"] = Exception("bad gateway")
    hub["rte"] = [{"renamed": "words"}]
    with pytest.warns(UserWarning, match="left out") as caught:
        names = [each.name for each in public_examples(None)]
    assert names == stored_sets(without=[*hub, "unnatural"])
    reasons = "\n".join(str(each.message) for each in caught)
    assert "sst2 is left out. Cannot download stanfordnlp/sst2 (timed out)" in reasons
    assert "a row needs the columns sentence1, sentence2, label" in reasons


@pytest.mark.filterwarnings("ignore:.*left out")
def test_with_no_set_at_all_there_is_one_error(hub):
    hub.update(dict.fromkeys(SETS, ConnectionError("offline")))
    with pytest.raises(ValueError, match=r"None of the data sets could be downloaded.*--data-dir"):
        public_examples(None)


def test_a_label_is_spelt_as_it_most_often_is_and_the_alphabet_settles_a_tie():
    examples = read_examples([("a", "yes"), ("b", "Yes."), ("c", "yes"), ("d", "no"), (" e ", "NO")])
    assert examples.words == ["NO", "yes"]
    assert {text: label for _, text, label in examples.rows} == {"a": 1, "b": 1, "c": 1, "d": 0, "e": 0}
