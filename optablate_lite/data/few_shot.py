"""Classification prompts: nine demonstrations, labelled truly or falsely, and the queries after them.

A prompt is a *prefix* of demonstrations and then a *query*, whose label the model should predict:

    Review: a delight
    Answer: Positive

    Review: two hours too long
    Answer:

The prefix has the true labels in the condition "correct". In the condition "permuted", label y of k becomes
(y + offset) mod k, for an offset from 1 to k − 1.
"""

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from optablate_lite.data.encoder import Encoder
from optablate_lite.data.task import stable_hash
from optablate_lite.data.text import quote
from optablate_lite.engine.batch import Tokens

DEMONSTRATIONS = 9
CONDITIONS = ("correct", "permuted")


class Example(NamedTuple):
    """A text and its true label."""

    where: str  # its place in a file or a list, for messages
    text: str
    label: int  # an index of its set's `words`


@dataclass(frozen=True)
class Examples:
    """A set of labelled examples, and the wording of its prompts."""

    name: str
    rows: Sequence[Example]
    words: Sequence[str]  # each label, as it is written
    cue: str = "Answer"  # what comes before a label
    instruction: str = ""  # what comes before the first demonstration


@dataclass(frozen=True)
class Group:
    """Queries that share their demonstrations. A manifest's hash is of this class's `repr`."""

    prefixes: tuple[Tokens, ...]  # under each of the CONDITIONS
    queries: tuple[Tokens, ...]
    labels: tuple[int, ...]  # each query's true label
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
    opening = labels[0][:1]
    is_shared = all(label[:1] == opening and len(label) > 1 for label in labels)
    if is_shared and not encoder.tokenizer.decode(opening).strip():
        return opening, [label[1] for label in labels]
    return (), [label[0] for label in labels]


def _encode_after(encoder: Encoder, before: str, text: str) -> Tokens:
    """Return the tokens of `text` as it follows `before`. Alone, some tokenisers would give it a space."""
    return encoder.encode(before + text)[len(encoder.encode(before)) :]


def draw_groups(encoder: Encoder, examples: Examples, prefixes: int, queries: int, seed: int) -> list[Group]:
    """Draw at least `prefixes` groups, each of so many `queries`.

    The number of groups is rounded up, so that every offset of the false labels is used equally often.
    The queries' true labels take turns.
    """
    for where, text, _ in examples.rows:
        encoder.require_readable(text, f"{where}: the text")
    query_ending, _ = _encode_labels(encoder, examples)
    by_label = _distinct_by_label(examples)
    n_labels = len(examples.words)
    n_offsets = n_labels - 1

    @cache
    def encode_query(text: str) -> Tokens:
        # Any word can stand in for the label of the last demonstration.
        return _encode_after(encoder, "word", f"\n\n{text}\n{examples.cue}:") + query_ending

    groups = []
    for index in range(math.ceil(prefixes / n_offsets) * n_offsets):
        rng = random.Random(stable_hash(seed, "group", index))
        offset = 1 + index % n_offsets
        labels = tuple((index * queries + number) % n_labels for number in range(queries))
        shown, asked = _draw_examples(rng, by_label, labels)
        query_tokens = tuple(encode_query(example.text) for example in asked)
        room = encoder.context - max(map(len, query_tokens))
        for dropped in range(len(shown)):
            correct = _encode_prefix(encoder, examples, shown[dropped:], 0)
            permuted = _encode_prefix(encoder, examples, shown[dropped:], offset)
            if max(len(correct), len(permuted)) <= room:
                groups.append(Group((correct, permuted), query_tokens, labels, shortened=dropped > 0))
                break
        else:
            longest = max([*asked, shown[-1]], key=lambda example: len(encode_query(example.text)))
            raise ValueError(
                f"{longest.where}: its {len(encode_query(longest.text))} tokens leave no room for a second "
                f"example in a context of {encoder.context}. Shorten it."
            )
    return groups


def _distinct_by_label(examples: Examples) -> list[list[Example]]:
    """Return each label's distinct examples in the order of their texts, so the given order is ignored."""
    by_label = []
    for label, word in enumerate(examples.words):
        by_text: dict[str, Example] = {}
        for example in examples.rows:
            if example.label == label:
                by_text.setdefault(example.text, example)
        if len(by_text) < 2:
            raise ValueError(
                f"{examples.name}: {quote(word)} has {len(by_text)} distinct example(s), and needs 2."
            )
        by_label.append([by_text[text] for text in sorted(by_text)])
    return by_label


def _draw_examples(
    rng: random.Random, by_label: Sequence[Sequence[Example]], query_labels: Sequence[int]
) -> tuple[list[Example], list[Example]]:
    """Draw demonstrations of uniformly random labels, and a query of each of `query_labels`.

    Each label's examples are parted between the two uses, so that no query is among the demonstrations.
    """
    enough = DEMONSTRATIONS + max(DEMONSTRATIONS, len(query_labels))
    to_show = []
    to_ask = []
    for own in by_label:
        pool = rng.sample(own, min(len(own), enough))
        cut = min(DEMONSTRATIONS, len(pool) // 2)
        to_show.append(pool[:cut])
        to_ask.append(pool[cut:])
    shown_labels = [rng.randrange(len(by_label)) for _ in range(DEMONSTRATIONS)]
    return _deal(to_show, shown_labels), _deal(to_ask, query_labels)


def _deal(pools: Sequence[Sequence[Example]], labels: Sequence[int]) -> list[Example]:
    """Return the next example of each label's pool, starting a pool again only once it has run out."""
    taken: Counter[int] = Counter()
    dealt = []
    for label in labels:
        pool = pools[label]
        dealt.append(pool[taken[label] % len(pool)])
        taken[label] += 1
    return dealt


def _encode_prefix(encoder: Encoder, examples: Examples, shown: Sequence[Example], offset: int) -> Tokens:
    """Return BOS, any instruction, and the demonstrations with their labels shifted by `offset`."""
    paragraphs = [examples.instruction] if examples.instruction else []
    for example in shown:
        word = examples.words[(example.label + offset) % len(examples.words)]
        paragraphs.append(f"{example.text}\n{examples.cue}: {word}")
    return (encoder.bos, *encoder.encode("\n\n".join(paragraphs)))
