"""The script that is being built: its size so far, and what must be defined before it."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from .words import MAX_SCRIPT, MAX_WORDS, Part, Refusal, Word, quote, size_refusal, words_of

MAX_CHARS = 10_000
MAX_OPERATORS = 500  # expansions count too
MAX_DEPTH = 8  # of commands in commands, of expansions in expansions, and of programs that run programs


class BashScript:
    def __init__(self) -> None:
        self.checks_later = False
        self._definitions: dict[str, None] = {}
        self._documents: list[str] = []
        self._operators = self._words = self._size = 0
        self._depths: Counter[str] = Counter()

    def count_operator(self) -> None:
        self._operators += 1
        if self._operators > MAX_OPERATORS:
            raise Refusal(f"The command has more than {MAX_OPERATORS} operators and expansions. Split it up.")

    @contextlib.contextmanager
    def nested(self, kind: str) -> Iterator[None]:
        self.count_operator()
        self._depths[kind] += 1
        if self._depths[kind] > MAX_DEPTH:
            raise Refusal(
                f"{kind} are nested more than {MAX_DEPTH} deep. Keep a step's result in a variable."
            )
        yield
        self._depths[kind] -= 1

    def words(self, parts: Sequence[Part]) -> list[Word]:
        words = words_of(parts)
        self._words += len(words)
        if self._words > MAX_WORDS:
            raise Refusal(f"The command has more than {MAX_WORDS} words. Split it, or use a glob.")
        if len(words) > 1:
            self._size += sum(len(word.pattern or word.text) for word in words)
            if self._size > MAX_SCRIPT:
                raise size_refusal()
        return words

    def define(self, definition: str) -> None:
        self._definitions[definition] = None

    def constant(self, text: str) -> str:
        """An expansion that gives `text`. Bash's quoting differs from place to place; this needs none."""
        name = _name_for("k", text)
        self.define(f"{name}={quote(text)}")
        return f"${{{name}}}"

    def function(self, code: str) -> str:
        """A name that runs `code`. So an expansion holds only names, and nothing that bash could misread."""
        name = _name_for("__", code)
        self.define(f"{name}() {{ {code or ':'}; }}")
        return name

    def operand(self, parts: Sequence[Part]) -> str:
        """A word in a place where braces mean nothing. What was not quoted still works as a pattern."""
        code = ""
        for index, part in enumerate(parts):
            text = part.text
            if part.code:
                code += part.source()
                continue
            if not (index or part.quoted) and (text.startswith("~/") or (text == "~" and len(parts) == 1)):
                code = '"${HOME}"'
                text = text[1:]
            code += f'"{self.constant(text)}"' if part.quoted else self.constant(text)
        return code

    def reserve_document(self) -> tuple[int, str]:
        """A here-document's number, and a mark for its place. Its text only comes after the line's end."""
        self._documents.append("")
        return len(self._documents) - 1, f"\0{len(self._documents) - 1}\0"

    def fill_document(self, number: int, code: str) -> None:
        self._documents[number] = code

    def finish(self, code: str) -> str:
        code = "; ".join([*self._definitions, code])
        code = re.sub("\0([0-9]+)\0", lambda found: self._documents[int(found[1])], code)
        if len(code.encode()) > MAX_SCRIPT:
            raise size_refusal()
        return code


def _name_for(prefix: str, text: str) -> str:
    """Names code by its content, as an edited command is built apart and runs in the same shell."""
    import hashlib  # a plain command need not wait for OpenSSL

    return prefix + hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=8).hexdigest()
