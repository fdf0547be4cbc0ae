"""Long lists whose items are alike, such as a query's rows. They are written a column at a time."""

import sys
from array import array
from itertools import accumulate, pairwise, repeat
from operator import itemgetter, methodcaller
from types import NoneType
from typing import Any

from . import rows
from .stream import ITEM_BYTES, TAG, Node, Reader, Writer, count

_SEPARATOR = "\0"
_NUMBERS = {"int": "q", "float": "d"}  # the codes of `array`


def write(writer: Writer, items: list[Any]) -> Node | None:
    """Writes a list as a column. Returns None, with nothing written, if its items are not alike."""
    kinds = set(map(type, items))
    if len(kinds) == 2 and NoneType in kinds:
        gaps = writer.add(bytes([item is None for item in items]))
        present = writer.node([item for item in items if item is not None])
        return {TAG: "column.gaps", "size": gaps, "items": present}
    if len(kinds) != 1 or (kind := kinds.pop()) in (NoneType, bool):
        return None
    if kind is int or kind is float:
        return _write_numbers(writer, items, kind.__name__)
    if kind is str:
        return _write_texts(writer, items)
    if kind is bytes:
        sizes = list(map(len, items))
        writer.require_room(sum(sizes))
        return {TAG: "column.bytes", "sizes": writer.node(sizes), "size": writer.add(b"".join(items))}
    if kind in (tuple, list, dict) or rows.names_of(items[0]):
        return _write_rows(writer, items, kind)
    from . import scalars

    if name := scalars.NAMES.get(kind):
        spelled = list(map(scalars.KINDS[name].spell, items))
        return {TAG: "column.scalars", "of": name, "items": writer.node(spelled)}
    return None


def _write_numbers(writer: Writer, items: list[Any], name: str) -> Node | None:
    writer.require_room(32 * len(items))
    try:
        numbers = array(_NUMBERS[name], items)
    except OverflowError:
        return None
    if sys.byteorder == "big":
        numbers.byteswap()
    writer.charge(24 * len(items))
    return {TAG: f"column.{name}", "size": writer.add(numbers)}


def _write_texts(writer: Writer, items: list[str]) -> Node | None:
    writer.require_room(ITEM_BYTES * len(items) + sum(map(len, items)))
    joined = _SEPARATOR.join(items)
    if joined.count(_SEPARATOR) != len(items) - 1:
        return None
    writer.charge((ITEM_BYTES - 8) * len(items))
    return {TAG: "column.str", "size": writer.add(joined.encode(errors="surrogatepass"))}


def _write_rows(writer: Writer, items: list[Any], kind: type) -> Node | None:
    first = items[0]
    # With more columns than rows, it is the rows that are worth writing whole.
    if not 0 < len(first) <= len(items) or len(set(map(len, items))) > 1:
        return None
    keys: Any = range(len(first))
    names = None
    if kind is dict:
        keys = names = list(first)
        # Keys of other types can be equal and yet differ, as 1 and True do.
        if set(map(type, keys)) != {str} or not all(map(keys.__eq__, map(list, items))):
            return None
    elif names := rows.names_of(first):
        if not _have_the_same_names(items):
            return None
        if not isinstance(first, tuple) or isinstance(first, rows.Row):  # their own indexing is slow
            items = list(map(tuple, items))
    writer.charge((3 if kind is dict else 1) * ITEM_BYTES * len(items))
    return {
        TAG: "column.rows",
        "of": kind.__name__ if kind in (tuple, list, dict) else "row",
        "names": writer.node(names),
        "columns": [writer.node(list(map(itemgetter(key), items))) for key in keys],
    }


def _have_the_same_names(items: list[Any]) -> bool:
    """Says whether rows of one class have the same names. A driver has one class for every query's."""
    if isinstance(items[0], tuple):
        return True
    if hasattr(type(items[0]), "_fields"):
        return len({item._fields for item in items}) == 1
    return len(set(map(tuple, map(methodcaller("keys"), items)))) == 1


def read(reader: Reader, kind: str, node: Node) -> list[Any]:
    match kind:
        case "int" | "float":
            reader.charge(4 * count(node["size"]))
            numbers = array(_NUMBERS[kind], reader.take(node["size"]))
            if sys.byteorder == "big":
                numbers.byteswap()
            return numbers.tolist()
        case "str":
            joined = reader.take(node["size"]).decode(errors="surrogatepass")
            reader.charge(ITEM_BYTES * joined.count(_SEPARATOR))
            return joined.split(_SEPARATOR)
        case "bytes":
            ends = list(accumulate(map(count, reader.typed(node["sizes"], list)), initial=0))
            reader.charge(ITEM_BYTES * len(ends))
            data = reader.take(node["size"])
            return [data[start:end] for start, end in pairwise(ends)]
        case "gaps":
            reader.charge(8 * count(node["size"]))
            gaps = reader.take(node["size"])
            present = reader.typed(node["items"], list)
            if gaps.count(0) != len(present):
                raise ValueError("it has a column whose gaps do not fit its values")
            values = iter(present)
            return [None if is_gap else next(values) for is_gap in gaps]
        case "scalars":
            from . import scalars

            spelled = reader.typed(node["items"], list)
            if not set(map(type, spelled)) <= {str}:
                raise ValueError("it has a column that is not spelled as text")
            reader.charge(ITEM_BYTES * len(spelled))
            return list(map(scalars.KINDS[node["of"]].parse, spelled))
        case "rows":
            return _read_rows(reader, node)
    raise ValueError("it has a column of an unknown kind")


def _read_rows(reader: Reader, node: Node) -> list[Any]:
    names = reader.value(node["names"])
    columns = [reader.typed(column, list) for column in node["columns"]]
    size = ITEM_BYTES + 8 * len(columns)
    reader.charge(len(columns[0]) * (3 * size if node["of"] == "dict" else size))
    tuples = zip(*columns, strict=True)
    match node["of"]:
        case "tuple":
            return list(tuples)
        case "list":
            return list(map(list, tuples))
        case "dict" if list(map(type, names)) == [str] * len(columns):
            return list(map(dict, map(zip, repeat(names), tuples)))
        case "row":
            return list(map(rows.class_for(reader, names, len(columns)), tuples))
    raise ValueError("it has rows of an unknown kind")
