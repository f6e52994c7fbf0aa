import json
import unicodedata
import zipfile

import pytest

from optablate_lite.data import facts
from optablate_lite.data.facts import encode_facts, find_subject, split_facts

APART = unicodedata.normalize("NFD", "José")
ROME = ("Rome is in", "Rome", "Italy")


@pytest.mark.parametrize(
    ("prompt", "subject", "before"),
    [
        ("The sentiment of time is", "time", "The sentiment of "),
        ("Tommy and Tom went to", "Tom", "Tommy and "),
        ("Ask José about", "José", "Ask "),
        (f"Ask {APART} about", "José", "Ask "),
        ("Ask José about", APART, "Ask "),
        (f"{APART} met Jose at", "Jose", f"{APART} met "),
        ("The apple that Apple sells is", "Apple", "The apple that "),
        ("Mary went to", " mary ", ""),
        ("In (D.C.) they say", "D.C.", "In ("),
        ("日本的首都是", "日本", ""),
        ("我知道法国的首都是", "法国", "我知道"),
        ("请问iPhone的厂商是", "iPhone", "请问"),
        ("ของไทยคือ", "ไทย", "ของ"),
        ("대한국 한국의 수도는", "한국", "대한국 "),
        ("भारती और भारत की", "भारत", "भारती और "),
        ("<|endoftext|>Then Mary went", "Mary", "<|endoftext|>Then "),
    ],
)
def test_the_subjects_tokens_are_those_of_its_whole_words(task, prompt, subject, before):
    assert prompt[: find_subject("here", prompt, subject)[0]] == before
    (fact,) = encode_facts(task.encoder, [("here", prompt, subject, "store")], 0)
    found = task.encoder.tokenizer.decode(fact.tokens[fact.subject.start : fact.subject.stop])
    assert unicodedata.normalize("NFC", found.strip()).casefold() == fact.name


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("Tommy went to", "is not among the words"),
        ("Ann went", "is not among"),
        ("Tom saw Tom at", "2 times"),
    ],
)
def test_a_subject_that_is_absent_or_repeated_is_refused(prompt, message):
    with pytest.raises(ValueError, match=f"facts.csv, row 3: the subject 'Tom' .*{message}"):
        find_subject("facts.csv, row 3", prompt, "Tom")


@pytest.mark.parametrize(
    ("prompt", "answer", "read", "first"),
    [
        ("Tom went to the", "store and school", "Tom went to the", " store"),
        ("Tom went to the", " store ", "Tom went to the", " store"),
        ("Tom went to the ", "store", "Tom went to the", " store"),  # the space merges with the answer
        ("Tom went in", "1999", "Tom went in ", "1"),  # the space is a token of its own
        ("Tom went in ", "1999", "Tom went in ", "1"),
        ('Tom said "', "Then", 'Tom said "', "Then"),
        ("Tom went\n", "Then", "Tom went\n", "Then"),
        ("<|endoftext|>Tom went in", "7", "Tom went in ", "7"),
    ],
)
def test_an_answer_is_tokenised_where_it_stands(task, prompt, answer, read, first):
    (fact,) = encode_facts(task.encoder, [("here", prompt, "Tom", answer)], 0)
    assert fact.tokens == task.encoder(read)
    assert task.encoder.tokenizer.decode(fact.answer) == first
    assert "".join(task.encoder.pieces(fact.tokens[: fact.subject.stop])) == "Tom"


def test_a_space_that_joins_the_prompt_counts_towards_the_context(task):
    prompt = " Tom" + " the" * 46
    assert len(task.encoder(prompt)) == 48
    with pytest.raises(ValueError, match=r"here: the prompt.* has 49 tokens"):
        encode_facts(task.encoder, [("here", prompt, "Tom", "7")], 0)


def test_an_ending_that_merges_with_the_answer_leaves_the_prompt_unless_it_is_the_subject(encoder_of):
    encoder = encoder_of(["是东", "本人"])
    (fact,) = encode_facts(encoder, [("here", "日本是", "日本", "东")], 0)
    assert fact.tokens == encoder("日本")
    assert encoder.tokenizer.decode(fact.answer) == "是东"
    with pytest.raises(ValueError, match=r"here: the end of the subject '日本' .* one token"):
        encode_facts(encoder, [("here", "是日本", "日本", "人")], 0)


@pytest.mark.parametrize(("subjects", "sizes"), [(5, (4, 2, 4)), (10, (8, 2, 10)), (100, (12, 6, 182))])
def test_no_subject_is_in_two_splits_and_order_does_not_matter(task, subjects, sizes):
    rows = [("", f"{w}{i} went", f"{w}{i}", "to") for i in range(subjects) for w in ("tom", "Tom")]
    one, other = (split_facts(encode_facts(task.encoder, r, 0), 5, 12, 0) for r in (rows, rows[::-1]))
    assert tuple(len(one[name]) for name in ("test", "validation", "train")) == sizes
    assert sum(len({fact.name for fact in split}) for split in one.values()) == subjects
    assert all([f.tokens for f in one[name]] == [f.tokens for f in other[name]] for name in one)


def test_a_file_a_list_and_dictionaries_give_the_same_facts(tmp_path):
    path = tmp_path / "facts.csv"
    path.write_text("My facts\n\nAnswer;Subject;Prompt\nItaly;Rome;Rome is in\n")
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
