import copy
from collections import Counter

import pytest

from optablate_lite.data.examples import read_examples
from optablate_lite.data.few_shot import Group, draw_groups, label_tokens

WORDS = ["school", "store", "Tom"]
ROWS = [(f"{word} {i}", word) for word in WORDS for i in range(4)]


@pytest.fixture
def encoder(task):
    roomy = copy.copy(task.encoder)
    roomy.context = 1000
    return roomy


def shown(encoder, prefix):
    return [block.split("\nAnswer: ") for block in encoder.tokenizer.decode(prefix[1:]).split("\n\n")]


def test_false_labels_are_the_true_ones_shifted_by_balanced_offsets(encoder):
    groups = draw_groups(encoder, read_examples(ROWS), 5, 7, 0)
    offsets = []
    for group in groups:
        true, false = (shown(encoder, prefix) for prefix in group.prefixes)
        assert len(true) == 9
        assert [text for text, _ in true] == [text for text, _ in false]
        assert all(text.startswith(word) for text, word in true)
        (offset,) = {(WORDS.index(b[1]) - WORDS.index(a[1])) % 3 for a, b in zip(true, false, strict=True)}
        offsets.append(offset)
        for query, label in zip(group.queries, group.labels, strict=True):
            text = encoder.tokenizer.decode(query).removeprefix("\n\n").removesuffix("\nAnswer:")
            assert (text, WORDS[label]) in ROWS
            assert text not in dict(true)
    assert Counter(offsets) == {1: 3, 2: 3}
    assert Counter(label for group in groups for label in group.labels) == dict.fromkeys(range(3), 14)


def test_no_demonstration_repeats_where_there_are_enough_even_with_one_query(encoder):
    rows = [(f"{word} {i}", word) for word in WORDS[:2] for i in range(30)]
    for group in draw_groups(encoder, read_examples(rows), 10, 1, 0):
        assert len(dict(shown(encoder, group.prefixes[0]))) == 9


def test_a_prompt_past_the_context_loses_its_first_demonstrations(encoder, task):
    whole, cut = (draw_groups(each, read_examples(ROWS), 2, 3, 0)[0] for each in (encoder, task.encoder))
    kept = shown(encoder, cut.prefixes[1])
    assert (whole.shortened, cut.shortened) == (False, True)
    assert kept == shown(encoder, whole.prefixes[1])[-len(kept) :]
    assert max(map(len, cut.prefixes)) + max(map(len, cut.queries)) <= 48


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize(
    ("words", "firsts", "ending"),
    [
        (["0", "1"], ["0", "1"], "Answer: "),
        (["store", "Tom"], ["store", "Tom"], "Answer:"),
        (["0", "store"], ["", "store"], "Answer:"),
    ],
)
def test_a_query_and_its_label_are_the_tokens_of_the_whole_text(
    encoder, encoder_of, sentencepiece, words, firsts, ending
):
    if sentencepiece:
        encoder = encoder_of(["▁store", "▁Tom"])
    decode = encoder.tokenizer.decode
    examples = read_examples([(f"Tom {word} {i}", word) for word in words for i in range(3)])
    labels = label_tokens(encoder, examples)
    assert [decode([token]).strip() for token in labels] == firsts
    group = draw_groups(encoder, examples, 1, 2, 0)[0]
    for query, label in zip(group.queries, group.labels, strict=True):
        prompt = group.prefixes[0] + query
        text = decode(prompt[1:])
        assert text.endswith(ending)
        assert " \n" not in text
        assert encoder(f"{text.rstrip()} {words[label]}")[: len(prompt) + 1] == (*prompt, labels[label])


def test_order_spaces_and_a_labels_case_change_nothing(encoder):
    untidy = [("school 0 ", " ＳCHOOL."), *ROWS[:0:-1], ROWS[5]]
    assert draw_groups(encoder, read_examples(untidy), 2, 3, 0) == draw_groups(
        encoder, read_examples(ROWS), 2, 3, 0
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "two labels or more"),
        (ROWS[:4], "two labels or more"),
        (ROWS[:5], "'store' has 1 distinct example"),
        ([*ROWS, ("x", "store room")], "'store' and 'store room' start with the same token"),
        ([*ROWS, ("store 1", "Tom")], "row 13: this text has another label at examples, row 6"),
        ([*ROWS, ("x", 1)], "row 13: an example is two texts"),
        ([*ROWS[:5], ("store " * 50, "store")], r"row 6: its \d+ tokens leave no room .* of 48"),
    ],
)
def test_examples_that_cannot_be_classified_are_refused(task, rows, message):
    def prepare():
        examples = read_examples(rows)
        label_tokens(task.encoder, examples)
        draw_groups(task.encoder, examples, 8, 4, 0)

    with pytest.raises(ValueError, match=message):
        prepare()


def test_a_groups_repr_is_the_one_that_stored_runs_hashed():
    group = Group(((0, 1), (0, 2)), ((3,),), (1,), False)
    assert repr(group) == "Group(prefixes=((0, 1), (0, 2)), queries=((3,),), labels=(1,), shortened=False)"
