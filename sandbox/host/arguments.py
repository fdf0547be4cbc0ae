"""A host function's arguments: as a person reads and edits them, and as its annotations want them."""

import contextlib
import functools
import inspect
import itertools
import json
import typing
from collections.abc import Collection
from typing import Any

from ..limits import MAX_INPUT_CHARS
from ..wire.values.codec import ValueReader, ValueWriter, library_of, python_equal
from ..wire.values.images import is_image
from ..wire.values.stream import TAG, CannotCross, Node, TooLarge

_SUMMARY = "summary"
_LONG_TEXT = 2000  # past this, one is shortened if the whole is too long
_LONG_LIST = 100  # likewise
_MAX_SHOWN = 10_000  # items of an array or a table
_FIRST_SHOWN = 5  # of one that has more
_MAX_COLUMNS = 50
_SUMMARY_BYTES = 4000


class Arguments:
    """One call's arguments. `text` is our own JSON of them, so that what is approved is what is passed.

    An array, a table, an image, or what is too long to read is shown as a summary, which says that it is one.
    """

    def __init__(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        self.args = args
        self.kwargs = kwargs
        for spelling in _Spelling(), _Spelling(shortens=True):
            with contextlib.suppress(TooLarge, CannotCross):
                self.text = _dumps({"args": spelling.each(args), "kwargs": spelling.by_name(kwargs)})
                if len(self.text) <= MAX_INPUT_CHARS:
                    break
        else:
            spelling = _Spelling()
            self.text = _dumps({"args": spelling.summary(args, {}), "kwargs": spelling.summary(kwargs, {})})
        self._summaries = spelling.summaries

    @classmethod
    def of(cls, value: object) -> "Arguments":
        """Makes them from a decoded value. Raises ValueError."""
        match value:
            case {"args": list(args), "kwargs": dict(kwargs)} if all(type(name) is str for name in kwargs):
                return cls(args, kwargs)
        raise ValueError('the arguments must be an object with a list "args" and an object "kwargs"')

    def edited(self, text: str, charge: typing.Callable[[int], None]) -> "Arguments":
        """Returns the arguments that a person made of `text`. A summary that is left stands for its value."""
        return self.of(_EditReader(self._summaries, charge).value(json.loads(text)))


def _dumps(tree: object) -> str:
    return json.dumps(tree, ensure_ascii=False)


class _Spelling(ValueWriter):
    """Writes values for a person. It calls no library's `repr`, which a small value can keep busy."""

    uses_raw_bytes = False

    def __init__(self, shortens: bool = False) -> None:
        super().__init__(16 * MAX_INPUT_CHARS)  # as it counts memory, this is no less than a text's worth
        self.summaries: list[tuple[Node, Any]] = []  # each with the value that it stands for
        self._shortens = shortens

    def each(self, args: list[Any]) -> list[Any]:
        return list(map(self.tree, args))

    def by_name(self, kwargs: dict[str, Any]) -> Any:
        return self.tree(kwargs) if TAG in kwargs else {name: self.tree(it) for name, it in kwargs.items()}

    def node(self, value: Any) -> Any:
        kind = type(value)
        if kind in (str, bytes, bytearray) and self._shortens and len(value) > _LONG_TEXT:
            return self.summary(value, {"begins": self.node(value[:_LONG_TEXT])})
        if isinstance(value, str | bytes | bytearray | int | float):
            return super().node(value)
        if is_image(value):
            return self.summary(value, {"size": value.size, "mode": value.mode})
        library = library_of(kind)
        if library == "pyarrow" or (library and hasattr(value, "__len__")):
            return self.summary(value, self._contents(value))
        if self._shortens and isinstance(value, Collection) and len(value) > _LONG_LIST:
            first = itertools.islice(value.items() if isinstance(value, dict) else value, _FIRST_SHOWN)
            return self.summary(value, {"begins": self.node(list(first))})
        return super().node(value)

    def summary(self, value: Any, contents: Node) -> Node:
        self.charge(_SUMMARY_BYTES)
        has_length = not (library_of(type(value)) or is_image(value))
        size = (len(value),) if has_length else getattr(value, "shape", None)
        node = {TAG: _SUMMARY, "number": len(self.summaries), "of": type(value).__name__, "size": size}
        self.summaries.append((node | contents, value))
        return node | contents

    def _contents(self, value: Any) -> Node:
        """Shows the items of numpy's and pandas' values, and of other tables the columns' names."""
        if library_of(type(value)) not in ("numpy", "pandas"):
            names = getattr(getattr(value, "schema", None), "names", [])
            return {"columns": self.node((names() if callable(names) else names)[:_MAX_COLUMNS])}
        is_whole = value.size <= (_LONG_LIST if self._shortens else _MAX_SHOWN)
        key, count = ("items", value.size) if is_whole else ("begins", _FIRST_SHOWN)
        if not hasattr(type(value), "columns"):
            return {key: self.node(_first_items(value, count))}
        columns = list(itertools.islice(value.items(), _MAX_COLUMNS))
        return {
            "columns": self.node([name for name, _ in columns]),
            key: self.node([_first_items(column, count) for _, column in columns]),
        }


def _first_items(array: Any, count: int) -> list[Any] | None:
    if hasattr(array.dtype, "pyarrow_dtype") or array.dtype.kind == "V":  # one item can be of any size
        return None
    if library_of(type(array)) == "numpy":
        first = array.__array__().flat[:count]
        return list(first if array.dtype.kind in "Mm" else first.tolist())
    return list(getattr(array, "iloc", array)[:count])


class _EditReader(ValueReader):
    def __init__(self, summaries: list[tuple[Node, Any]], charge: typing.Callable[[int], None]) -> None:
        super().__init__(iter(()), 0, charge)
        self._summarised = {_dumps(node): value for node, value in summaries}

    def tagged(self, tag: str, node: Node) -> Any:
        if tag != _SUMMARY:
            return super().tagged(tag, node)
        if (text := _dumps(node)) not in self._summarised:
            raise ValueError("a summary cannot be edited; leave it as it is, or put a value in its place")
        return self._summarised[text]


def as_annotated(value: Any, annotation: Any) -> Any:
    """Gives a parameter that is annotated with Python's own types numpy's and pandas' values as those.

    pydantic would let them through inside a `list` or a `dict`, and sqlite3 takes a numpy integer for bytes.
    For that reason a parameter with no annotation gets numpy's numbers and texts as Python's too.
    """
    if annotation is inspect.Parameter.empty:
        return _with_plain_scalars(value)
    if annotation in (Any, object) or _names_a_library(annotation, set()):
        return value
    return _plain(value, annotation)


def _with_plain_scalars(value: Any) -> Any:
    kind: Any = type(value)
    if kind is dict:
        return dict(zip(_with_plain_scalars([*value]), _with_plain_scalars([*value.values()]), strict=True))
    if kind is list or kind is tuple or kind is set:
        return value if all(map(_stays, set(map(type, value)))) else kind(map(_with_plain_scalars, value))
    is_scalar = not _stays(kind) and any(base.__name__ == "generic" for base in kind.__mro__)
    return python_equal(value) if is_scalar else value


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
    kind: Any = type(value)
    if kind is dict:
        if set(map(type, value)) <= {str} and all(map(_stays, set(map(type, value.values())))):
            return value
        key_type, item_type = _parameters(annotation, dict, 2)
        return {_plain_key(key, key_type): _plain(item, item_type) for key, item in value.items()}
    if kind is list or kind is tuple or kind is set:
        if all(map(_stays, set(map(type, value)))):
            return value
        (item_type,) = _parameters(annotation, list, 1)
        return kind(_plain(item, item_type) for item in value)
    return value if _stays(kind) or (equal := python_equal(value)) is value else _plain(equal, annotation)


@functools.lru_cache(maxsize=256)
def _stays(kind: type) -> bool:
    return kind not in (dict, list, tuple, set) and not library_of(kind)


def _plain_key(key: Any, annotation: Any) -> Any:
    key = _plain(key, Any)
    return json.dumps(key) if annotation is str and isinstance(key, int | float | None) else key


def _parameters(annotation: Any, container: type, count: int) -> tuple[Any, ...]:
    """Returns what the annotation, or a choice in it, says that such a container holds."""
    for choice in annotation, *typing.get_args(annotation):
        if typing.get_origin(choice) is container and len(found := typing.get_args(choice)) == count:
            return found
    return (Any,) * count
