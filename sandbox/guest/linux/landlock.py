"""Landlock: which files a process may open. It holds for the process and all that it starts."""

import os
import stat
import struct
from collections.abc import Iterable

from . import kernel

_ASK_VERSION = _RULE_PATH_BENEATH = 1
EXECUTE, WRITE_FILE, READ_FILE, READ_DIR, REMOVE_DIR = 1, 2, 4, 8, 16
_MAKE_DEVICES = 1 << 6 | 1 << 11
_TRUNCATE = 1 << 14
READ = EXECUTE | READ_FILE | READ_DIR
WRITE = (1 << 15) - 1 & ~_MAKE_DEVICES
DEVICE = READ_FILE | WRITE_FILE | _TRUNCATE
_SCOPES = 0b11  # abstract sockets, and signals


def version() -> int:
    """Returns the kernel's Landlock ABI, or 0."""
    try:
        return kernel.syscall("landlock_create_ruleset", None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(rules: Iterable[tuple[str, int]]) -> None:
    """Allows from now on only these paths, with these rights. Paths that are not there are passed over."""
    abi = version()
    handled = (1 << (15 if abi >= 3 else 14)) - 1
    ruleset = _create(handled, _SCOPES if abi >= 6 else 0)
    for path, rights in rules:
        try:
            fd = os.open(path, os.O_PATH)
        except OSError:
            continue
        if not stat.S_ISDIR(os.fstat(fd).st_mode):
            rights &= EXECUTE | DEVICE
        kernel.syscall(
            "landlock_add_rule", ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights & handled, fd), 0
        )
        os.close(fd)
    _enforce(ruleset)


def scope_signals() -> None:
    """Where the kernel can, stops this process from signalling the ones above it."""
    if version() >= 6:
        _enforce(_create(0, _SCOPES))


def _create(handled: int, scopes: int) -> int:
    return kernel.syscall("landlock_create_ruleset", struct.pack("QQQ", handled, 0, scopes), 24, 0)


def _enforce(ruleset: int) -> None:
    kernel.syscall("landlock_restrict_self", ruleset, 0)
    os.close(ruleset)
