"""Saves memory once, and each array or view as a place in it, wherever they are met."""

import contextlib
import ctypes
import os
import sys
from collections import deque
from typing import Any

from ...rollback import shared_memory
from ..common.blocks import SMALL
from ..common.constructors import (
    PickledCall,
    attribute,
    constructor,
    current_load,
    filled,
    imported,
    same,
    setter,
)
from ..common.folders import portable_path
from ..common.memory import address_of
from ..common.scope import Reduction, SaveScope, reduces
from .instances import blank

_BUFFERS = ("builtins.bytes", "builtins.bytearray", "array.array", "mmap.mmap", "pyarrow.lib.Buffer")
_MAX_ROOTS = 100  # arrays in which memory with no known owner is looked for


@reduces("numpy", "ndarray")
def _array(value: Any, scope: SaveScope) -> Reduction:
    numpy = sys.modules["numpy"]
    kind = type(value)
    plain = numpy.ndarray.view(value, numpy.ndarray)
    if kind.__name__ == "MaskedConstant":
        return attribute, ("numpy.ma", "masked")
    root = _root_of(value, numpy)
    if root is value and value.base is not None and _is_dense(plain):  # another library lends the memory
        root = _array_around(_address(plain), plain.nbytes, scope, otherwise=value)
    layout = plain.shape, plain.strides, plain.dtype, plain.flags.writeable
    members = getattr(value, "__dict__", None) or {}
    if plain.size and (part := _part_of_a_tree(root, scope)):
        offset = _address(plain) - _address(root)
        return filled(array_over, (kind, part, offset, *layout), fill_array, (members, None))
    if root is not value and plain.size:
        start = _address(root if isinstance(root, numpy.ndarray) else memoryview(root))
        return filled(array_over, (kind, root, _address(plain) - start, *layout), fill_array, (members, None))
    if plain.dtype.kind == "T" and value.base is not None:
        scope.left_out.append("the link between an array of numpy's StringDType and its view")
    if _is_dense(plain):
        _recent(scope, is_large=plain.nbytes >= SMALL).append((_address(plain), value))
    else:
        plain = plain.copy()
        layout = plain.shape, plain.strides, plain.dtype, value.flags.writeable
    flat = plain.ravel("K")
    content = None
    items = None
    if plain.dtype.hasobject:  # of any kind of object, or texts that lie elsewhere
        items = flat.tolist()
    elif flat.nbytes:
        raw = memoryview(flat.view("u1"))
        content = scope.stream_for(raw) if flat.nbytes >= SMALL else bytes(raw)
    return filled(new_array, (kind, content, *layout), fill_array, (members, items))


@reduces("sklearn.tree._tree", "Tree")
def _tree(value: Any, scope: SaveScope) -> Reduction:
    """Reduces a decision tree, which copies its state's arrays into memory of its own, and lends that out."""
    reduced = value.__reduce__()
    scope.seen.update((("of a tree", id(each)), each) for each in reduced[2].values())
    return reduced


def _part_of_a_tree(root: Any, scope: SaveScope) -> PickledCall | None:
    tree = getattr(root, "base", None)
    if type(tree).__module__ != "sklearn.tree._tree" or ("of a tree", id(root)) in scope.seen:
        return None
    return PickledCall(tree_part, tree, "nodes" if root.dtype.names else "values")


@constructor
def tree_part(tree: Any, name: str) -> object:
    return tree.__getstate__()[name]


@reduces("numpy", "void")
def _record(value: Any, scope: SaveScope) -> Reduction:
    """Reduces an item of a structured array, which is a view of that array."""
    numpy = sys.modules["numpy"]
    if not isinstance(value.base, numpy.ndarray):
        return NotImplemented
    root = _root_of(value.base, numpy)
    offset = _address(memoryview(value)) - _address(
        root if isinstance(root, numpy.ndarray) else memoryview(root)
    )
    return record_in, (root, offset, value.dtype, value.base.flags.writeable)


@constructor
def record_in(root: Any, offset: int, dtype: Any, is_writable: bool) -> object:
    return array_over(imported("numpy").ndarray, root, offset, (1,), None, dtype, is_writable)[0]


def _root_of(array: Any, numpy: Any) -> Any:
    """Returns the last object that leads to the array's memory and can be saved as one piece."""
    root = owner = array
    while owner is not None:
        if isinstance(owner, numpy.ndarray):
            root = owner if _is_dense(owner) and _holds(owner, array) else root
        elif f"{type(owner).__module__}.{type(owner).__name__}" in _BUFFERS or isinstance(
            owner, ctypes.Array
        ):
            return owner
        is_view = isinstance(owner, numpy.ndarray) or type(owner).__name__ == "DummyArray"
        owner = owner.base if is_view else owner.obj if type(owner) is memoryview else None
    return root


def _recent(scope: SaveScope, is_large: bool) -> deque[tuple[int, Any]]:
    """Returns the last arrays that were saved with their memory, each after its address."""
    found: deque[tuple[int, Any]] = scope.seen.setdefault(("arrays", is_large), deque(maxlen=_MAX_ROOTS))
    return found


def _array_around(address: int, size: int, scope: SaveScope, otherwise: object) -> Any:
    """Returns an array that has been saved, and in whose memory those bytes lie."""
    for start, array in (*_recent(scope, is_large=True), *_recent(scope, is_large=False)) if size else ():
        if start <= address <= start + array.nbytes - size:
            return array
    return otherwise


def _is_dense(array: Any) -> bool:
    """Says whether it fills one stretch of memory, with its axes in any order."""
    if array.flags.c_contiguous or array.flags.f_contiguous:
        return True
    size = array.itemsize
    for stride, length in sorted(zip(array.strides, array.shape, strict=True)):
        if length > 1 and stride != size:
            return False
        size *= length
    return True


def _holds(root: Any, array: Any) -> bool:
    if root is array:
        return True
    reaches = [stride * (length - 1) for stride, length in zip(array.strides, array.shape, strict=True)]
    start = _address(array) - _address(root)
    first = start + sum(min(each, 0) for each in reaches)
    last = start + sum(max(each, 0) for each in reaches)
    # Texts of numpy's own kind lie in an arena that belongs to their dtype.
    return first >= 0 and last + array.itemsize <= root.nbytes and root.dtype.kind != "T"


def _address(memory: Any) -> int:
    """Returns where the first item of an array or a memoryview lies."""
    if type(memory) is not memoryview:
        return int(sys.modules["numpy"].ndarray.ctypes.__get__(memory).data)
    return address_of(memory)


def _flat(array: Any) -> Any:
    numpy = sys.modules["numpy"]
    return numpy.ndarray.view(array, numpy.ndarray).ravel("K")


@constructor
def new_array(
    kind: type, content: bytes | int | None, shape: Any, strides: Any, dtype: Any, is_writable: bool
) -> object:
    """Makes an array that owns its memory. `content` is its bytes, or the number of their stream."""
    made = imported("numpy").ndarray.__new__(kind, shape, dtype, strides=strides if all(shape) else None)
    if isinstance(content, int):
        current_load().streams.read_into(content, memoryview(_flat(made).view("u1")))
    elif content:
        memoryview(_flat(made).view("u1"))[:] = content
    made.flags.writeable = is_writable
    return made


@constructor
def array_over(
    kind: type, root: Any, offset: int, shape: Any, strides: Any, dtype: Any, is_writable: bool
) -> Any:
    numpy = imported("numpy")
    with contextlib.ExitStack() as stack:
        if isinstance(root, numpy.ndarray):
            if is_writable and not root.flags.writeable:  # it was locked after the view was taken
                root.flags.writeable = True
                stack.callback(setattr, root.flags, "writeable", False)
            root = root if root.flags.c_contiguous or root.flags.f_contiguous else _flat(root)
        made = numpy.ndarray.__new__(kind, shape, dtype, root, offset, strides)
    if not is_writable:
        made.flags.writeable = False
    return made


@setter
def fill_array(made: Any, state: tuple[dict[str, Any], list[Any] | None]) -> None:
    members, items = state
    if members:
        vars(made).update(members)
    if items:
        is_writable = made.flags.writeable
        made.flags.writeable = True
        numpy = sys.modules["numpy"]
        dtype = made.dtype
        _flat(made)[:] = numpy.fromiter(items, dtype, len(items)) if dtype.kind == "O" else items
        made.flags.writeable = is_writable


@constructor
def view(base: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> object:
    """Makes a view of an array. Only format 1 calls this."""
    return type(base)(shape, dtype, base, offset, strides)


@reduces("numpy.lib._npyio_impl", "NpzFile")
def _archive(value: Any, scope: SaveScope) -> Reduction:
    """Reduces an open .npz file, whose attribute `f` holds a weak proxy of it."""
    members = {name: each for name, each in vars(value).items() if name != "f"}
    return filled(blank, (type(value), object), fill_archive, (members, vars(value)["f"] is not None))


@setter
def fill_archive(made: Any, state: tuple[dict[str, Any], bool]) -> None:
    members, is_open = state
    vars(made).update(members, f=imported("numpy.lib._npyio_impl").BagObj(made) if is_open else None)


@reduces("builtins", "memoryview")
def _memoryview(value: memoryview, scope: SaveScope) -> Reduction:
    owner = value.obj
    with memoryview(owner) as whole:
        layouts = [(each.shape, each.strides, each.format) for each in (whole, value)]
        offset = _address(value) - _address(whole) if value.nbytes else 0
        if layouts[0] == layouts[1] and not offset:
            return memory_over, (owner, None, value.readonly)
        if not whole.c_contiguous or not (value.c_contiguous or value.ndim == 1):
            raise TypeError("a memoryview with gaps in several dimensions cannot be saved")
    return memory_over, (owner, (offset, value.itemsize, value.nbytes, *layouts[1]), value.readonly)


@constructor
def memory_over(owner: Any, layout: tuple[Any, ...] | None, is_read_only: bool) -> memoryview:
    made: Any = memoryview(owner)
    if layout:
        offset, item_size, size, shape, strides, form = layout
        made = made.cast("B")
        if len(shape) == 1:
            made = made[offset % item_size :]
            made = made[: len(made) // item_size * item_size].cast(form)
            made = made[offset // item_size :: strides[0] // item_size][: shape[0]]
        else:
            made = made[offset : offset + size].cast(form, shape)
    result: memoryview = made.toreadonly() if is_read_only else made
    return result


@reduces("mmap", "mmap")
def _mapping(value: Any, scope: SaveScope) -> Reduction:
    if value.closed:
        return closed_mapping, ()
    origin = shared_memory.origin_of(value)
    is_read_only = memoryview(value).readonly
    if origin.is_shared and origin.has_its_file():
        path = portable_path(origin.path, scope.config)
        return mapping_of_file, (path, origin.offset, len(value), is_read_only, value.tell())
    return mapping_of_memory, (
        scope.stream_for(memoryview(value)),
        len(value),
        origin.is_shared,
        value.tell(),
    )


@constructor
def closed_mapping() -> object:
    (made := imported("mmap").mmap(-1, 1)).close()
    return made


@constructor
def mapping_of_file(path: str, offset: int, size: int, is_read_only: bool, position: int) -> object:
    mmap = imported("mmap")
    fd = os.open(path, os.O_RDONLY if is_read_only else os.O_RDWR)
    try:
        access = mmap.ACCESS_READ if is_read_only else mmap.ACCESS_WRITE
        made = mmap.mmap(fd, size, access=access, offset=offset)
    finally:
        os.close(fd)
    made.seek(position)
    return made


@constructor
def mapping_of_memory(stream: int, size: int, is_shared: bool, position: int) -> object:
    mmap = imported("mmap")
    made = mmap.mmap(-1, size, mmap.MAP_SHARED if is_shared else mmap.MAP_PRIVATE)
    current_load().streams.read_into(stream, memoryview(made))
    made.seek(position)
    return made


@reduces("pyarrow.lib", "Buffer")
def _arrow_buffer(value: Any, scope: SaveScope) -> Reduction:
    """Reduces an Arrow buffer. Each array that shares a buffer gives a new object for it."""
    first = scope.seen.setdefault(("arrow", value.address, value.size), value)
    if first is not value:
        return same, (first,)
    array = _array_around(
        value.address, value.size, scope, otherwise=None
    )  # Arrow takes numpy's memory as it is
    if array is None:
        return NotImplemented
    return arrow_buffer_over, (array, value.address - _address(array), value.size)


@constructor
def arrow_buffer_over(array: Any, offset: int, size: int) -> object:
    return imported("pyarrow").py_buffer(_flat(array).view("u1")[offset : offset + size])
