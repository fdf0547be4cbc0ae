"""Keeps a fork of the host, such as a web server's worker, apart from its parent's sandboxes.

A guest ends when its channel closes, so a child gives up its copy of every channel. It also has none of its
parent's threads, so whatever they had locked or were going to do is made anew.
"""

import contextlib
import os
import socket
import threading
import weakref
from collections.abc import Iterator
from typing import Protocol

_PATIENCE = 10  # seconds for which a fork waits


class Renewable(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, which has only one thread. It must not wait for anything."""


_renewables: weakref.WeakSet[Renewable] = weakref.WeakSet()
_channels: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_changed = threading.Condition()
_postponers: list[int] = []  # threads


def renew_in_children(renewable: Renewable) -> None:
    _renewables.add(renewable)


def keep_from_children(channel: socket.socket) -> None:
    """Has a fork give up its copy of the socket. Call it in the `postponed` block that made the socket."""
    _channels.add(channel)


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Has other threads' forks wait, while there are descriptors that a child would not know to give up."""
    with _changed:
        _postponers.append(thread := threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _postponers.remove(thread)
            _changed.notify_all()


def _before() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_postponers) <= {threading.get_ident()}, _PATIENCE)


def _in_parent() -> None:
    _changed.release()


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _postponers[:] = [thread for thread in _postponers if thread == threading.get_ident()]
    if descriptors := [fd for channel in _channels if (fd := channel.fileno()) >= 0]:
        # Replaced and not closed: its owner still has the number, and must reach nothing with it.
        with open(os.devnull, "rb") as nothing:
            for fd in descriptors:
                os.dup2(nothing.fileno(), fd, inheritable=False)
    _channels.clear()
    for renewable in list(_renewables):
        renewable.after_fork()


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
