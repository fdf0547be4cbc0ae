"""One shell word: from its source to its value, and back to text that bash can read only one way."""

import itertools
import re
import shlex
from typing import NamedTuple

MAX_WORDS = 2000  # in one command, after brace expansion

PIECE = re.compile(
    r"""'(?P<single>[^']*)'
      | \$'(?P<ansi>(?>(?:[^'\\]|\\.)*))'
      | \$?"(?P<double>(?>(?:[^"\\]|\\.)*))"
      | \\\n
      | \\(?P<escaped>.)
      | (?P<bare>[^ \t\n'"\\|&;<>()$]+|\$)""",
    re.VERBOSE | re.DOTALL,
)
EXPANSION = re.compile(r"`[^`]*`?|\$(?:[A-Za-z0-9_]+|[{(\[][^})\]]*.?|[-@*#?$!])")
_ANSI_ESCAPE = re.compile(rb"\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{1,4})|(.))", re.DOTALL)
_ANSI_LETTERS = dict(zip(b"abeEfnrtv\\'\"?", b"\a\b\x1b\x1b\f\n\r\t\v\\'\"?", strict=True))
_BRACES = re.compile(r"\{([^{}]*(?:,|\.\.)[^{}]*)\}")
_RANGE = re.compile(r"(0|[1-9][0-9]{0,8})\.\.(0|[1-9][0-9]{0,8})")
_QUOTED = "\0"  # stands for each quoted character in a word's mask


class Refusal(Exception):
    """Says what is at fault and what would work."""


class Word(NamedTuple):
    text: str
    pattern: str = ""  # bash source, if bash is to expand the word: a glob or a leading ~
    known: bool = True  # False if the value comes at run time, from bash, xargs or find
    many: bool = False  # may become any number of words
    dashed: bool = False  # the run-time value may start with a dash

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


def expansion_refusal(source: str) -> Refusal:
    if source == "$?":
        return Refusal("`$?` is not allowed. The exit code is reported anyway; or use && and ||.")
    return Refusal(
        f"{show(source)} is not allowed: variables and substitutions are not expanded. Write the value "
        "itself, pipe into xargs, or use single quotes if you mean the plain text."
    )


def read_word(source: str) -> list[Word]:
    """Remove quotes and expand braces as bash does. `source` is a run of PIECEs."""
    text = mask = ""
    for piece in PIECE.finditer(source):
        kind = piece.lastgroup
        value = piece[kind] if kind else ""
        if kind == "ansi":
            value = _decode_ansi(value)
        elif kind == "double":
            unescaped = re.sub(
                r"\\.", lambda escape: "" if escape[0] == "\\\n" else "\\", value, flags=re.DOTALL
            )
            if found := EXPANSION.search(unescaped):
                raise expansion_refusal(found[0])
            value = re.sub(r'\\([$`"\\])|\\\n', r"\1", value)
        elif piece[0] == "$" and source.startswith("\\\n", piece.end()):
            raise expansion_refusal(source)  # bash would join it to the next line
        text += value
        mask += value if kind == "bare" else _QUOTED * len(value)
    if found := EXPANSION.search(mask):
        raise expansion_refusal(text[found.start() : found.end()])
    if "{" not in mask:
        return [_word(text, mask)]
    pairs = _expand_braces(text, mask)
    if len(pairs) > 1 and re.search("''|\"\"", source):  # empty quotes leave no mark, yet keep an empty word
        raise _braces_refusal(source)
    return [_word(*pair) for pair in pairs if pair[0]]


def _decode_ansi(body: str) -> str:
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


def _braces_refusal(text: str) -> Refusal:
    return Refusal(f"The braces in {show(text)} are not understood. Quote them, or write each word out.")


def _expand_braces(text: str, mask: str) -> list[tuple[str, str]]:
    """Flat lists and rising ranges: `*.{csv,txt}` and `part{1..3}`."""
    spans = [found.span() for found in re.finditer(r"\{[^{}]*\}", mask) if _BRACES.fullmatch(found[0])]
    rest = re.sub(r"\{[^{}]*\}", "", mask)
    if re.search("[{}]", rest) and re.search(r",|\.\.", mask):
        raise _braces_refusal(text)
    results, done = [("", "")], 0
    for start, end in spans:
        if "," in mask[start:end]:
            cuts = [start, *(at for at in range(start, end) if mask[at] == ","), end - 1]
            choices = [(text[a + 1 : b], mask[a + 1 : b]) for a, b in itertools.pairwise(cuts)]
        elif (ends := _RANGE.fullmatch(mask, start + 1, end - 1)) and int(ends[1]) <= int(ends[2]):
            choices = [(str(n), str(n)) for n in range(int(ends[1]), int(ends[2]) + 1)[: MAX_WORDS + 1]]
        else:
            raise _braces_refusal(text)
        if (
            len(results) * len(choices) > MAX_WORDS
            or len(results) * len(choices) * len(text) > 50 * MAX_WORDS
        ):
            raise Refusal(
                f"{show(text)} expands to too much (the limit is {MAX_WORDS} short words). Use a glob."
            )
        results = [
            (a + text[done:start] + c, b + mask[done:start] + d) for a, b in results for c, d in choices
        ]
        done = end
    return [(a + text[done:], b + mask[done:]) for a, b in results]


def _word(text: str, mask: str) -> Word:
    home = re.match("~(/|$)", mask)
    if not home and re.match(r"~[^/\0]*(/|$)|\w+=(.*:)?~", mask):
        raise Refusal(f"The ~ in {show(text)} is not understood. Quote it, or use a path in the workspace.")
    glob = "*" in mask or "?" in mask or "]" in mask.partition("[")[2]
    if not (glob or home):
        return Word(text)
    # Only what has meaning in a glob stays outside quotes.
    start = home.end() if home else 0
    runs = re.compile(r"([\w*?\[\]!^:./-]+)|[^\w*?\[\]!^:./-]+").finditer(mask, start)
    pattern = text[:start] + "".join(run[1] or _always_quote(text[run.start() : run.end()]) for run in runs)
    return Word(text, pattern, known=False, many=glob, dashed=mask[0] in "*?[" or text[0] == "-")


def _always_quote(text: str) -> str:
    quoted = quote(text)
    return f"'{text}'" if quoted == text else quoted
