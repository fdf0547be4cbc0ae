"""Splits a text into words and numbers, each in one spelling, so that two texts can be compared."""

import re
import unicodedata
from typing import Literal, NamedTuple

Kind = Literal["number", "name", "negation", "word", "filler", "comma"]


def _listed(words: str) -> list[str]:
    return words.split()


_FILLERS = _listed("""
    a an the is are was were be been being has have had do does did it its this that these those there they
    their he she his her i we you my our your s of in on at to for from by with as so thus therefore hence
    which who what when where how answer final result total overall based according data table file
    value number count exactly 答 案 是 的 了 有 共 总 个 为 结 果 最 终 在 根 据 数 表
""")
_NEGATIONS = _listed("no not never none neither nor cannot without except 不 没 未 无 非 否")
_COMMAS = [",", ";", "、", "&", "and", "和", "与", "及", "\n"]
_SMALL = _listed("""
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen
""")
_TENS = _listed("twenty thirty forty fifty sixty seventy eighty ninety")
_SPELLED = (
    {word: number for number, word in enumerate(_SMALL)}
    | {word: 10 * tens for tens, word in enumerate(_TENS, 2)}
    | {f"{word}-{_SMALL[n]}": 10 * tens + n for tens, word in enumerate(_TENS, 2) for n in range(1, 10)}
    | {word: number for number, word in enumerate("零一二三四五六七八九十")}
    | {"两": 2, "once": 1, "twice": 2}
)
_PARTS_OF_NUMBERS = _listed("hundred thousand million billion trillion half 百 千 万 亿 半 < > ≤ ≥")
_IDEOGRAPH = "\u3040-\u30ff\u3400-\u9fff"
_LETTER = rf"[^\W\d_{_IDEOGRAPH}]"
_TOKEN = re.compile(
    rf"""(?P<number>(?:(?<![A-Za-z\d])-[$€£¥]?)?(?:\d+(?:[.,:/-]\d+)*|(?<![\w.])\.\d+)(?:e[-+]?\d+)?)
    |(?:{"|".join(_TENS)})-(?:{"|".join(_SMALL[1:10])})\b
    |{_LETTER}(?:{_LETTER}|[\d\u0300-\u036f\u0900-\u0dff])*(?:[+#]+|-(?!\w))?
    |[{_IDEOGRAPH}]|[,;、&\n<>≤≥$€£¥]""",
    re.VERBOSE | re.IGNORECASE,
)
_DECIMAL = re.compile(r"(-?)[$€£¥]?(\d*|[1-9]\d{0,2}(?:,\d{3})+)(?:\.(\d+))?")
_REWRITES = [
    (re.compile("[\u2212\u2013]"), "-"),
    (re.compile(r"n['\u2019]t\b"), " not"),
    (re.compile(r"(?<!\d )\b(?:more than|at least)(?= \d)", re.IGNORECASE), ">"),
    (re.compile(r"(?<!\d )\b(?:less than|fewer than|at most)(?= \d)", re.IGNORECASE), "<"),
    (re.compile(r"一共"), "共"),
    (re.compile(r"\bnp\.\w+(?=\()"), ""),  # as in np.int64(4)
]


class AnswerWord(NamedTuple):
    text: str
    kind: Kind


def words_of(text: str) -> list[AnswerWord]:
    text = unicodedata.normalize("NFKC", text).strip()
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return [_word(found) for found in _TOKEN.finditer(text)]


def _word(found: re.Match[str]) -> AnswerWord:
    written = found[0]
    text = written.casefold()
    if found["number"]:
        return AnswerWord(_plain_number(text), "number")
    if text in _SPELLED or text in _PARTS_OF_NUMBERS:
        return AnswerWord(str(_SPELLED.get(text, text)), "number")
    if text in _COMMAS:
        return AnswerWord(",", "comma")
    if text in _NEGATIONS:
        return AnswerWord(text, "negation")
    opens_a_sentence = found.string[max(found.start() - 2, 0) : found.start()].strip() in ("", ".")
    is_article = written == "A" and opens_a_sentence and re.match(" [a-z]", found.string[found.end() :][:2])
    is_initials = written.isupper() and written != "I" and not is_article  # such as "IT", or "group A"
    if text in _FILLERS and not is_initials:
        return AnswerWord(text, "filler")
    return AnswerWord(text, "name" if written[0].isupper() else "word")


def _plain_number(text: str) -> str:
    """Drops the commas and zeros that change nothing. A date, a time, a score or a code stays as it is."""
    if not (found := _DECIMAL.fullmatch(text)):
        return text
    sign, whole, fraction = found.groups("")
    return f"{sign}{whole.replace(',', '') or 0}.{fraction.rstrip('0')}".removesuffix(".")
