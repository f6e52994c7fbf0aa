"""Text that no tokeniser should be given is refused by its row, in a short message."""

import copy

import pytest

import optablate_lite as oa
from optablate_lite.data.documents import read_documents
from optablate_lite.data.encoder import CHUNK, MARGIN
from optablate_lite.data.examples import read_examples
from optablate_lite.data.facts import encode_facts, read_facts
from optablate_lite.data.few_shot import draw_groups
from optablate_lite.data.inputs import read_prompts

EXAMPLES = [("a", "store"), ("b", "store"), ("c", "school"), ("d", "school")]


def prepare_facts(encoder, fact):
    encode_facts(encoder, read_facts([fact]), 0)


def prepare_examples(encoder, example):
    draw_groups(encoder, read_examples([example, *EXAMPLES]), 1, 1, 0)


USES = {
    "row 1: the prompt": lambda encoder, text: prepare_facts(encoder, (f"Tom {text}", "Tom", "to")),
    "row 1: the answer": lambda encoder, text: prepare_facts(encoder, ("Tom went", "Tom", text)),
    "row 1: the subject": lambda encoder, text: prepare_facts(encoder, ("Tom went", text, "to")),
    "row 1: the text": lambda encoder, text: prepare_examples(encoder, (text, "store")),
    "the label": lambda encoder, text: prepare_examples(encoder, ("e", text)),
    "The prompt": lambda encoder, text: encoder(text),
}


@pytest.mark.parametrize(
    "text", ["the " * 40_000, "the " * 400_000, "the \ud83d"], ids=["long", "huge", "cut"]
)
@pytest.mark.parametrize("place", USES)
def test_bad_text_is_refused_before_it_is_tokenised_whole(task, tokenised_lengths, place, text):
    lengths = tokenised_lengths(task.encoder)
    with pytest.raises(ValueError, match=place) as refusal:
        USES[place](task.encoder, text)
    assert sum(lengths) < CHUNK + 2 * MARGIN
    assert len(str(refusal.value)) < 400


def test_an_overlong_counterfactual_is_refused_by_its_row(model):
    with pytest.raises(ValueError, match="row 2: the counterfactual has 160,000 characters"):
        oa.Task.from_prompts(model, ["a", "b"], ["c", "the " * 40_000])


def test_a_huge_prompt_in_a_file_is_refused_without_a_model(tmp_path):
    path = tmp_path / "p.txt"
    path.write_text("a\n" + "b" * 1_000_001)
    with pytest.raises(ValueError, match=r"p\.txt, row 2: the prompt has 1,000,001 characters"):
        read_prompts(path)


def test_a_long_prompt_that_fits_the_context_is_kept(task):
    roomy = copy.copy(task.encoder)
    roomy.context = 20_001
    assert len(roomy(" the" * 20_000)) == 20_001


def test_a_lone_surrogate_in_a_document_is_refused_by_its_row():
    with pytest.raises(ValueError, match=r"text, row 2 holds '\\udc00' at character 3"):
        read_documents(["fine", "a \udc00"])
