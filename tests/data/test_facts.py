import unicodedata

import pytest

from optablate_lite.data.facts import encode_facts, find_subject, split_facts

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
