import unicodedata

import pytest

from optablate_lite.tasks.facts import encode_facts, find_subject, split_facts

APART = unicodedata.normalize("NFD", "José")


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


def test_an_answer_is_its_first_token_after_a_space(task):
    rows = [("a", "Tom went to the", "Tom", "store and school"), ("b", "Tom went to the ", "Tom", "Then")]
    with pytest.warns(UserWarning, match=r"1 prompt\(s\) end in a space \(first: b\)"):
        facts = encode_facts(task.encoder, rows, 0)
    assert [task.encoder.tokenizer.decode(f.answer) for f in facts] == [" store", "Then"]


@pytest.mark.parametrize(("subjects", "sizes"), [(5, (4, 2, 4)), (10, (8, 2, 10)), (100, (12, 6, 182))])
def test_no_subject_is_in_two_splits_and_order_does_not_matter(task, subjects, sizes):
    rows = [("", f"{w}{i} went", f"{w}{i}", "to") for i in range(subjects) for w in ("tom", "Tom")]
    one, other = (split_facts(encode_facts(task.encoder, r, 0), 5, 12, 0) for r in (rows, rows[::-1]))
    assert tuple(len(one[name]) for name in ("test", "validation", "train")) == sizes
    assert sum(len({fact.name for fact in split}) for split in one.values()) == subjects
    assert all([f.tokens for f in one[name]] == [f.tokens for f in other[name]] for name in one)
