"""Greater-Than (Hanna et al. 2023), with nouns of our own."""

import json
import random
from functools import partial
from importlib.resources import files

from optablate_lite.data.encoder import Encoder
from optablate_lite.data.generated import Candidate, generated_task
from optablate_lite.data.task import Prompt, Task
from optablate_lite.engine.weights import Model

WORDS = json.loads(files("optablate_lite.data").joinpath("greater_than.json").read_text(encoding="utf-8"))
_MIN_YEARS = 100
_MIN_NOUNS = 20


def greater_than(model: Model, seed: int = 0) -> Task:
    """Make the Greater-Than task, in which a span of years should end after it starts.

    After "The war lasted from the year 1732 to the year 17", the next two digits should be above 32.
    A counterfactual has 01 for the first year's last two digits.
    """
    encoder = Encoder(model)
    nouns = [noun for noun in WORDS["nouns"] if len(encoder(f" {noun}")[1:]) == 1]
    years = _two_token_years(encoder)
    tokens_of_01 = encoder("01")[1:]
    if len(years) < _MIN_YEARS or len(nouns) < _MIN_NOUNS or len(tokens_of_01) != 1:
        raise ValueError(
            f"Greater-Than needs {_MIN_YEARS} years that are two tokens of two digits, {_MIN_NOUNS} nouns "
            f"that are one token, and a token for 01. This tokeniser has {len(years)} such years and "
            f"{len(nouns)} such nouns."
        )
    draw = partial(_draw, encoder, nouns, years, tokens_of_01[0])
    return generated_task("greater_than", draw, encoder, seed)


def _two_token_years(encoder: Encoder) -> list[int]:
    """Return the years from 1000 to 1899 that are tokenised as a century and two more digits.

    Each century's first and last are left out, so that some such year is always lower, and some higher.
    """
    years = []
    for century in range(10, 19):
        in_century = [
            year
            for year in range(100 * century, 100 * (century + 1))
            if encoder.pieces(encoder(f" {year}")) == [f" {century}", str(year)[2:]]
        ]
        years += in_century[1:-1]
    return years


def _draw(
    encoder: Encoder, nouns: list[str], years: list[int], token_of_01: int, index: int, rng: random.Random
) -> Candidate:
    """Fill in the one template with a random year and noun."""
    year = rng.choice(years)
    opening = f"The {rng.choice(nouns)} lasted from the year {year}"
    text = f"{opening} to the year {year // 100}"

    def make_prompt() -> Prompt:
        tokens = encoder(text)
        # The counterfactual is made from tokens: as text, a year such as 1001 would split in another place.
        counterfactual = list(tokens)
        last_digits = len(encoder(opening)) - 1
        counterfactual[last_digits] = token_of_01
        return Prompt(text, tokens, tuple(counterfactual))

    return Candidate(text, make_prompt)
