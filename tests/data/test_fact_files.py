import json
import zipfile

import pytest

from optablate_lite.data import facts

ROME = ("Rome is in", "Rome", "Italy")


def test_a_file_a_list_and_dictionaries_give_the_same_facts(tmp_path):
    (path := tmp_path / "facts.csv").write_text("My facts\n\nAnswer;Subject;Prompt\nItaly;Rome;Rome is in\n")
    for given in (path, [ROME], [dict(zip(facts.COLUMNS, ROME, strict=True))]):
        assert [row[1:] for row in facts.read_facts(given)] == [ROME]


@pytest.mark.parametrize("row", ["abc", ROME[:2], (*ROME[:2], 7), (*ROME[:2], " ")])
def test_anything_but_three_texts_is_refused(row):
    with pytest.raises(ValueError, match="facts, row 2: a fact is three texts"):
        facts.read_facts([ROME, row])


REWRITE = {
    "prompt": "{} is in",
    "subject": "Rome",
    "target_new": {"str": "Peru", "id": "Q2"},
    "target_true": {"str": "Italy", "id": "Q1"},
}


@pytest.mark.parametrize(
    "fact",
    [
        {"known_id": 0, "subject": "Rome", "attribute": "Italy", "template": "{} is", "prompt": "Rome is in"},
        {"case_id": 0, "requested_rewrite": REWRITE, "paraphrase_prompts": ["Rome lies in"]},
        REWRITE,
        REWRITE | {"target_true": "Italy"},
        {"prompt": "{} is in", "subject": "Rome", "answer": "Italy", "attribute": "country"},
    ],
)
def test_the_layouts_of_rome_and_counterfact_give_the_true_answer(tmp_path, fact):
    path = tmp_path / "facts.json"
    path.write_text(json.dumps([fact], indent=2))
    assert facts.read_facts(path) == [("facts.json, row 1", *ROME)]
    assert facts.read_facts([fact]) == [("facts, row 1", *ROME)]


@pytest.mark.parametrize(
    ("prompt", "subject", "filled"),
    [
        ("In Romeo's day {} was in", " Rome", "In Romeo's day Rome was in"),
        ("{}的首都是", "日本", "日本的首都是"),
        ("seen = {}; country(Rome) ==", "Rome", "seen = {}; country(Rome) =="),
    ],
)
def test_braces_stand_for_a_subject_that_the_prompt_lacks(prompt, subject, filled):
    assert facts.read_facts([(prompt, subject, "x")])[0][1] == filled


def test_the_authors_files_and_a_local_copy_give_the_same_facts(tmp_path, monkeypatch):
    known = [{"prompt": "Rome is in", "subject": "Rome", "attribute": "Italy"}]
    (tmp_path / "known.json").write_text(json.dumps(known))
    pairs = [("Rome", "Italy"), ("Oslo", "Norway"), ("Mexico City", "Mexico"), ("lies", "nowhere")]
    with zipfile.ZipFile(tmp_path / "relations.zip", "w") as archive:
        for kind, samples in (("factual", pairs), ("bias", [("Bern", "Switzerland")])):
            relation = {"prompt_templates_zs": ["{} lies in", "{}?"]}
            relation["samples"] = [{"subject": subject, "object": answer} for subject, answer in samples]
            archive.writestr(f"relations-main/data/{kind}/city.json", json.dumps(relation))
    for name, file in (("known_1000", "known.json"), ("relations", "relations.zip")):
        monkeypatch.setitem(facts.SOURCES, name, (tmp_path / file).as_uri())
    (tmp_path / "facts").mkdir()
    for name, rows in (("known_1000", [ROME]), ("relations", [(f"{s} lies in", s, a) for s, a in pairs])):
        lines = (json.dumps(dict(zip(facts.COLUMNS, row, strict=True))) + "\n" for row in rows)
        (tmp_path / "facts" / f"{name}.jsonl").write_text("".join(lines))

    expected = [("known_1000", *ROME), ("relations", "Oslo lies in", "Oslo", "Norway")]
    assert facts.public_facts(None) == facts.public_facts(tmp_path) == expected
    (tmp_path / "known.json").unlink()
    with pytest.raises(ValueError, match=r"Cannot download .* --data-dir"):
        facts.public_facts(None)
