"""Finds where a buffer lies, and puts a snapshot's pages in the place of a new buffer's own."""

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterator

from .....wire.messages import LEAST_MAPPED, MALLOC_HEADER
from ....linux import kernel

_FULL_READ_ONLY = 0x11C  # PyBUF_FULL_RO
_PAGE = os.sysconf("SC_PAGE_SIZE")
_IS_MMAPPED = 2  # in the size that glibc keeps before each allocation
_READ_AND_WRITE = 3
_PRIVATE_AND_FIXED = 0x12
_IS_GLIBC = hasattr(kernel.libc, "gnu_get_libc_version")
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MAX_MMAP_THRESHOLD = 32 << 20  # as far as glibc raises it by itself
_new_bytearray = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyByteArray_FromStringAndSize", ctypes.pythonapi)
)
_mmap = ctypes.CFUNCTYPE(ctypes.c_long, *[ctypes.c_long] * 6, use_errno=True)(("mmap", kernel.libc))


def address_of(memory: memoryview) -> int:
    """Returns where the first item lies."""
    description = (ctypes.c_void_p * 16)()  # room for a Py_buffer, which starts with the address
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(memory), description, _FULL_READ_ONLY)
    address = description[0] or 0
    ctypes.pythonapi.PyBuffer_Release(description)
    return address


def unfilled(size: int) -> bytearray:
    """Returns a bytearray whose memory has not been touched. The caller must fill all of it."""
    made: bytearray = _new_bytearray(None, size)
    return made


def fill(target: memoryview, snapshot: int, offset: int) -> bool:
    """Gives a new buffer the snapshot's bytes from `offset` on. Returns False if it had to copy them.

    Its whole pages are shared until written. The buffer's owner still owns it: an array can be resized and
    freed as any other.
    """
    address = address_of(target)
    if not (_has_pages_of_its_own(address, len(target)) and offset % _PAGE == MALLOC_HEADER):
        _read(target, snapshot, offset)
        return False
    # The first page stays malloc's. As the allocation is then two mappings, `realloc` cannot stretch it past
    # the end of the snapshot, and copies it.
    start = _PAGE - MALLOC_HEADER
    size = (len(target) - start) // _PAGE * _PAGE
    if _mmap(address + start, size, _READ_AND_WRITE, _PRIVATE_AND_FIXED, snapshot, offset + start) == -1:
        raise MemoryError(f"a buffer could not be mapped ({os.strerror(ctypes.get_errno())})")
    _read(target[:start], snapshot, offset)
    _read(target[start + size :], snapshot, offset + start + size)
    return True


@contextlib.contextmanager
def large_allocations_mapped() -> Iterator[None]:
    """Has glibc give each large allocation pages of its own, which `fill` can replace.

    Once a large allocation has been freed, glibc takes those up to its size from the heap. It stops adapting
    when it is told a threshold, so it is left with the ones at which it would itself have stopped.
    """
    if not _IS_GLIBC:
        yield
        return
    kernel.libc.mallopt(_M_MMAP_THRESHOLD, LEAST_MAPPED)
    kernel.libc.malloc_trim(0)  # or the heap's free end would still be used first
    try:
        yield
    finally:
        kernel.libc.mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD)
        kernel.libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MAX_MMAP_THRESHOLD)


def _has_pages_of_its_own(address: int, size: int) -> bool:
    """Says whether glibc mapped the allocation by itself, and so will unmap it and not use it again.

    Another allocator may discard pages and take them for zeros, where they would be the snapshot's once more.
    """
    if address % _PAGE != MALLOC_HEADER or size < 2 * _PAGE or not _IS_GLIBC:
        return False
    before, whole = struct.unpack("QQ", ctypes.string_at(address - MALLOC_HEADER, MALLOC_HEADER))
    return bool(not before and whole % _PAGE == _IS_MMAPPED and 0 < whole - size < 2 * _PAGE)


def _read(target: memoryview, snapshot: int, offset: int) -> None:
    while len(target):
        if not (count := os.preadv(snapshot, [target], offset)):
            raise EOFError("a buffer is shorter than its array")
        target = target[count:]
        offset += count
