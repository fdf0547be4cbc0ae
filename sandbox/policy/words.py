"""One shell word: from its parts to its value, and back to text that bash can read only one way."""

import itertools
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

MAX_WORDS = 2000  # in one script, after brace expansion
MAX_SCRIPT = 100_000  # bytes that bash is given; Linux takes no argument above 128 KB

_ANSI_ESCAPE = re.compile(rb"\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{1,4})|(.))", re.DOTALL)
_ANSI_LETTERS = dict(zip(b"abeEfnrtv\\'\"?", b"\a\b\x1b\x1b\f\n\r\t\v\\'\"?", strict=True))
_BRACES = re.compile(r"\{([^{}]*(?:,|\.\.)[^{}]*)\}")
_RANGE = re.compile(
    r"(?:(-?[0-9]{1,9})\.\.(-?[0-9]{1,9})|([a-z]\.\.[a-z]|[A-Z]\.\.[A-Z]))(?:\.\.([1-9][0-9]{0,8}))?"
)
_QUOTED = "\0"  # stands for each quoted character in a word's mask
# No command holds a high surrogate, so in a word's text they stand for its expansions, and for "".
_FIRST_EXPANSION = 0xD800
_EMPTY = "\udbff"
_EXPANSION = re.compile("[\ud800-\udbfe]")


class Refusal(Exception):
    """Says what is at fault and what would work."""


class Part(NamedTuple):
    """Plain text, or with `code` an expansion."""

    text: str  # an expansion's is as the user wrote it
    quoted: bool = False
    code: str = ""  # the bash that stands for it
    variable: str = ""  # bash's name for it, if it is one variable's plain value
    many: bool = False  # several words even in quotes

    def source(self) -> str:
        return f'"{self.code}"' if self.quoted else self.code


class Word(NamedTuple):
    text: str
    pattern: str = ""  # bash source, if bash is to expand the word
    known: bool = True  # False if the value comes at run time, from bash, xargs or find
    many: bool = False  # may become any number of words
    dashed: bool = False  # the run-time value may start with a dash
    # It holds an expansion. Checking it can only refuse early: what counts is the check of its value.
    late: bool = False
    head: str = ""  # of a late word, the text before the first expansion

    def source(self) -> str:
        return self.pattern or quote(self.text)


def show(text: str) -> str:
    """The user's text, fit for a message: short, with control characters as escapes."""
    clipped = text if len(text) <= 60 else text[:57] + "..."
    return "`" + "".join(char if char.isprintable() else ascii(char)[1:-1] for char in clipped) + "`"


def quote(text: str) -> str:
    if re.search("[\udc80-\udcff]", text):  # bytes that are not UTF-8, as in $'\xff'
        return "$'" + "".join(f"\\x{byte:02x}" for byte in text.encode(errors="surrogateescape")) + "'"
    return shlex.quote(text)


def always_quote(text: str) -> str:
    quoted = quote(text)
    return f"'{text}'" if quoted == text else quoted


def plain_text(parts: Sequence[Part]) -> str | None:
    return None if any(part.code for part in parts) else "".join(part.text for part in parts)


def size_refusal() -> Refusal:
    return Refusal(f"The command expands to more than {MAX_SCRIPT:,} characters. Split it, or use a glob.")


def words_of(parts: Sequence[Part]) -> list[Word]:
    """Expands braces as bash does."""
    text = mask = ""
    expansions = [part for part in parts if part.code]
    numbers = itertools.count(_FIRST_EXPANSION)
    for part in parts:
        value = chr(next(numbers)) if part.code else part.text or _EMPTY
        text += value
        mask += _QUOTED * len(value) if part.quoted or part.code else value
    if "{" not in mask:
        return [_word(text, mask, expansions)]
    pairs = _expand_braces(text, mask, "".join(part.text for part in parts))
    if len(pairs) * sum(len(part.code) for part in expansions) > MAX_SCRIPT:
        raise size_refusal()
    return [_word(*pair, expansions) for pair in pairs if pair[0]]


def decode_ansi(body: str) -> str:
    """The value of $'body'."""

    def decode(escape: re.Match[bytes]) -> bytes:
        octal, hexadecimal, code_point, letter = escape.groups()
        if code_point:
            return chr(int(code_point, 16)).encode(errors="surrogatepass")
        if not letter:
            return bytes([int(octal, 8) & 0xFF if octal else int(hexadecimal, 16)])
        if letter in b"cUx":
            raise Refusal(f"{show(escape[0].decode())} in $'...' is not understood. Use \\xHH.")
        return bytes([_ANSI_LETTERS[letter[0]]]) if letter[0] in _ANSI_LETTERS else escape[0]

    return _ANSI_ESCAPE.sub(decode, body.encode()).partition(b"\0")[0].decode(errors="surrogateescape")


def _expand_braces(text: str, mask: str, shown: str) -> list[tuple[str, str]]:
    """Expands flat lists and ranges: `*.{csv,txt}` and `part{01..12}`."""
    unclear = Refusal(f"The braces in {show(shown)} are not understood. Quote them, or use seq.")
    spans = [found.span() for found in re.finditer(r"\{[^{}]*\}", mask) if _BRACES.fullmatch(found[0])]
    rest = re.sub(r"\{[^{}]*\}", "", mask)
    if re.search("[{}]", rest) and re.search(r",|\.\.", mask):
        raise unclear
    results = [("", "")]
    done = 0
    for start, end in spans:
        if "," in mask[start:end]:
            cuts = [start, *(at for at in range(start, end) if mask[at] == ","), end - 1]
            choices = [(text[a + 1 : b], mask[a + 1 : b]) for a, b in itertools.pairwise(cuts)]
        elif ends := _RANGE.fullmatch(mask, start + 1, end - 1):
            choices = [(item, item) for item in _range(*ends.groups())]
        else:
            raise unclear
        count = len(results) * len(choices)
        if count > MAX_WORDS or count * len(text) > MAX_SCRIPT:
            raise Refusal(
                f"{show(shown)} expands to too much (the limit is {MAX_WORDS} short words). Use seq."
            )
        results = [
            (a + text[done:start] + c, b + mask[done:start] + d) for a, b in results for c, d in choices
        ]
        done = end
    return [(a + text[done:], b + mask[done:]) for a, b in results]


def _range(first: str, last: str, letters: str | None, step: str | None) -> list[str]:
    start, stop = (ord(letters[0]), ord(letters[-1])) if letters else (int(first), int(last))
    sign = 1 if start <= stop else -1
    numbers = range(start, stop + sign, sign * int(step or 1))[: MAX_WORDS + 1]
    if letters:
        return list(map(chr, numbers))
    width = max(len(first), len(last)) if re.search(r"(^| )-?0[0-9]", f"{first} {last}") else 0
    return [f"{number:0{width}}" for number in numbers]


def _word(text: str, mask: str, expansions: Sequence[Part]) -> Word:
    def expansion(char: str) -> Part:
        return expansions[ord(char) - _FIRST_EXPANSION]

    shown = text.replace(_EMPTY, "")
    late = _EXPANSION.search(shown) if expansions else None
    head = shown[: late.start()] if late else ""
    used = list(map(expansion, _EXPANSION.findall(shown)))
    shown = _EXPANSION.sub(lambda found: expansion(found[0]).text, shown) if late else shown
    home = re.match("~(/|$)", mask)
    if not home and re.match(r"~[^/\0]*(/|$)|\w+=(.*:)?~", mask):
        raise Refusal(f"The ~ in {show(shown)} is not understood. Quote it, or use a path in the workspace.")
    glob = "*" in mask or "?" in mask or "]" in mask.partition("[")[2]
    if not (glob or home or late):
        return Word(shown)
    # Only what has meaning in a glob stays outside quotes.
    pattern = text[: home.end() if home else 0]
    for run in re.compile(r"([\w*?\[\]!^:./-]+)|[^\w*?\[\]!^:./-]+").finditer(mask, len(pattern)):
        if run[1]:
            pattern += run[1]
            continue
        for piece in re.findall("[\ud800-\udbfe]|[^\ud800-\udbfe]+", text[run.start() : run.end()]):
            is_expansion = _EXPANSION.match(piece)
            pattern += expansion(piece).source() if is_expansion else always_quote(piece.replace(_EMPTY, ""))
    if late:
        many = glob or any(part.many or not part.quoted for part in used)
        return Word(shown, pattern, known=False, many=many, late=True, head=head)
    return Word(shown, pattern, known=False, many=glob, dashed=not home and shown[0] in "*?[-")
