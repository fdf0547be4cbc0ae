"""Finds the value in an answer, and says whether two answers have the same. In doubt, they do not."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .words import AnswerWord, words_of

_TELLING = ("number", "name", "negation")
_VERDICT = re.compile(
    r"\W*(?:(?:the )?answer(?: is|:)\W*|答案[是为]?[:\uff1a])?"
    r"(?:(?P<yes>yes|true|是的?|对)|no|false|不是|否|不对)"
    r"[*_]*(?:\s*\Z|[,.!;:\uff0c。\uff01](?!\s*\d+\W*\Z))",  # but "No. 5" is a number
    re.IGNORECASE,
)
_ORDER_MATTERS = re.compile(r"\b(?:order|rank|sort|sequence|respectively|top)|顺序|排|依次|分别", re.I)
_PRINTED_CHARS = 200  # more than this is a table, and not a value
_OPTION_WORDS = 3
_ASKS_A_NUMBER = ("how", "what", "when", "几")


@dataclass(frozen=True)
class Value:
    """What one answer says."""

    core: tuple[str, ...] = ()  # its numbers and names, or whatever else stands for the answer
    rest: frozenset[str] = frozenset()  # its other words, which can still contradict another answer's
    printed: tuple[str, ...] = ()  # the names in it, if they are just what the try's last step printed
    data: object = None  # a structured response, which is compared in place of all that


def value_of(answer: str, question: str, printed: str = "") -> Value:
    """Reads an answer to a question. `printed` is the output of the last step before it."""
    asked = words_of(question.replace("还是", " or "))
    known = {_stem(word) for word in asked}
    if verdict := _VERDICT.match(answer):
        reasons = _new(words_of(answer[verdict.end() :]), known)
        facts = _texts(word for word in reasons if word.kind in ("number", "name"))
        return Value(("yes" if verdict["yes"] else "no",), facts)
    words = words_of(answer)
    new = _new(words, known)
    if chosen := _options_in(words, asked):
        if len(chosen) > 1 or any(word.kind == "negation" for word in new):
            return Value(tuple(word.text for word in _meant(words)))  # only all of it says which is meant
        return Value(tuple(chosen), _texts(new) - {"than"})
    echoed = [word for word in words if word.kind in ("number", "name") and _stem(word) in known]
    core = [word for word in new if word.kind in _TELLING] or new or echoed or _meant(words) or words
    texts = [word.text for word in core]
    if _is_a_list(core, words) and not _ORDER_MATTERS.search(question):
        texts.sort()
    rest = _texts([*new, *echoed]).difference(texts)
    return Value(tuple(texts) or (answer.strip(),), rest, _printed_names(core, printed, known))


def agree(one: Value, other: Value) -> bool:
    if one.data is not None or other.data is not None:
        return one.data == other.data
    if one.core == other.core and (one.rest <= other.rest or other.rest <= one.rest):
        return True
    # Both name what their code found, and at most one adds figures, or both add the same.
    have_same_figures = one.core == other.core or one.printed in (one.core, other.core)
    return bool(one.printed) and one.printed == other.printed and have_same_figures


def _meant(words: Iterable[AnswerWord]) -> list[AnswerWord]:
    return [word for word in words if word.kind not in ("filler", "comma")]


def _new(words: Iterable[AnswerWord], known: set[str]) -> list[AnswerWord]:
    """Returns the words that do not merely repeat the question."""
    return [word for word in _meant(words) if _stem(word) not in known or word.kind == "negation"]


def _texts(words: Iterable[AnswerWord]) -> frozenset[str]:
    return frozenset(word.text for word in words)


def _stem(word: AnswerWord) -> str:
    return word.text.removesuffix("s") if len(word.text) > 3 else word.text


def _options_in(words: Sequence[AnswerWord], asked: Sequence[AnswerWord]) -> list[str]:
    """Returns the options of an "A or B?" question that the answer names, or only A for "A ... than B"."""
    texts = [word.text for word in _meant(asked)]
    if "or" not in texts:
        return []
    at = texts.index("or")
    before = texts[:at][::-1][:_OPTION_WORDS]
    after = texts[at + 1 :][:_OPTION_WORDS]
    # Each is known by its word nearest to the "or" that the other lacks.
    options = [word for word in before if word not in after][:1]
    options += [word for word in after if word not in before][:1]
    said = [word.text for word in words]
    named = list(dict.fromkeys(text for text in said if text in options))
    # It is no choice if the answer brings a name of its own, or the number of "How many won gold or silver?"
    kinds = ("name", "number") if any(word.text in _ASKS_A_NUMBER for word in asked) else ("name",)
    if any(word.kind in kinds and word.text not in texts for word in words):
        return []
    if len(named) == 2 and "than" in said[said.index(named[0]) : said.index(named[1])]:
        return named[:1]
    return named


def _is_a_list(core: Sequence[AnswerWord], words: Sequence[AnswerWord]) -> bool:
    """Says whether the core is names with only commas between them. Numbers keep their order."""
    members = set(core)
    places = [index for index, word in enumerate(words) if word in members]
    between = {w.kind for w in words[places[0] : places[-1]] if w not in members} if places else set()
    return between == {"comma"} and all(word.kind in ("name", "word") for word in core)


def _printed_names(core: Sequence[AnswerWord], printed: str, known: set[str]) -> tuple[str, ...]:
    names = [word.text for word in core if word.kind != "number"]
    is_printed = len(printed) <= _PRINTED_CHARS and names == [w.text for w in _new(words_of(printed), known)]
    return tuple(names) if is_printed else ()
