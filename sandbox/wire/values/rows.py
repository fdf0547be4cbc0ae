"""Rows that know their columns' names: named tuples, and what database drivers give."""

import functools
from collections.abc import Mapping
from operator import itemgetter
from typing import Any, ClassVar

from .stream import ITEM_BYTES, Reader, expect


class Row(tuple[Any, ...]):
    """A tuple that also answers as the drivers' rows do: `row.name`, `row["name"]` and `dict(row)`."""

    __slots__ = ()
    _fields: ClassVar[tuple[str, ...]] = ()

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            key = self._position(key)
        return tuple.__getitem__(self, key)

    def __repr__(self) -> str:
        shown = (f"{name}={item!r}" for name, item in zip(self._fields, self, strict=True))
        return f"{type(self).__name__}({', '.join(shown)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (type(self).__name__, self._fields, tuple(self))

    def keys(self) -> list[str]:
        return list(self._fields)

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    _mapping = property(_asdict)

    def _replace(self, **changes: Any) -> "Row":
        items = list(self)
        for name, item in changes.items():
            items[self._position(name)] = item
        return type(self)(items)

    def _position(self, name: str) -> int:
        if name in self._fields:
            return self._fields.index(name)
        for position, field in enumerate(self._fields):  # as sqlite3 does
            if field.lower() == name.lower():
                return position
        raise KeyError(name)


def restore(name: str, fields: tuple[str, ...], items: tuple[Any, ...]) -> Row:
    """Makes a row again. Saved sessions name this function."""
    return _shared_class(name, fields)(items)


def names_of(value: Any) -> list[str] | None:
    """Returns the name of a row's class and then those of its columns, or None for what is no row."""
    kind = type(value)
    if kind is tuple or isinstance(value, Mapping):
        return None
    package = str(kind.__module__).partition(".")[0]
    if (isinstance(value, tuple) or package == "sqlalchemy") and hasattr(kind, "_fields"):
        return [kind.__name__, *map(str, value._fields)]
    if package in ("sqlite3", "psycopg2", "asyncpg") and hasattr(kind, "keys"):
        fields = list(value.keys())
        # psycopg2 keeps one of two columns that have the same name.
        return [kind.__name__, *fields] if len(fields) == len(value) else None
    return None


def class_for(reader: Reader, names: list[Any], width: int) -> type[Row]:
    name, *fields = (expect(each, str) for each in names)
    if len(fields) != width:
        raise ValueError("it has a row whose names and values differ in number")
    if reader.is_trusted:
        return _shared_class(name, tuple(fields))
    # The host keeps nothing of a sandbox's past the call, so these last only as long as the reader.
    if (key := (name, *fields)) not in reader.classes:
        reader.charge(ITEM_BYTES * (64 + 8 * width))
        reader.classes[key] = _new_class(name, tuple(fields))
    return reader.classes[key]


def _new_class(name: str, fields: tuple[str, ...]) -> type[Row]:
    attributes = {
        field: property(itemgetter(position))
        for position, field in reversed(list(enumerate(fields)))
        if not field.startswith("_")
    }
    return type(name, (Row,), {**attributes, "__slots__": (), "_fields": fields})


_shared_class = functools.lru_cache(maxsize=1024)(_new_class)
