"""A system call that seccomp has handed over, and the memory of the process that waits for its answer."""

import ctypes
import errno
import fcntl
import os
import struct

from ..linux import kernel, procfs

_RECEIVE, _SEND, _IS_VALID = 0xC0502100, 0xC0182101, 0x80082102  # the listener's ioctls
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_RESPONSE = struct.Struct("QqiI")
_FLAG_CONTINUE = 1
_ADD_DESCRIPTOR = 0x40182103
_UNDER_THAT_NUMBER = 1
_LONGEST_PATH = 4096


class Notification:
    """One system call that waits for the broker's answer. Its methods raise OSError if the caller is gone."""

    def __init__(self, listener: int) -> None:
        fcntl.ioctl(listener, _RECEIVE, received := bytearray(_NOTIFICATION.size))
        self._listener = listener
        self._memory = -1
        self.arguments: list[int]
        self.caller: int
        self._token, self.caller, _, self.number, _, _, *self.arguments = _NOTIFICATION.unpack(received)

    def int_at(self, index: int) -> int:
        return ctypes.c_int(self.arguments[index]).value

    def path_at(self, index: int) -> str:
        """Returns the path that an argument points to, or "" for a null pointer."""
        data = self.read(self.arguments[index], _LONGEST_PATH) if self.arguments[index] else b"\0"
        path, end, _ = data.partition(b"\0")
        if not end:
            raise OSError(errno.ENAMETOOLONG, "")
        return os.fsdecode(path)

    def link_to(self, folder: int) -> str:
        """Returns a path of ours that leads to the caller's descriptor, or to its working directory."""
        return f"{procfs.root}/{self.caller}/" + ("cwd" if folder == kernel.AT_FDCWD else f"fd/{folder}")

    def read(self, address: int, size: int) -> bytes:
        if self._memory < 0:
            self._memory = os.open(f"{procfs.root}/{self.caller}/mem", os.O_RDONLY)
        return os.pread(self._memory, size, address)

    def write(self, address: int, data: bytes) -> None:
        memory = os.open(f"{procfs.root}/{self.caller}/mem", os.O_WRONLY)
        try:  # if it no longer waits, that memory is in other use, or another process has its number
            fcntl.ioctl(self._listener, _IS_VALID, struct.pack("Q", self._token))
            os.pwrite(memory, data, address)
        finally:
            os.close(memory)

    def write_word(self, address: int, value: int) -> None:
        """Writes eight bytes of the caller's memory. Unlike `write`, it works where /proc is read-only."""
        word = ctypes.c_uint64(value)
        ours, theirs = (
            struct.pack("PN", at, ctypes.sizeof(word)) for at in (ctypes.addressof(word), address)
        )
        fcntl.ioctl(self._listener, _IS_VALID, struct.pack("Q", self._token))
        kernel.call("process_vm_writev", self.caller, ours, 1, theirs, 1, 0)

    def replace_descriptor(self, number: int, ours: int, flags: int) -> None:
        """Puts a copy of our descriptor in place of the caller's. It needs Linux 5.9."""
        request = struct.pack("QIIII", self._token, _UNDER_THAT_NUMBER, ours, number, flags)
        fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, request)

    def let_go_of_memory(self) -> None:
        if self._memory >= 0:
            os.close(self._memory)
            self._memory = -1

    def answer(self, result: int | None, error: int = 0) -> None:
        """Lets the caller go on. With neither a result nor an error, the kernel carries the call out."""
        self.let_go_of_memory()
        flags = _FLAG_CONTINUE if result is None and not error else 0
        fcntl.ioctl(self._listener, _SEND, _RESPONSE.pack(self._token, result or 0, -error, flags))
