"""Linux calls that Python's `os` lacks."""

import ctypes
import os
import struct
import sys

LINUX = sys.platform == "linux"
PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_CAPBSET_DROP, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = (
    1,
    4,
    24,
    36,
    38,
)
_libc = ctypes.CDLL(None, use_errno=True) if LINUX else None


def call(function: str, *arguments: object) -> int:
    """Calls a function of the C library. Raises OSError."""
    if _libc is None:
        raise OSError(f"{function} needs Linux")
    words = [ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments]
    result: int = getattr(_libc, function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def prctl(option: int, value: int) -> None:
    if LINUX:
        call("prctl", option, value, 0, 0, 0)


def drop_privileges() -> None:
    """After this, even root has no capabilities, and no program that it starts can regain them."""
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    if LINUX:
        call("capset", struct.pack("Ii", 0x20080522, 0), bytes(24))
