"""Finds texts in a reply, however it has escaped their characters and wherever it is cut into pieces."""

import functools
import html.entities
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

_PLAIN = "A-Za-z0-9_.-"  # no usual encoder escapes these
_PARTS = re.compile(f"(?P<plain>[{_PLAIN}]+)|.", re.DOTALL)
_SPECIAL = re.compile(f"[^{_PLAIN}]")


class Scrubber:
    """Replaces texts in one reply. `has_found` says whether it has met one."""

    def __init__(self, replacements: Mapping[bytes, bytes]) -> None:
        self._texts = [_Text(text, replacements[text]) for text in sorted(replacements, key=len)[::-1]]
        self._held = b""
        self.has_found = False

    @property
    def longest(self) -> int:
        """The most bytes that one of the texts can take."""
        return max(text.longest for text in self._texts)

    def whole(self, data: bytes) -> bytes:
        """Scrubs data that no other follows."""
        return self._replace(data, len(data))

    def each(self, body: Iterable[bytes]) -> Iterator[bytes]:
        """Scrubs a body as its pieces come."""
        yield from map(self.feed, body)
        yield self.end()

    def feed(self, piece: bytes) -> bytes:
        """Gives all that is known to be clean. It holds back only an end that may be a text's beginning."""
        data = self._held + piece
        cut = self._first_open_start(data, 0)
        if cut < len(data):  # a whole text may reach past the cut
            for start, end, _ in self._matches(data):
                if start < cut < end:
                    cut = self._first_open_start(data, end)
        self._held = data[cut:]
        return self._replace(data, cut)

    def end(self) -> bytes:
        """Gives what was held back."""
        held, self._held = self._held, b""
        return self.whole(held)

    def _replace(self, data: bytes, cut: int) -> bytes:
        pieces = []
        done = 0
        for start, end, replacement in self._matches(data):
            if end <= cut:
                pieces += [data[done:start], replacement]
                done = end
                self.has_found = True
        return b"".join([*pieces, data[done:cut]])

    def _matches(self, data: bytes) -> list[tuple[int, int, bytes]]:
        """Lists where each text in `data` starts and ends, and what takes its place."""
        likely = [text for text in self._texts if text.anchor in data]  # many times faster than the pattern
        if not likely:
            return []
        # Each text ends in an empty group, which tells which one was found.
        matches = re.finditer(b"|".join(text.pattern + b"()" for text in likely), data)
        return [(*found.span(), likely[(found.lastindex or 0) - 1].replacement) for found in matches]

    def _first_open_start(self, data: bytes, start: int) -> int:
        return min(text.first_open_start(data, start) for text in self._texts)


class _Text:
    """One text to find, as the spellings that each of its parts may have."""

    def __init__(self, text: bytes, replacement: bytes) -> None:
        self.replacement = replacement
        parts = list(_PARTS.finditer(text.decode()))
        self._parts = [(part[0].encode(),) if part["plain"] else _spellings(part[0]) for part in parts]
        self.anchor = max((part["plain"] or "" for part in parts), key=len).encode()  # is in every spelling
        self.longest = sum(len(spellings[0]) for spellings in self._parts)

    @functools.cached_property
    def pattern(self) -> bytes:
        return b"".join(b"(?:%b)" % b"|".join(map(re.escape, spellings)) for spellings in self._parts)

    def first_open_start(self, data: bytes, start: int) -> int:
        """Gives the first place from `start` at which the rest of `data` is only the start of a spelling."""
        first = len(data)
        for byte in {spelling[0] for spelling in self._parts[0]}:
            at = data.find(byte, max(start, len(data) - self.longest + 1), first)
            while at >= 0 and not self._begins_with(data[at:]):
                at = data.find(byte, at + 1, first)
            if at >= 0:
                first = at
        return first

    def _begins_with(self, data: bytes) -> bool:
        rests = {data}
        for spellings in self._parts:
            if any(each != rest and each.startswith(rest) for rest in rests for each in spellings):
                return True
            rests = {rest[len(each) :] for rest in rests for each in spellings if rest.startswith(each)}
            if not rests:
                break
        return False


def _in_units(form: str, encoding: str, width: int) -> Callable[[str], str]:
    """Makes an escape that puts each `width` bytes of an encoding into `form`."""

    def escape(character: str) -> str:
        data = character.encode(encoding)
        return "".join(
            form.format(int.from_bytes(data[at : at + width])) for at in range(0, len(data), width)
        )

    return escape


def _named_in_html(character: str) -> str:
    name = "apos" if character == "'" else html.entities.codepoint2name.get(ord(character))
    return f"&{name};" if name else character


# What addresses, forms, JSON, string literals and HTML make of one character.
_ESCAPES: list[Callable[[str], str]] = [
    *(_in_units(form, "utf-8", 1) for form in ("%{:02X}", "%{:02x}")),
    *(_in_units(form, "utf-16-be", 2) for form in ("\\u{:04X}", "\\u{:04x}")),
    *(_in_units(form, "utf-32-be", 4) for form in ("&#{};", "&#{:03};", "&#x{:X};", "&#x{:x};")),
    lambda character: "+" if character == " " else character,
    lambda character: f"\\{character}" if character in "\\/\"'" else character,
    _named_in_html,
    lambda character: character.encode().decode("latin-1"),  # as most servers read a header
]


@functools.lru_cache(256)
def _spellings(character: str) -> tuple[bytes, ...]:
    """Gives a character as it is, and escaped once or twice, as in an address inside JSON. Longest first."""
    once = {character, *(escape(character) for escape in _ESCAPES)}
    texts = set(once)
    for text in once:
        for escape in _ESCAPES:
            parts = [escape(each) if _SPECIAL.match(each) else each for each in text]
            # An encoder may leave some characters alone: JSON makes `\\/` of `\/`, or else `\\\/`.
            texts |= {"".join(parts), parts[0] + text[1:], text[0] + "".join(parts[1:])}
    return tuple(sorted((text.encode() for text in texts), key=lambda text: (-len(text), text)))
