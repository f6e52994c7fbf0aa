"""Indirect object identification (IOI; Wang et al. 2023), with templates and word lists of our own."""

import json
import random
import re
from functools import cache, partial
from importlib.resources import files

from optablate_lite.data.encoder import Encoder, Span
from optablate_lite.data.generated import Candidate, generated_task
from optablate_lite.data.task import Prompt, Task
from optablate_lite.engine.weights import Model

WORDS = json.loads(files("optablate_lite.data").joinpath("ioi.json").read_text(encoding="utf-8"))
_MIN_NAMES = 20


def ioi(model: Model, seed: int = 0) -> Task:
    """Make the IOI task: two people are named, one is named again, and the other is the natural next token.

    Every 30 consecutive prompts hold each of 15 templates in both name orders. A counterfactual keeps the
    template, place and object, and has three new names. The spans `io`, `s1` and `s2` are the
    indirect object, and the subject's first and second mention.
    """
    encoder = Encoder(model)
    encoded = {name: encoder(f" {name}")[1:] for name in WORDS["names"]}
    name_tokens = {name: tokens[0] for name, tokens in encoded.items() if len(tokens) == 1}
    if len(name_tokens) < _MIN_NAMES:
        raise ValueError(
            f"IOI needs {_MIN_NAMES} names that are one token each; this tokeniser has {len(name_tokens)}."
        )
    return generated_task("ioi", partial(_draw, encoder, name_tokens), encoder, seed)


def _draw(encoder: Encoder, name_tokens: dict[str, int], index: int, rng: random.Random) -> Candidate:
    """Fill in a template with random words. The index fixes the template and the order of the names."""
    template = WORDS["templates"][index % len(WORDS["templates"])]
    answer, subject, *new_names = rng.sample(list(name_tokens), 5)
    scene = {"place": rng.choice(WORDS["places"]), "object": rng.choice(WORDS["objects"])}
    first, second = (subject, answer) if index % 2 else (answer, subject)
    text = template.format(first=first, second=second, subject=subject, **scene)
    counterfactual = template.format(first=new_names[0], second=new_names[1], subject=new_names[2], **scene)

    def make_prompt() -> Prompt:
        subjects = _places(text, subject)
        spans = {"io": _places(text, answer)[0], "s1": subjects[0], "s2": subjects[-1]}
        tokens = encoder(text)
        return Prompt(
            text, tokens, encoder(counterfactual), name_tokens[answer], name_tokens[subject], spans=spans
        )

    return Candidate(text, make_prompt)


def _places(text: str, name: str) -> list[Span]:
    """Return the characters of each mention of a name."""
    return [mention.span() for mention in _as_word(name).finditer(text)]


@cache
def _as_word(name: str) -> re.Pattern[str]:
    return re.compile(rf"\b{name}\b")
