"""Typed records, and the one check that turns untrusted JSON into them.

Dataclasses would do, but importing them and making forty costs a large part of a sandbox's start.
"""

from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Any, ClassVar, Literal, Union, dataclass_transform

KIND = "op"  # the key that names a record's class
_CLASSES: dict[str, type["Record"]] = {}


class Malformed(ValueError):
    """A value is not what its field declares."""


@dataclass_transform(kw_only_default=True)
class Record:
    """A typed JSON object. Declare its fields as for a dataclass.

    Defaults must be immutable; fields left unset are not sent. The class's name travels with it, so to
    rename one is to change the wire, or the format of a file that stores it.
    """

    _fields: ClassVar[dict[str, Any]] = {}
    _required: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls) -> None:
        _CLASSES[cls.__name__] = cls
        cls._fields = cls._fields | cls.__annotations__
        cls._required = frozenset(name for name in cls._fields if not hasattr(cls, name))

    def __init__(self, **fields: object) -> None:
        self.__dict__ = fields

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and all(getattr(self, n) == getattr(other, n) for n in self._fields)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{n}={value!r}' for n, value in vars(self).items())})"


def as_json(record: Record) -> dict[str, object]:
    return {KIND: type(record).__name__, **vars(record)}


def checked(value: Any, declared: Any) -> Any:
    """Returns `value` as the declared type, with each JSON object made a Record. Raises Malformed."""
    kind = type(value)
    if kind is declared or (kind is int and declared is float):
        return value
    if kind is dict and type(declared) is type:
        found = _CLASSES.get(name) if type(name := value.get(KIND)) is str else None
        if found and issubclass(found, declared):
            return _record(found, value)
    origin = Union if type(declared) is UnionType else getattr(declared, "__origin__", None)
    if origin is Literal:
        if kind is str and value in declared.__args__:
            return value
    elif origin is Union:
        for choice in declared.__args__:
            try:
                return checked(value, choice)
            except Malformed:
                continue
    elif origin is Sequence and kind is list:
        return [checked(item, declared.__args__[0]) for item in value]
    elif origin is Mapping and kind is dict:
        return {key: checked(item, declared.__args__[1]) for key, item in value.items()}
    raise Malformed("a field of a frame has the wrong type")


def _record(found: type[Record], fields: dict[str, Any]) -> Record:
    del fields[KIND]
    for name, value in fields.items():
        if (declared := found._fields.get(name)) is None:
            raise Malformed(f"{found.__name__} has a field that is not known")
        if type(value) is not declared:
            fields[name] = checked(value, declared)
    if not found._required.issubset(fields):
        raise Malformed(f"{found.__name__} lacks a field")
    return found(**fields)
