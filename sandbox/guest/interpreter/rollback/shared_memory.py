"""The memory and the locks that a fork shares and does not copy, and how a rollback puts them back."""

import contextlib
import os
import sys
from _weakref import ReferenceType, ref
from typing import Any

from ...linux import kernel

_MAX_COPIED = 16 << 20  # after every call
_MAP_SHARED = 1
_ACCESS_COPY = 3
_NAMELESS: list[ReferenceType[Any]] = []  # the mappings that are shared, and have no file that keeps them


class MappingOrigin:
    """What a mapping was made from, which `mmap` does not tell. It takes the same arguments."""

    def __init__(
        self,
        fileno: int,
        length: int,
        flags: int = _MAP_SHARED,
        prot: int = 0,
        access: int = 0,
        offset: int = 0,
        **others: object,
    ) -> None:
        self.offset = offset
        self.is_shared = bool(flags & _MAP_SHARED) and access != _ACCESS_COPY
        self.path = ""
        self._inode = 0
        with contextlib.suppress(OSError):
            if (status := os.fstat(fileno)).st_nlink:
                self.path = os.readlink(f"/dev/fd/{fileno}")
                self._inode = status.st_ino

    def has_its_file(self) -> bool:
        with contextlib.suppress(OSError):
            return os.stat(self.path).st_ino == self._inode
        return False


def follow_mappings(module: Any) -> None:
    """Puts a subclass in the place of `mmap.mmap`, which notes each one's origin."""

    class mmap(module.mmap):  # type: ignore[misc]
        __doc__ = module.mmap.__doc__
        __module__ = "mmap"
        __qualname__ = "mmap"
        __slots__ = ("_origin",)

        def __new__(cls, *arguments: Any, **options: Any) -> Any:
            made = super().__new__(cls, *arguments, **options)
            made._origin = MappingOrigin(*arguments, **options)
            if made._origin.is_shared and not made._origin.path:
                _NAMELESS.append(ref(made, _NAMELESS.remove))
            return made

    module.mmap = mmap


def origin_of(mapping: Any) -> MappingOrigin:
    origin: MappingOrigin = mapping._origin
    return origin


class SharedContents:
    """Shared memory and semaphores, as they were just before a fork."""

    def __init__(self, semaphores: list[Any]) -> None:
        self._semaphores = [(each, each._get_value()) for each in semaphores]
        self._copies: list[tuple[ReferenceType[Any], bytes]] = []
        self._is_whole = True
        room = _MAX_COPIED
        mappings = [each for reference in list(_NAMELESS) if (each := reference()) is not None]
        for mapping in sorted((each for each in mappings if not each.closed), key=len):
            if (room := room - len(mapping)) >= 0:
                self._copies.append((ref(mapping), mapping[:]))
            else:
                self._is_whole = False

    def restore(self) -> list[str]:
        """Puts the contents back. Returns a phrase for what was too large to keep, if anything was."""
        for reference, content in self._copies:
            with contextlib.suppress(TypeError):  # it is read-only
                reference()[:] = content  # type: ignore[index]
        for semaphore, value in self._semaphores:
            for _ in range(value - semaphore._get_value()):
                kernel.call("sem_post", semaphore.handle)
            if semaphore.maxvalue > 1 or semaphore._count():  # a lock that a dead child held stays free
                for _ in range(semaphore._get_value() - value):
                    kernel.call("sem_trywait", semaphore.handle)
        return [] if self._is_whole else [f"the contents of shared memory beyond {_MAX_COPIED >> 20} MB"]


def note_contents() -> SharedContents | None:
    """Copies what is shared. Returns None, and quickly, if nothing is."""
    semaphores = []
    if synchronize := sys.modules.get("multiprocessing.synchronize"):
        with contextlib.suppress(AttributeError, RuntimeError):  # a thread is importing it, or making one
            known = list(synchronize.util._afterfork_registry.values())
            semaphores = [each._semlock for each in known if isinstance(each, synchronize.SemLock)]
    return SharedContents(semaphores) if semaphores or _NAMELESS else None
