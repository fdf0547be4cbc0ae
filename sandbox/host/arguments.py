"""A host function's arguments: as a person reads and edits them, and as its annotations want them."""

import inspect
import json
import reprlib
import typing
from typing import Any

from ..limits import MAX_INPUT_CHARS
from ..wire.values.codec import ValueReader, ValueWriter, library_of
from ..wire.values.stream import TAG, Node, TooLarge

_SUMMARY = "summary"
_SUMMARY_CHARS = 2000
_MAX_ITEMS = 100
_MAX_TABLES = 100
_short = reprlib.Repr()
_short.maxstring = _short.maxother = _SUMMARY_CHARS
_short.maxlevel = 3


class Arguments:
    """Those of one call. `text` is JSON in our own spelling, so that what is approved is what is passed.

    An array, a table, or what is too long to read is shown as a summary, which says that it is one.
    """

    def __init__(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        self.args = args
        self.kwargs = kwargs
        for spelling in _Spelling(), _Spelling(shortens=True):
            try:
                tree = {"args": spelling.each(args), "kwargs": spelling.by_name(kwargs)}
            except TooLarge:
                continue
            self.text = json.dumps(tree, ensure_ascii=False)
            if len(self.text) <= MAX_INPUT_CHARS:
                break
        else:
            spelling = _Spelling()
            tree = {"args": spelling.summary(args), "kwargs": spelling.summary(kwargs)}
            self.text = json.dumps(tree, ensure_ascii=False)
        self._summarised = spelling.summarised

    @classmethod
    def of(cls, value: object) -> "Arguments":
        """Raises ValueError."""
        match value:
            case {"args": list(args), "kwargs": dict(kwargs)} if all(type(name) is str for name in kwargs):
                return cls(args, kwargs)
        raise ValueError('the arguments must be an object with a list "args" and an object "kwargs"')

    def edited(self, text: str, charge: typing.Callable[[int], None]) -> "Arguments":
        """Returns the arguments that a person made of `text`. A summary that is left stands for its value."""
        return self.of(_EditReader(self._summarised, charge).value(json.loads(text)))


class _Spelling(ValueWriter):
    uses_raw_bytes = False

    def __init__(self, shortens: bool = False) -> None:
        super().__init__(16 * MAX_INPUT_CHARS)  # as it counts memory, this is no less than a text's worth
        self.summarised: list[Any] = []
        self._shortens = shortens

    def each(self, args: list[Any]) -> list[Any]:
        return list(map(self.tree, args))

    def by_name(self, kwargs: dict[str, Any]) -> Any:
        return self.tree(kwargs) if TAG in kwargs else {name: self.tree(it) for name, it in kwargs.items()}

    def node(self, value: Any) -> Any:
        if isinstance(value, str | bytes | bytearray):
            is_long = self._shortens and len(value) > _SUMMARY_CHARS
        elif not hasattr(value, "__len__") and not _is_arrows(value):
            is_long = False
        else:
            is_long = bool(library_of(type(value))) or (self._shortens and len(value) > _MAX_ITEMS)
        return self.summary(value) if is_long else super().node(value)

    def summary(self, value: Any) -> Node:
        self.charge(_SUMMARY_CHARS)
        self.summarised.append(value)
        size = getattr(value, "shape", None) if library_of(type(value)) else (len(value),)
        # Showing a frame takes milliseconds.
        start = _short.repr(value) if len(self.summarised) <= _MAX_TABLES else ""
        return {
            TAG: _SUMMARY,
            "number": len(self.summarised),
            "of": type(value).__name__,
            "size": size,
            "in part": start[:_SUMMARY_CHARS],
        }


def _is_arrows(value: object) -> bool:
    return library_of(type(value)) == "pyarrow"


class _EditReader(ValueReader):
    def __init__(self, summarised: list[Any], charge: typing.Callable[[int], None]) -> None:
        super().__init__(iter(()), 0, charge)
        self._summarised = dict(enumerate(summarised, 1))

    def tagged(self, tag: str, node: Node) -> Any:
        return self._summarised[node["number"]] if tag == _SUMMARY else super().tagged(tag, node)


def as_annotated(value: Any, annotation: Any) -> Any:
    """Gives a parameter that is annotated with Python's own types numpy's and pandas' values as those.

    pydantic would let them through inside a `list` or a `dict`, and sqlite3 takes a numpy integer for bytes.
    """
    if annotation in (inspect.Parameter.empty, Any, object) or _names_a_library(annotation, set()):
        return value
    return _plain(value, annotation)


def _names_a_library(annotation: Any, seen: set[int]) -> bool:
    if id(annotation) in seen:
        return False
    seen.add(id(annotation))
    origin = typing.get_origin(annotation) or annotation
    parts = [*typing.get_args(annotation), *filter(None, [getattr(origin, "__value__", None)])]  # an alias's
    if isinstance(origin, type):
        if library_of(origin):
            return True
        parts += [field.annotation for field in getattr(origin, "model_fields", {}).values()]
    return any(_names_a_library(part, seen) for part in parts)


def _plain(value: Any, annotation: Any) -> Any:
    kind = type(value)
    if kind is dict:
        key_type, item_type = _parameters(annotation, dict, 2)
        return {_plain_key(key, key_type): _plain(item, item_type) for key, item in value.items()}
    if kind is list or kind is tuple or kind is set:
        if set(map(type, value)) <= {int, float, str, bool, type(None)}:
            return value
        (item_type,) = _parameters(annotation, list, 1)
        return kind(_plain(item, item_type) for item in value)
    if kind.__module__ == "builtins" or library_of(kind) not in ("numpy", "pandas"):
        return value
    if kind.__name__ == "NAType":
        return None
    # A date would become a bare count of nanoseconds, and a record would lose its fields' names.
    if getattr(getattr(value, "dtype", None), "kind", "V") in "biufUTO" and hasattr(value, "tolist"):
        return _plain(value.tolist(), annotation)
    return value


def _plain_key(key: Any, annotation: Any) -> Any:
    key = _plain(key, Any)
    return json.dumps(key) if annotation is str and isinstance(key, int | float | None) else key


def _parameters(annotation: Any, container: type, count: int) -> tuple[Any, ...]:
    """Returns what the annotation, or a choice in it, says that such a container holds."""
    for choice in annotation, *typing.get_args(annotation):
        if typing.get_origin(choice) is container and len(found := typing.get_args(choice)) == count:
            return found
    return (Any,) * count
