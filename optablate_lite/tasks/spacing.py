"""Where ordinary writing puts a space, and where one word ends and the next begins."""

import re
import unicodedata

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
