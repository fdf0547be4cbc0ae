"""The seccomp filter: an allow-list of system calls, some narrowed by argument, some sent to the broker.

It is assembled here, not by libseccomp, because it must load with nothing installed, in any image.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import ctypes
import errno
import functools
import os
import struct
from collections.abc import Iterable

from . import kernel, syscalls

# Classic BPF's opcodes.
_LOAD_WORD, _AND, _JUMP_IF_EQUAL, _JUMP_IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_INSTRUCTION = struct.Struct("HBBI")
_AT_NUMBER, _AT_ARCHITECTURE, _AT_ARGUMENTS = 0, 4, 16  # in struct seccomp_data
_ALLOW, _NOTIFY, _ERRNO = 0x7FFF0000, 0x7FC00000, 0x00050000
_SET_MODE_FILTER, _NEW_LISTENER = 1, 8
_NAMESPACE_FLAGS = 0x7E020000  # every CLONE_NEW*
_SOCKET_TYPE_MASK = 0xF
_THIS_PROCESS = 0
_ADDRESS_LENGTH = 5  # which argument of sendto that is
NETWORK_CALLS = frozenset(["connect", "sendto"])

# Queries and descriptor flags only: the others change inode flags or aim SIGIO at a chosen process.
_IOCTLS = {
    "TCGETS": 0x5401, "TCGETS2": 0x802C542A, "TIOCGPGRP": 0x540F, "TIOCGWINSZ": 0x5413,
    "FIONREAD": 0x541B, "FIONBIO": 0x5421, "FIONCLEX": 0x5450, "FIOCLEX": 0x5451,
}  # fmt: skip
# All but owners, leases and notifications.
_FCNTLS = {
    "F_DUPFD": 0, "F_GETFD": 1, "F_SETFD": 2, "F_GETFL": 3, "F_SETFL": 4, "F_GETLK": 5, "F_SETLK": 6,
    "F_SETLKW": 7, "F_OFD_GETLK": 36, "F_OFD_SETLK": 37, "F_OFD_SETLKW": 38, "F_DUPFD_CLOEXEC": 1030,
    "F_GETPIPE_SZ": 1032,
}  # fmt: skip
# Not PR_SET_DUMPABLE: a process may not hide from the supervisor.
_PRCTLS = {
    "PR_SET_PDEATHSIG": 1, "PR_GET_PDEATHSIG": 2, "PR_GET_DUMPABLE": 3, "PR_SET_NAME": 15, "PR_GET_NAME": 16,
    "PR_GET_SECCOMP": 21, "PR_CAPBSET_READ": 23, "PR_SET_NO_NEW_PRIVS": 38, "PR_GET_NO_NEW_PRIVS": 39,
    "PR_SVE_GET_VL": 51, "PR_SME_GET_VL": 64, "PR_SET_VMA": 0x53564D41,
}  # fmt: skip


def _instruction(opcode: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return _INSTRUCTION.pack(opcode, if_true, if_false, value)


def _verdict(action: int) -> bytes:
    return _instruction(_RETURN, action)


def _fail(code: int) -> bytes:
    return _verdict(_ERRNO | code)


def _skip_one_if_among(values: list[int]) -> bytes:
    """Jumps over the instruction after these if the loaded word is one of `values`."""
    return b"".join(_instruction(_JUMP_IF_EQUAL, value, len(values) - at) for at, value in enumerate(values))


def _require(argument: int, values: Iterable[int], code: int = errno.EPERM, mask: int = 0xFFFFFFFF) -> bytes:
    """Fails with `code` unless the masked argument is one of `values`; otherwise goes on."""
    load = _instruction(_LOAD_WORD, _AT_ARGUMENTS + 8 * argument) + _instruction(_AND, mask)
    return load + _skip_one_if_among(list(values)) + _fail(code)


def _allow_unless(argument: int, value: int) -> bytes:
    """Allows the call at once unless the argument is `value`; otherwise goes on."""
    load = _instruction(_LOAD_WORD, _AT_ARGUMENTS + 8 * argument)
    return load + _skip_one_if_among([value]) + _verdict(_ALLOW)


def _allow_if_zero(argument: int) -> bytes:
    """Allows the call at once if the argument is zero; otherwise goes on."""
    load = _instruction(_LOAD_WORD, _AT_ARGUMENTS + 8 * argument)
    return load + _instruction(_JUMP_IF_EQUAL, 0, 0, 1) + _verdict(_ALLOW)


def _open_flags(argument: int, hide_paths: bool) -> bytes:
    # Before Linux 6.2, Landlock lets O_RDONLY | O_TRUNC empty a file that may only be read.
    modes = os.O_RDONLY, os.O_WRONLY, os.O_RDWR, os.O_TRUNC | os.O_WRONLY, os.O_TRUNC | os.O_RDWR
    check = _require(argument, modes, errno.EACCES, os.O_TRUNC | os.O_ACCMODE)
    if hide_paths:  # Landlock lets O_PATH open any file, and fstat would then tell its size
        folder = os.O_PATH | os.O_DIRECTORY
        check += _require(argument, (0, os.O_DIRECTORY, folder), errno.EACCES, folder)
    return check


def _allow_only(numbers: Iterable[int]) -> bytes:
    """Allows these calls and fails the rest. It tests runs of numbers, as a long filter is slow to load."""
    program = b""
    allowed = {*numbers}
    for number in sorted(allowed):
        if number - 1 not in allowed:
            program += _instruction(_JUMP_IF_AT_LEAST, number, 1) + _fail(errno.ENOSYS)
        if number + 1 not in allowed:
            program += _instruction(_JUMP_IF_AT_LEAST, number + 1, 1) + _verdict(_ALLOW)
    return program + _fail(errno.ENOSYS)


@functools.cache
def build(socket_families: tuple[int, ...], brokered: frozenset[str], hide_paths: bool = False) -> bytes:
    """Assembles the filter. `brokered` names the calls that wait for the broker's answer. Raises OSError."""
    machine = os.uname().machine
    families = list(socket_families)
    if machine not in syscalls.ARCHITECTURES:
        raise OSError(errno.ENOSYS, f"there is no seccomp filter for {machine}")
    # Streams only: one of a datagram pair could still send to any address.
    stream = _require(1, [_socket.SOCK_STREAM, _socket.SOCK_SEQPACKET], mask=_SOCKET_TYPE_MASK)
    checks = {
        "open": _open_flags(1, hide_paths),
        "openat": _open_flags(2, hide_paths),
        "ioctl": _require(1, _IOCTLS.values(), errno.ENOTTY),
        "fcntl": _require(1, _FCNTLS.values()),
        "prctl": _require(0, _PRCTLS.values()),
        "clone": _require(0, [0], mask=_NAMESPACE_FLAGS),
        "socket": _require(0, families),
        "socketpair": _require(0, [_socket.AF_UNIX]) + stream,
        "prlimit64": _require(0, [_THIS_PROCESS]),
        "sched_setaffinity": _require(0, [_THIS_PROCESS]),
        "setpriority": _require(0, [os.PRIO_PROCESS]) + _require(1, [_THIS_PROCESS]),
        "seccomp": _fail(errno.EPERM),  # a second filter could take the broker's calls
        "fallocate": _fail(errno.EOPNOTSUPP),  # reserves space that a file's size does not show
    }
    if "rt_sigaction" in brokered:
        # Only as dash calls it, with no place for the old action. So bash never waits for the broker.
        checks["rt_sigaction"] = _allow_unless(0, _signal.SIGCHLD) + _allow_unless(2, 0)
    if "sendto" in brokered:
        checks["sendto"] = _allow_if_zero(_ADDRESS_LENGTH)
    if not families:  # on one of a pair they can only fail, but their error tells whether a path exists
        checks["bind"] = checks["connect"] = _fail(errno.EPERM)
    program = _instruction(_LOAD_WORD, _AT_ARCHITECTURE)
    program += _skip_one_if_among([syscalls.ARCHITECTURES[machine]]) + _fail(errno.ENOSYS)
    program += _instruction(_LOAD_WORD, _AT_NUMBER)
    for name, number in syscalls.numbers().items():
        if "xattr" in name or "chown" in name:
            body = _fail(errno.EOPNOTSUPP if "xattr" in name else errno.EPERM)
        elif name in brokered or name in checks:
            body = checks.get(name, b"") + _verdict(_NOTIFY if name in brokered else _ALLOW)
        else:
            continue
        program += _instruction(_JUMP_IF_EQUAL, number, 0, len(body) // _INSTRUCTION.size) + body
    return program + _allow_only(syscalls.numbers().values())


def without_sockets() -> bytes:
    """Assembles a filter that refuses only new sockets. Pairs are still allowed."""
    refuse = _instruction(_JUMP_IF_EQUAL, syscalls.numbers()["socket"], 0, 1) + _fail(errno.EPERM)
    return _instruction(_LOAD_WORD, _AT_NUMBER) + refuse + _verdict(_ALLOW)


def handing_over_network() -> bytes:
    """Assembles a filter that refuses nothing, and sends the broker the calls that name an address."""
    program = _instruction(_LOAD_WORD, _AT_ARCHITECTURE)
    program += _skip_one_if_among([syscalls.ARCHITECTURES[os.uname().machine]]) + _verdict(_ALLOW)
    program += _instruction(_LOAD_WORD, _AT_NUMBER)
    for name, check in (("connect", b""), ("sendto", _allow_if_zero(_ADDRESS_LENGTH))):
        body = check + _verdict(_NOTIFY)
        program += (
            _instruction(_JUMP_IF_EQUAL, syscalls.numbers()[name], 0, len(body) // _INSTRUCTION.size) + body
        )
    return program + _verdict(_ALLOW)


def install(program: bytes, brokered: bool) -> int:
    """Applies the filter to this process for good. If `brokered`, returns the descriptor to listen on."""
    address = ctypes.c_void_p.from_buffer(ctypes.c_char_p(program)).value
    description = struct.pack("HP", len(program) // _INSTRUCTION.size, address)
    return kernel.syscall("seccomp", _SET_MODE_FILTER, _NEW_LISTENER if brokered else 0, description)
