"""Classification prompts: nine demonstrations, labelled truly or falsely, and the queries after them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from optablate_lite.engine.batch import Tokens
from optablate_lite.tasks.task import Encoder, stable_hash

DEMONSTRATIONS = 9
CONDITIONS = ("correct", "permuted")


@dataclass(frozen=True)
class Examples:
    """Each of the `rows` is where it came from (for messages), its text, and an index of `words`."""

    name: str
    rows: Sequence[tuple[str, str, int]]
    words: Sequence[str]
    cue: str = "Answer"
    instruction: str = ""


@dataclass(frozen=True)
class Group:
    """Queries that share their demonstrations."""

    prefixes: tuple[Tokens, ...]  # under each of the CONDITIONS
    queries: tuple[Tokens, ...]
    labels: tuple[int, ...]
    shortened: bool  # it lost its first demonstrations, to fit the context


def label_tokens(encoder: Encoder, examples: Examples) -> list[int]:
    tokens = [encoder.continuation(word, f"{examples.cue}:") for word in examples.words]
    if len(tokens) < 2:
        raise ValueError(
            f"{examples.name}: there must be two labels or more, and not {list(examples.words)}."
        )
    for word, token in zip(examples.words, tokens, strict=True):
        if (first := examples.words[tokens.index(token)]) != word:
            raise ValueError(
                f"{examples.name}: the labels {first!r} and {word!r} start with the same token, "
                f"{encoder.tokenizer.decode([token])!r}, so a prediction cannot tell them apart. Rename one."
            )
    return tokens


def draw_groups(encoder: Encoder, examples: Examples, prefixes: int, queries: int, seed: int) -> list[Group]:
    """At least so many prefixes: enough that false labels are shifted by every offset equally often."""

    @cache
    def encode(text: str) -> Tokens:
        return tuple(encoder.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def asked(text: str) -> Tokens:
        return encode(f"\n\n{text}\n{examples.cue}:")

    def prefix(shown: Sequence[tuple[str, int]], offset: int) -> Tokens:
        blocks = [f"{text}\n{examples.cue}: {examples.words[(label + offset) % k]}" for text, label in shown]
        return (encoder.bos, *encode("\n\n".join(filter(None, [examples.instruction, *blocks]))))

    k, groups = len(examples.words), []
    texts = [sorted({text for _, text, own in examples.rows if own == label}) for label in range(k)]
    for word, own in zip(examples.words, texts, strict=True):
        if len(own) < 2:
            raise ValueError(f"{examples.name}: {word!r} has {len(own)} distinct example(s), and needs 2.")
    for index in range(-(-prefixes // (k - 1)) * (k - 1)):
        rng, offsets = random.Random(stable_hash(seed, "group", index)), (0, 1 + index % (k - 1))
        labels = tuple((index * queries + each) % k for each in range(queries))
        shown, chosen = _draw(rng, texts, labels)
        endings = tuple(map(asked, chosen))
        room, first = encoder.context - max(map(len, endings)), 0
        while first < len(shown) and max(len(prefix(shown[first:], offset)) for offset in offsets) > room:
            first += 1
        if first == len(shown):
            longest = max([*chosen, shown[-1][0]], key=lambda text: len(asked(text)))
            raise ValueError(
                f"{next(where for where, text, _ in examples.rows if text == longest)}: its "
                f"{len(asked(longest))} tokens leave no room for a second example in a context of "
                f"{encoder.context}. Shorten it."
            )
        groups.append(
            Group(tuple(prefix(shown[first:], offset) for offset in offsets), endings, labels, first > 0)
        )
    return groups


def _draw(
    rng: random.Random, texts: Sequence[Sequence[str]], labels: Sequence[int]
) -> tuple[list[tuple[str, int]], list[str]]:
    """Demonstrations of uniformly drawn classes, and a query of each of `labels` that is not among them."""
    wanted = DEMONSTRATIONS + max(DEMONSTRATIONS, len(labels))
    pools = [rng.sample(own, min(len(own), wanted)) for own in texts]
    # Each class's examples are parted between the two uses, and repeat only where there are too few.
    cuts = [min(DEMONSTRATIONS, len(pool) // 2) for pool in pools]
    classes = [rng.randrange(len(texts)) for _ in range(DEMONSTRATIONS)]
    shown = [(pools[c][classes[:i].count(c) % cuts[c]], c) for i, c in enumerate(classes)]
    rests = [pool[cut:] for pool, cut in zip(pools, cuts, strict=True)]
    return shown, [rests[c][labels[:i].count(c) % len(rests[c])] for i, c in enumerate(labels)]
