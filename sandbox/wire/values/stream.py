"""What every kind of value is written with and read with: a tree of JSON, and raw bytes beside it.

A node of the tree is plain JSON, or an object whose TAG names its kind. The raw bytes have no index: a reader
takes them in the order in which the writer added them, so none can be used twice.
"""

import io
from collections.abc import Callable, Iterator
from typing import Any

TAG = "$type"
ITEM_BYTES = 64  # about what a small Python object takes, with the pointer to it
Node = dict[str, Any]


class CannotCross(TypeError):
    """A value has a type that cannot be written or read."""


class LibraryMissing(CannotCross):
    """The reader lacks the library that a value comes from."""


class TooLarge(ValueError):
    """A value would take more memory than is allowed."""


class Writer:
    """Gathers a value's raw bytes. `most` is the memory that it may take once it is read, in bytes."""

    def __init__(self, most: int) -> None:
        self.parts: list[memoryview] = []
        self._most = self._left = most

    def node(self, value: Any) -> Any:
        """Returns the tree of any value."""
        raise NotImplementedError

    def require_room(self, size: int) -> None:
        """Checks that so many bytes fit, before a large copy is made. Raises TooLarge."""
        if size > self._left:
            raise TooLarge(f"it is larger than the sandbox's memory, {self._most >> 20:,} MB (memory_mb)")

    def charge(self, size: int) -> None:
        self.require_room(size)
        self._left -= size

    def add(self, data: Any) -> int:
        """Adds a contiguous buffer to the raw bytes, with no copy, and returns its size."""
        view = memoryview(data)
        self.charge(view.nbytes)
        if view.nbytes:
            self.parts.append(view.cast("B"))
        return view.nbytes


class Reader:
    """Reads `size` bytes that come in pieces.

    `charge` hears of all memory before it is taken, and may raise. With none, the writer is trusted.
    """

    def __init__(self, pieces: Iterator[bytes], size: int, charge: Callable[[int], None] | None) -> None:
        self._pieces = pieces
        self._piece = memoryview(b"")
        self._charge = charge
        self.unread = size
        self.is_trusted = charge is None
        self.classes: dict[tuple[str, ...], type[Any]] = {}  # of the rows read so far, by their names

    def value(self, node: Any) -> Any:
        """Returns the value of any tree."""
        raise NotImplementedError

    def typed(self, node: Any, kind: type) -> Any:
        return expect(self.value(node), kind)

    def charge(self, size: int) -> None:
        if self._charge:
            self._charge(size)

    def claim(self, size: int) -> int:
        """Checks that so many bytes are still to come, before room is made for them."""
        if count(size) > self.unread:
            raise ValueError("it claims more bytes than it has")
        self.charge(size)
        return size

    def fill(self, target: Any) -> None:
        """Reads into a buffer whose size has been claimed."""
        view = memoryview(target)
        rest = view.cast("B") if view.nbytes else memoryview(b"")
        self.unread -= len(rest)
        while rest:
            if not self._piece:
                self._piece = memoryview(next(self._pieces, b""))
            if not (taken := min(len(rest), len(self._piece))):
                raise ValueError("it ends too early")
            rest[:taken] = self._piece[:taken]
            rest, self._piece = rest[taken:], self._piece[taken:]

    def take(self, size: int) -> bytes:
        whole = io.BytesIO(bytes(self.claim(size)))  # the one way to fill a `bytes` in place
        self.fill(whole.getbuffer())
        return whole.getvalue()


def expect(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"it has {type(value).__name__} in the place of {kind.__name__}")
    return value


def count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError("it has a size that is no count")
    return value


def refusal(value: object, advice: str = "") -> CannotCross:
    kind = type(value)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.").removeprefix("__main__.")
    return CannotCross(f"a value of type {name} cannot cross. {advice}".strip())
