"""Classification prompts: nine demonstrations, labelled truly or falsely, and the queries after them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from optablate_lite.data.encoder import Encoder
from optablate_lite.data.task import stable_hash
from optablate_lite.data.text import quote
from optablate_lite.engine.batch import Tokens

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
    """Return the token by which each label is predicted: its first, as it stands in a demonstration."""
    _, tokens = _encode_labels(encoder, examples)
    for word, token in zip(examples.words, tokens, strict=True):
        first = examples.words[tokens.index(token)]
        if first != word:
            raise ValueError(
                f"{examples.name}: the labels {quote(first)} and {quote(word)} start with the same token, "
                f"{encoder.tokenizer.decode([token])!r}, so a prediction cannot tell them apart. Rename one."
            )
    return tokens


def _encode_labels(encoder: Encoder, examples: Examples) -> tuple[Tokens, list[int]]:
    """Return the tokens that end every query after its cue, and then each label's next token.

    Some tokenisers make the space before a digit a token of its own. If every label starts with that token,
    it tells none apart, and so it joins the query.
    """
    if len(examples.words) < 2:
        raise ValueError(
            f"{examples.name}: there must be two labels or more, and not {quote(list(examples.words))}."
        )
    labels = []
    for word in examples.words:
        encoder.require_readable(word, f"{examples.name}: the label {quote(word)}")
        labels.append(_encode_after(encoder, f"{examples.cue}:", f" {word}"))
    space = labels[0][:1]
    is_shared = all(label[:1] == space and len(label) > 1 for label in labels)
    if is_shared and not encoder.tokenizer.decode(space).strip():
        return space, [label[1] for label in labels]
    return (), [label[0] for label in labels]


def _encode_after(encoder: Encoder, before: str, text: str) -> Tokens:
    """Return the tokens of `text` as it follows `before`. Alone, some tokenisers would give it a space."""
    return encoder.encode(before + text)[len(encoder.encode(before)) :]


def draw_groups(encoder: Encoder, examples: Examples, prefixes: int, queries: int, seed: int) -> list[Group]:
    """Draw at least so many prefixes: enough that false labels are shifted by every offset equally often."""
    for where, text, _ in examples.rows:
        encoder.require_readable(text, f"{where}: the text")
    space, _ = _encode_labels(encoder, examples)
    encode = cache(encoder.encode)

    @cache
    def asked(text: str) -> Tokens:
        # Any word can stand in for the label of the last demonstration.
        return _encode_after(encoder, "word", f"\n\n{text}\n{examples.cue}:") + space

    def prefix(shown: Sequence[tuple[str, int]], offset: int) -> Tokens:
        blocks = [f"{text}\n{examples.cue}: {examples.words[(label + offset) % k]}" for text, label in shown]
        return (encoder.bos, *encode("\n\n".join(filter(None, [examples.instruction, *blocks]))))

    k, groups = len(examples.words), []
    texts = [sorted({text for _, text, own in examples.rows if own == label}) for label in range(k)]
    for word, own in zip(examples.words, texts, strict=True):
        if len(own) < 2:
            raise ValueError(
                f"{examples.name}: {quote(word)} has {len(own)} distinct example(s), and needs 2."
            )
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
