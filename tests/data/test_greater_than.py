import re
from types import SimpleNamespace

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from optablate_lite.data.greater_than import WORDS, greater_than


@pytest.fixture(scope="module")
def years_task(model):
    """Greater-Than with a tokeniser of words and pairs of digits, in which the 1700s are one token each."""
    words = [
        "<s>",
        "The",
        " lasted",
        " from",
        " the",
        " year",
        " to",
        *(f" {noun}" for noun in WORDS["nouns"]),
    ]
    numbers = [f"{space}{pair:02}" for space in ("", " ") for pair in range(100)]
    numbers += [f" {year}" for year in range(1700, 1800)]
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(words + numbers))}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="The"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r" 17\d\d| ?\d\d| ?[A-Za-z]+"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")
    return greater_than(
        SimpleNamespace(tokenizer=tokenizer, cfg=model.cfg, original_model=model.original_model)
    )


def test_a_year_is_two_tokens_with_a_lower_and_a_higher_year_in_its_century(years_task):
    pattern = r"The \w+ lasted from the year (\d\d)(\d\d) to the year \1"
    matches = [re.fullmatch(pattern, prompt.text) for prompt in years_task.train[:1500]]
    assert {int(match[1]) for match in matches} == {10, 11, 12, 13, 14, 15, 16, 18}
    assert {int(match[2]) for match in matches} == set(range(1, 99))


def test_a_counterfactual_starts_in_the_year_01(years_task):
    for prompt in years_task.test[:20]:
        counterfactual = "".join(years_task.encoder.pieces(prompt.counterfactual))
        assert counterfactual == re.sub(r"\d\d to", "01 to", prompt.text)
