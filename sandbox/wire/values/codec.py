"""Turns a value into bytes and back, with its types. Only the kinds named in this folder can be made.

The bytes are the length of the tree's JSON, that JSON, and then the raw bytes that it speaks of. No library
is imported until a value needs it, and none is given a format of its own to parse.
"""

import re
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .. import jsontext
from . import columns, images, rows
from .stream import (
    ITEM_BYTES,
    TAG,
    CannotCross,
    LibraryMissing,
    Node,
    Reader,
    TooLarge,
    Writer,
    expect,
    refusal,
)

MAX_DEPTH = 200
_LENGTH_BYTES = 8
_LONGEST_INLINE = 1024  # a longer text goes with the raw bytes
_LEAST_COLUMN = 16  # a shorter list is not worth looking over as a whole
_MAX_COMPARISONS = 10_000_000  # among keys that have the same hash
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")  # JSON would make one character of it
_LIBRARIES = ("numpy", "pandas", "pyarrow", "polars")
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_to_json = jsontext.writer()


class Encoded:
    """A value's bytes. Raises CannotCross or TooLarge.

    `as_equals` is for a reader with no numpy or pandas: their values go as Python's equals, if any.
    """

    def __init__(self, value: object, most: int, as_equals: bool = False) -> None:
        writer = ValueWriter(most)
        writer.as_equals = as_equals
        text = _to_json(writer.tree(value)).encode()
        self._parts = [memoryview(len(text).to_bytes(_LENGTH_BYTES) + text), *writer.parts]
        self.size = sum(map(len, self._parts))
        Writer(most).require_room(self.size)

    def pieces(self, size: int) -> Iterator[bytes]:
        """Yields the bytes in pieces of that size, but for the last."""
        gathered: list[memoryview] = []
        room = size
        for part in self._parts:
            while len(part) >= room:
                yield b"".join([*gathered, part[:room]])
                part = part[room:]
                gathered = []
                room = size
            gathered.append(part)
            room -= len(part)
        if room < size:
            yield b"".join(gathered)


def decode(pieces: Iterator[bytes], size: int, charge: Callable[[int], None] | None = None) -> Any:
    """Returns the value in `size` bytes. With `charge`, which hears of the memory needed, none is trusted.

    Raises:
        CannotCross: a library or a time zone is missing.
        Exception: of any kind, if the bytes are no value.
    """
    reader = ValueReader(pieces, size, charge)
    text = reader.take(int.from_bytes(reader.take(_LENGTH_BYTES)))
    if charge:
        charge(ITEM_BYTES * (text.count(b",") + text.count(b"[") + 3 * text.count(b"{")))
    value = reader.value(jsontext.read(text.decode("ascii")))
    if reader.unread:
        raise ValueError("it has bytes left over")
    return value


def library_of(kind: type) -> str | None:
    """Returns the name of the data library that a class, or a base of it, comes from."""
    packages = (str(each.__module__).partition(".")[0] for each in kind.__mro__)
    return next((package for package in packages if package in _LIBRARIES), None)


def python_equal(value: Any) -> Any:
    """Returns a scalar, an array or a series as Python's own types, or else as it is."""
    kind = type(value)
    if library_of(kind) not in ("numpy", "pandas"):
        return value
    if kind.__name__ == "NAType":
        return None
    # A date would become a bare count of nanoseconds, and a record would lose its fields' names.
    if getattr(getattr(value, "dtype", None), "kind", "V") in "biufUTO" and hasattr(value, "tolist"):
        return value if type(equal := value.tolist()) is kind else equal  # a long double has no equal
    return value


class ValueWriter(Writer):
    """Turns a value into a JSON tree, with its bulk data kept beside that as bytes."""

    uses_raw_bytes = True  # for what could also be spelled in the tree
    as_equals = False
    _depth = 0

    def tree(self, value: object) -> Any:
        try:
            return self.node(value)
        except RecursionError:
            raise CannotCross(f"it holds itself, or is nested more than {MAX_DEPTH} deep") from None

    def node(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind is bool or kind is float or (kind is int and value.bit_length() <= 2000):
            return value
        if kind is str:
            return self._text(value)
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise RecursionError
        if kind is list:
            node = self._list(value)
        elif kind is dict and self._has_json_keys(value):
            self.charge(ITEM_BYTES * len(value) + sum(map(len, value)))
            node = dict(zip(value, map(self.node, value.values()), strict=True))
        elif kind is not tuple and (library := library_of(kind)):
            equal = python_equal(value) if self.as_equals else value
            node = _module_for(library).write(self, value) if equal is value else self.node(equal)
        else:
            node = self._container(value) or self._single(value)
        self._depth -= 1
        return node

    def _has_json_keys(self, mapping: dict[Any, Any]) -> bool:
        if TAG in mapping or not set(map(type, mapping)) <= {str}:
            return False
        return not self.uses_raw_bytes or _survives_json(" ".join(mapping))

    def _text(self, text: str) -> Any:
        if (len(text) <= _LONGEST_INLINE and _survives_json(text)) or not self.uses_raw_bytes:
            self.charge(len(text))
            return text
        self.require_room(len(text))
        return {TAG: "str", "size": self.add(text.encode(errors="surrogatepass"))}

    def _list(self, items: list[Any]) -> Any:
        self.require_room(8 * len(items))
        if self.uses_raw_bytes and len(items) >= _LEAST_COLUMN and (node := columns.write(self, items)):
            return node
        self.charge(ITEM_BYTES // 2 * len(items))
        return list(map(self.node, items))

    def _container(self, value: Any) -> Node | None:
        if names := rows.names_of(value):
            return {TAG: "row", "names": self.node(names), "items": self._list(list(value))}
        if isinstance(value, Mapping):
            name = next((name for name, kind in _MAPPINGS.items() if type(value) is kind), "dict")
            return {TAG: name, "keys": self._list(list(value)), "items": self._list(list(value.values()))}
        if isinstance(value, deque):
            return {TAG: "deque", "maxlen": value.maxlen, "items": self._list(list(value))}
        for name, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                return {TAG: name, "items": self._list(list(value))}
        return None

    def _single(self, value: Any) -> Any:
        if isinstance(value, bytes | bytearray | memoryview):
            return self._bytes(value)
        if isinstance(value, list):
            return self._list(list(value))
        if isinstance(value, str):  # a subclass, such as an enumeration, goes as its base
            return self._text(str.__str__(value))
        if isinstance(value, float):
            return float.__float__(value)
        if isinstance(value, int) and int.bit_length(value) <= 2000:
            return int.__int__(value)
        from . import scalars

        if name := scalars.name_of(type(value)):
            return {TAG: name, "value": self._text(scalars.KINDS[name].spell(value))}
        if images.is_image(value):
            return images.write(self, value)
        if images.is_figure(value):
            return images.write(self, images.drawn(value))
        is_lazy = hasattr(value, "__iter__")
        raise refusal(value, "Make a list of it." if is_lazy else "Make a dict of its fields.")

    def _bytes(self, data: bytes | bytearray | memoryview) -> Node:
        name = "bytearray" if isinstance(data, bytearray) else "bytes"
        view = memoryview(data)
        if view.format not in ("B", "c") or view.ndim != 1:
            raise refusal(data, "Only a flat view of bytes can; use .tolist() or numpy.asarray().")
        self.require_room(len(view))
        if self.uses_raw_bytes:
            return {TAG: name, "size": self.add(view if view.contiguous else view.tobytes())}
        return {TAG: name, "value": self._text(view.tobytes().decode("latin-1"))}


class ValueReader(Reader):
    """Rebuilds a value from what a ValueWriter made, and trusts none of it."""

    _depth = 0

    def value(self, node: Any) -> Any:
        kind = type(node)
        if kind is not list and kind is not dict:
            return node
        self._depth += 1
        if self._depth > 2 * MAX_DEPTH + 2:  # a tuple is an object and a list
            raise TooLarge(f"it is nested more than {MAX_DEPTH} deep")
        if kind is list:
            value: Any = list(map(self.value, node))
        elif TAG in node:
            value = self.tagged(node[TAG], node)
        else:
            value = dict(zip(node, map(self.value, node.values()), strict=True))
        self._depth -= 1
        return value

    def tagged(self, tag: str, node: Node) -> Any:
        if tag in _SEQUENCES:
            items = expect(self.value(node["items"]), list)
            return _SEQUENCES[tag](items if tag == "tuple" else self._checked_keys(items))
        if tag in _MAPPINGS:
            keys = self._checked_keys(self.typed(node["keys"], list))
            mapping = dict(zip(keys, expect(self.value(node["items"]), list), strict=True))
            return mapping if tag == "dict" else _MAPPINGS[tag](mapping)
        match tag.partition("."):
            case "str", "", "":
                return self.take(node["size"]).decode(errors="surrogatepass")
            case "bytes" | "bytearray", "", "":
                data = node["value"].encode("latin-1") if "value" in node else self.take(node["size"])
                return data if tag == "bytes" else bytearray(data)
            case "deque", "", "":
                return deque(self.typed(node["items"], list), node["maxlen"])
            case "row", "", "":
                names = self.typed(node["names"], list)
                items = self.typed(node["items"], list)
                return rows.class_for(self, names, len(items))(items)
            case "image", "", "":
                return images.read(self, node)
            case "column", ".", kind:
                return columns.read(self, kind, node)
            case library, ".", kind if library in _LIBRARIES:
                return self._from_library(library, kind, node)
        from . import scalars

        if tag not in scalars.KINDS:
            raise ValueError(f"it has a value of the unknown kind {tag[:50]!r}")
        return scalars.KINDS[tag].parse(self.typed(node["value"], str))

    def _from_library(self, library: str, kind: str, node: Node) -> Any:
        self.charge(16 * ITEM_BYTES)
        try:
            module = _module_for(library)
        except LibraryMissing:
            if library == "numpy" and (kind == "text" or (kind == "scalar" and node["dtype"][1] in "biufc")):
                return self.value(node["value"])  # Python's own holds it exactly
            raise
        return module.read(self, kind, node)

    def _checked_keys(self, keys: list[Any]) -> list[Any]:
        """Refuses keys of which many have one hash, as a set of those takes quadratic time to make."""
        self.charge(ITEM_BYTES * len(keys))
        if not self.is_trusted and len(keys) ** 2 > _MAX_COMPARISONS:
            comparisons = sum(alike * alike for alike in Counter(map(hash, keys)).values())
            if comparisons > _MAX_COMPARISONS + 16 * len(keys):
                raise TooLarge("too many of its keys have the same hash")
        return keys


def _survives_json(text: str) -> bool:
    return text.isascii() or not _SURROGATE_PAIR.search(text)


def _module_for(library: str) -> Any:
    name = f"{__package__}.of_{library}"
    try:
        __import__(name)
    except ImportError as error:
        missing = error.name or library
        raise LibraryMissing(
            f"a value from {library} needs {missing}, which is not installed. Add it, or pass lists and dicts"
        ) from None
    return sys.modules[name]
