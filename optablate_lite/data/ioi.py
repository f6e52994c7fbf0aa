"""Indirect object identification (Wang et al. 2023), with templates and word lists of our own."""

import json
import random
from functools import partial
from importlib.resources import files

from optablate_lite.data.encoder import Encoder
from optablate_lite.data.generated import Drawn, generated_task
from optablate_lite.data.task import Prompt, Task
from optablate_lite.engine.weights import Model

WORDS = json.loads(files("optablate_lite.data").joinpath("ioi.json").read_text(encoding="utf-8"))
_MIN_NAMES = 20


def ioi(model: Model, seed: int = 0) -> Task:
    """The IOI task: two people are named, one is named again, and the other is the natural next token.

    Every 30 prompts in a row hold each of 15 templates in both name orders. A counterfactual keeps the
    template, place and object, and has three new names.
    """
    encoder = Encoder(model)
    encoded = {name: encoder(f" {name}")[1:] for name in WORDS["names"]}
    names = {name: tokens[0] for name, tokens in encoded.items() if len(tokens) == 1}
    if len(names) < _MIN_NAMES:
        raise ValueError(
            f"IOI needs {_MIN_NAMES} names that are one token each; this tokeniser has {len(names)}."
        )
    return generated_task("ioi", partial(_draw, encoder, names), encoder, seed)


def _draw(encoder: Encoder, names: dict[str, int], index: int, rng: random.Random) -> Drawn:
    template = WORDS["templates"][index % len(WORDS["templates"])]
    answer, subject, *others = rng.sample(list(names), 5)
    scene = {"place": rng.choice(WORDS["places"]), "object": rng.choice(WORDS["objects"])}
    first, second = (subject, answer) if index % 2 else (answer, subject)
    text = template.format(first=first, second=second, subject=subject, **scene)
    twin = template.format(first=others[0], second=others[1], subject=others[2], **scene)
    return text, lambda: Prompt(text, encoder(text), encoder(twin), names[answer], names[subject])
