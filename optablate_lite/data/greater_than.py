"""Greater-Than (Hanna et al. 2023), with nouns of our own."""

import json
import random
from functools import partial
from importlib.resources import files

from optablate_lite.data.encoder import Encoder
from optablate_lite.data.generated import Drawn, generated_task
from optablate_lite.data.task import Prompt, Task
from optablate_lite.engine.weights import Model

WORDS = json.loads(files("optablate_lite.data").joinpath("greater_than.json").read_text(encoding="utf-8"))
_MIN_YEARS, _MIN_NOUNS = 100, 20


def greater_than(model: Model, seed: int = 0) -> Task:
    """The Greater-Than task, in which a span of years should end after it starts.

    After "The war lasted from the year 1732 to the year 17", the next two digits should be above 32.
    A counterfactual has 01 for the first year's last two digits.
    """
    encoder = Encoder(model)
    nouns = [noun for noun in WORDS["nouns"] if len(encoder(f" {noun}")) == 2]
    years = []
    for century in range(10, 19):
        whole = range(100 * century, 100 * (century + 1))
        split = [y for y in whole if encoder.pieces(encoder(f" {y}")) == [f" {century}", str(y)[2:]]]
        years += split[1:-1]  # so that some such year is lower, and some higher
    if len(years) < _MIN_YEARS or len(nouns) < _MIN_NOUNS or len(first := encoder("01")[1:]) != 1:
        raise ValueError(
            f"Greater-Than needs {_MIN_YEARS} years that are two tokens of two digits, {_MIN_NOUNS} nouns "
            f"that are one token, and a token for 01. This tokeniser has {len(years)} such years and "
            f"{len(nouns)} such nouns."
        )
    return generated_task("greater_than", partial(_draw, encoder, nouns, years, first[0]), encoder, seed)


def _draw(
    encoder: Encoder, nouns: list[str], years: list[int], first: int, index: int, rng: random.Random
) -> Drawn:
    year = rng.choice(years)
    opening = f"The {rng.choice(nouns)} lasted from the year {year}"
    text = f"{opening} to the year {year // 100}"

    def make() -> Prompt:
        # The twin is made from tokens: as text, a year such as 1001 would split in another place.
        tokens, digits = encoder(text), len(encoder(opening)) - 1
        return Prompt(text, tokens, (*tokens[:digits], first, *tokens[digits + 1 :]))

    return text, make
