"""The seccomp filter: an allow-list of system calls, some narrowed by argument, some sent to the broker.

It is assembled here, not by libseccomp, because it must load with nothing installed, in any image.
"""

import ctypes
import errno
import os
import struct
from collections.abc import Iterable

from . import kernel, syscalls

FORKS = ("clone", "fork", "vfork")
SIGNALS = ("kill", "tgkill", "tkill")
FILE_CHANGES = ("chmod", "fchmod", "fchmodat", "utimensat", "truncate")  # Landlock does not cover these

_ALLOW, _NOTIFY, _ERRNO = 0x7FFF0000, 0x7FC00000, 0x00050000
_NAMESPACE_FLAGS = 0x7E020000
# Queries and descriptor flags only: the others change inode flags or aim SIGIO at a chosen process.
_IOCTLS = (0x5401, 0x802C542A, 0x540F, 0x5413, 0x541B, 0x5421, 0x5450, 0x5451)
# All but owners, leases and notifications.
_FCNTLS = (0, 1, 2, 3, 4, 5, 6, 7, 36, 37, 38, 1030, 1032)
# Names, capability queries, and the death signal. A process may not hide from the supervisor.
_PRCTLS = (1, 2, 3, 15, 16, 21, 23, 38, 39, 0x53564D41)


def _instruction(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_true, if_false, value)


def _verdict(action: int) -> bytes:
    return _instruction(0x06, action)


def _fail(code: int) -> bytes:
    return _verdict(_ERRNO | code)


def _require(argument: int, values: Iterable[int], code: int = errno.EPERM, mask: int = 0xFFFFFFFF) -> bytes:
    """Fails with `code` unless the masked argument is one of `values`; otherwise goes on."""
    values = list(values)
    load = _instruction(0x20, 16 + 8 * argument) + _instruction(0x54, mask)
    tests = (_instruction(0x15, value, len(values) - index) for index, value in enumerate(values))
    return load + b"".join(tests) + _fail(code)


def build(socket_families: list[int], brokered: bool) -> bytes:
    machine = os.uname().machine
    if machine not in syscalls.ARCHITECTURES:
        raise OSError(f"there is no seccomp filter for {machine}")
    # Before Linux 6.2, Landlock lets O_RDONLY | O_TRUNC empty a file that may only be read.
    opens = (0, 1, 2, os.O_TRUNC | 1, os.O_TRUNC | 2), errno.EACCES, os.O_TRUNC | 3
    checks = {
        "open": _require(1, *opens),
        "openat": _require(2, *opens),
        "ioctl": _require(1, _IOCTLS, errno.ENOTTY),
        "fcntl": _require(1, _FCNTLS),
        "prctl": _require(0, _PRCTLS),
        "clone": _require(0, [0], mask=_NAMESPACE_FLAGS),
        "socket": _require(0, socket_families),
        # Streams only: one of a datagram pair could still send to any address.
        "socketpair": _require(0, [1]) + _require(1, [1, 5], mask=0xF),
        "prlimit64": _require(0, [0]),
        "sched_setaffinity": _require(0, [0]),
        "setpriority": _require(0, [0]) + _require(1, [0]),
        "seccomp": _fail(errno.EPERM),  # a second filter could take the broker's calls
        "fallocate": _fail(errno.EOPNOTSUPP),  # reserves space that a file's size does not show
    }
    program = _instruction(0x20, 4) + _instruction(0x15, syscalls.ARCHITECTURES[machine], 1)
    program += _fail(errno.ENOSYS) + _instruction(0x20, 0)
    numbers = syscalls.numbers(machine)
    plain = []
    for name, number in numbers.items():
        if "xattr" in name or "chown" in name:
            body = _fail(errno.EOPNOTSUPP if "xattr" in name else errno.EPERM)
        elif brokered and name in FORKS + SIGNALS + FILE_CHANGES:
            body = checks.get(name, b"") + _verdict(_NOTIFY)
        elif name in checks:
            body = checks[name] + _verdict(_ALLOW)
        else:
            plain.append(number)
            continue
        program += _instruction(0x15, number, 0, len(body) // 8) + body
    program += b"".join(_instruction(0x15, number, len(plain) - index) for index, number in enumerate(plain))
    return program + _fail(errno.ENOSYS) + _verdict(_ALLOW)


def install(program: bytes, brokered: bool) -> int:
    """Applies the filter to this process for good. If `brokered`, returns the descriptor to listen on."""
    instructions = ctypes.create_string_buffer(program, len(program))
    description = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    number = syscalls.numbers(os.uname().machine)["seccomp"]
    return kernel.call("syscall", number, 1, 8 if brokered else 0, description)
