"""A model's tokeniser, as every job uses it: for prompts, for their answers, and for long documents.

An answer's tokens depend on whether a space comes before it, so the rules for where ordinary writing has a
space are here too.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from optablate_lite.data.text import quote, require_short_text
from optablate_lite.engine.batch import Tokens
from optablate_lite.engine.weights import Model, context

# A tokeniser takes some 200 bytes for each character, so it is given a long text in chunks.
CHUNK = 50_000  # characters
MARGIN = 1_000  # characters on each side of a chunk

Span = tuple[int, int]  # where some characters start and stop in a text
Chat = Sequence[Mapping[str, str]]  # messages, each with its "role" and "content"


@dataclass(frozen=True)
class AnsweredPrompt:
    """A prompt and its answer, tokenised as one text and parted before the answer's first token."""

    tokens: Tokens  # BOS, and all that comes before the answer's first token
    spans: tuple[Span, ...]  # the characters of each of those tokens; BOS has none
    answer: int  # the answer's first token
    answer_span: Span
    answer_tokens: Tokens  # all of the answer's


class Encoder:
    """A model's tokeniser, made to start every prompt with exactly one BOS (beginning of sequence) token.

    It does not hold the model, so a task can be kept, or sent to a worker, without the model's weights.
    """

    def __init__(self, model: Model) -> None:
        self.tokenizer = model.tokenizer
        self.context = context(model)
        self.device = model.cfg.device
        if self.tokenizer is None:
            raise ValueError("The model has no tokeniser, so it cannot read prompts.")
        bos = self.tokenizer.bos_token_id
        self.bos: int = self.tokenizer.eos_token_id if bos is None else bos
        if self.bos is None:
            raise ValueError(
                "The model's tokeniser has neither a BOS nor an EOS token to start prompts with."
            )

    def __call__(self, text: str, where: str = "The prompt") -> Tokens:
        """Return BOS and a prompt's tokens, or refuse a prompt that is empty or does not fit the context."""
        self.require_readable(text, where)
        tokens = self._after_one_bos(self.encode(text), where)
        if text.isspace():
            raise ValueError(f"{where} is empty.")
        return tokens

    def encode(self, text: str) -> Tokens:
        """Return the text's own tokens, with nothing added and nothing checked."""
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def with_answer(self, prompt: str, answer: str, where: str) -> AnsweredPrompt:
        """Tokenise an answer where it stands: after its prompt, and after a space if writing has one there.

        The answer's token is the first that holds any of the answer. So a space that is a token of its own
        joins the prompt, and an ending of the prompt that merges with the answer leaves the prompt.
        """
        self(prompt, f"{where}: the prompt")  # a bad prompt is refused as itself, before the answer joins it
        self.require_readable(answer, f"{where}: the answer")
        opening = f"{prompt} " if needs_space(prompt, answer) else prompt
        tokens, spans = self._encode_with_spans(opening + answer)
        in_answer = [index for index, (_, stop) in enumerate(spans) if stop > len(opening)]
        if not in_answer:
            raise ValueError(f"{where}: the tokeniser makes no token of the answer {quote(answer)}.")
        first = in_answer[0]
        before = self._after_one_bos(tokens[:first], f"{where}: the prompt, up to the answer's first token,")
        after_bos = len(before) - 1
        spans_before = ((0, 0), *spans[first - after_bos : first])
        return AnsweredPrompt(before, spans_before, tokens[first], spans[first], tokens[first:])

    def as_text(self, prompt: str | Chat, where: str = "The prompt") -> str:
        """Return a prompt's text. Chat messages go through the model's template, up to its turn to speak."""
        if not isinstance(prompt, list | tuple):
            require_short_text(prompt, where)  # type: ignore[arg-type]
            return str(prompt)
        messages = [_checked_message(message, where) for message in prompt or [None]]
        if not self.tokenizer.chat_template:
            raise ValueError(f"{where} is a chat, and this model has no chat template. Give it as text.")
        goes_on = messages[-1]["role"] == "assistant"
        try:
            text = str(
                self.tokenizer.apply_chat_template(
                    messages,
                    tokenize=False,
                    add_generation_prompt=not goes_on,
                    continue_final_message=goes_on,
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(
                f"{where}: the model's chat template refuses these messages ({error})."
            ) from error
        # Some templates skip a role that they do not know. They may cut an assistant's reasoning by design.
        for message in messages:
            if message["role"] != "assistant" and message["content"].strip() not in text:
                raise ValueError(
                    f"{where}: the model's chat template leaves out the message of the role "
                    f"{message['role']!r}. Most know 'system', 'user' and 'assistant'."
                )
        return text

    def positions_of(self, text: str, span: Span) -> list[int]:
        """Return the positions, where BOS is 0, of the prompt's tokens that hold any of these characters."""
        tokens, spans = self._encode_with_spans(text)
        written_bos = len(list(itertools.takewhile(lambda token: token == self.bos, tokens)))
        start, stop = span
        return [
            position
            for position, (first, end) in enumerate(spans[written_bos:], 1)
            if first < stop and start < end
        ]

    def stream(self, text: str) -> Iterator[int]:
        """Yield the tokens of a text of any length, tokenising one chunk at a time.

        Each chunk is read with a margin on both sides, so that a word across a cut gets its usual tokens.
        A token belongs to the chunk in which it starts.
        """
        if len(text) <= CHUNK:
            yield from self.encode(text)
            return
        for start in range(0, len(text), CHUNK):
            left = max(0, start - MARGIN)
            tokens, spans = self._encode_with_spans(text[left : start + CHUNK + MARGIN])
            for token, (offset, _) in zip(tokens, spans, strict=True):
                if start <= left + offset < start + CHUNK:
                    yield token

    def require_readable(self, text: str, where: str) -> None:
        """Refuse what is not text, and a text that is far too long, without tokenising all of it."""
        require_short_text(text, where)
        if len(text) <= CHUNK:
            return
        past_context = itertools.islice(self.stream(text), self.context, None)
        if next(past_context, None) is not None:
            raise ValueError(
                f"{where} has {len(text):,} characters, and the model's context is {self.context} tokens."
            )

    def require(self, model: Model) -> None:
        """Refuse a model that would read this encoder's tokens as other text, or not have room for them."""
        other = Encoder(model)
        alike = other.tokenizer is self.tokenizer or other.tokenizer.get_vocab() == self.tokenizer.get_vocab()
        if not alike or other.context < self.context:
            raise ValueError(
                "The task was made for a model with another tokeniser or context. Make it again."
            )

    def pieces(self, tokens: Tokens) -> list[str]:
        """Return the text of each token after BOS."""
        return [self.tokenizer.decode([token]) for token in tokens[1:]]

    def _encode_with_spans(self, text: str) -> tuple[Tokens, list[Span]]:
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return tuple(encoded["input_ids"]), encoded["offset_mapping"]

    def _after_one_bos(self, tokens: Tokens, where: str) -> Tokens:
        """Put one BOS in place of any that the tokens start with, and check that they fit the context."""
        own = tuple(itertools.dropwhile(lambda token: token == self.bos, tokens))
        if not own:
            raise ValueError(f"{where} is empty.")
        length = len(own) + 1
        if length > self.context:
            raise ValueError(
                f"{where} has {length} tokens with BOS, and the model's context is {self.context}."
            )
        return (self.bos, *own)


# The scripts that put no spaces between words, with their own punctuation.
_UNSPACED = re.compile(
    "["
    "\u0e00-\u0fff"  # Thai, Lao and Tibetan
    "\u1000-\u109f"  # Burmese
    "\u1780-\u17ff"  # Khmer
    "\u2e80-\u312f"  # Chinese and Japanese: radicals, punctuation, kana and bopomofo
    "\u3190-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese characters
    "\uff00-\uff9f"  # full-width punctuation and half-width kana
    "]"
)
# Korean has spaces, but joins a particle to the noun before it.
_HANGUL = re.compile("[\u1100-\u11ff\uac00-\ud7a3]")

_STRAIGHT_QUOTES = "\"'`"
_QUOTES = _STRAIGHT_QUOTES + "“”‘’«»‹›"

# Endings of a prompt that the next word is joined to.
_OPEN_ENDING = re.compile(
    r"""(
        \w[-/_]                             # a word that goes on: co-, km/, max_
        | ://                               # an address
        | (?<!\S)[#@¿¡]                     # a sign that starts a word
        | (?<!\S)([cdjlmnost]|qu)['’]       # an elision: l'Italie, O'Brien
    )\Z""",
    re.VERBOSE | re.IGNORECASE,
)
# Answers that are joined to the word before them: closing punctuation (but not .NET), and 's.
_CLOSING_ANSWER = re.compile(r"[.,;:!?%)\]}”»…]+(?!\w)|['’](s|t|d|m|re|ve|ll)\b")


def needs_space(prompt: str, answer: str) -> bool:
    """Say whether ordinary writing has a space between the end of `prompt` and the start of `answer`."""
    last = prompt[-1]
    if last.isspace() or _UNSPACED.match(last):
        return False
    last_word = prompt.rsplit(maxsplit=1)[-1]
    if _UNSPACED.match(answer) and _UNSPACED.search(last_word):  # as after a number in a Chinese sentence
        return False
    is_bracket = unicodedata.category(last) == "Ps"
    if is_bracket or _ends_in_opening_quote(prompt):
        return False
    is_currency = unicodedata.category(last) == "Sc"
    if is_currency and answer[0].isdigit():
        return False
    return not (_OPEN_ENDING.search(last_word) or _CLOSING_ANSWER.match(answer))


def _ends_in_opening_quote(prompt: str) -> bool:
    """Tell an opening quote from a closing one by what precedes it, since many marks serve as both."""
    mark = prompt[-1]
    before = prompt[-2:-1] or " "
    if mark not in _QUOTES or before.isalnum():
        return False
    if before.isspace() or before in "([{=:":
        return True
    if mark not in _STRAIGHT_QUOTES:
        return False
    without_apostrophes = re.sub(r"(?<=\w)'(?=\w)", "", prompt)
    return without_apostrophes.count(mark) % 2 == 1


def find_words(prompt: str, words: str) -> list[Span]:
    """Return each place where `words` stand in `prompt` as whole words, by preference in their own case."""
    # An accented letter may be one character (NFC), or a letter and then its accent (NFD).
    spellings = "|".join(re.escape(unicodedata.normalize(form, words.strip())) for form in ("NFC", "NFD"))
    pattern = f"(?=({spellings}))"  # a lookahead, so that places may overlap
    for flags in (re.NOFLAG, re.IGNORECASE):
        spans = [match.span(1) for match in re.finditer(pattern, prompt, flags)]
        whole = [span for span in spans if is_whole_words(prompt, *span)]
        if whole:
            return whole
    return []


def is_whole_words(text: str, start: int, stop: int) -> bool:
    """Say whether `text[start:stop]` starts where a word can start, and stops where one can stop."""
    before_particle = _HANGUL.match(text, stop) is not None
    return _is_boundary(text, start) and (before_particle or _is_boundary(text, stop))


def _is_boundary(text: str, index: int) -> bool:
    if index in (0, len(text)):
        return True
    before = text[index - 1]
    after = text[index]
    if _is_accent(after):
        return False
    if _UNSPACED.match(before) or _UNSPACED.match(after):
        return True
    return not (_is_in_word(before) and _is_in_word(after))


def _is_accent(character: str) -> bool:
    """Say whether the character is a mark, such as an accent or a vowel sign, on the letter before it."""
    return unicodedata.category(character).startswith("M")


def _is_in_word(character: str) -> bool:
    return character.isalnum() or character == "_" or _is_accent(character)


def _checked_message(message: object, where: str) -> dict[str, str]:
    """Return a chat's message with its role in lower case, which is how templates name roles."""
    if not isinstance(message, Mapping) or not {"role", "content"} <= set(message):
        raise ValueError(f"{where}: a chat is a list of messages, each with a 'role' and 'content'.")
    require_short_text(message["content"], where)
    return {**message, "role": str(message["role"]).strip().lower()}
