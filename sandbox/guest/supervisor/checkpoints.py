"""Checkpoints: each a sleeping fork of the interpreter, the files as they were, and the terminal's state."""

import errno
import itertools
import os
from collections.abc import Callable

from ...wire import messages as wire
from ..linux import processes
from ..linux.mappings import mapped_files, shared_regions
from .calls import CallRunner
from .copies import FileCopies, Tree
from .interpreter import MarkProcess
from .terminal import Terminal


class _Checkpoint:
    def __init__(self, mark: MarkProcess, tree: Tree, terminal: wire.TerminalState, mapped: set[str]) -> None:
        self.mark = mark
        self.tree = tree
        self.terminal = terminal
        self.mapped = mapped


class Checkpoints:
    """Makes, rewinds to and releases checkpoints.

    A method that raises OSError has changed nothing, unless its message says otherwise.
    """

    def __init__(self, calls: CallRunner, terminal: Terminal, copies: FileCopies) -> None:
        self._calls = calls
        self._terminal = terminal
        self._copies = copies
        self._kept: dict[int, _Checkpoint] = {}
        self._numbers = itertools.count(1)

    def make(self, request: wire.MakeCheckpoint) -> wire.Message:
        self._drop_dead()
        if len(self._kept) >= wire.MAX_MARKS:
            raise OSError(errno.EMFILE, f"A sandbox keeps at most {wire.MAX_MARKS} marks. Release one")
        self._calls.check_while_idle()
        interpreter = self._calls.interpreter
        # Asked first, as afterwards it would wait for the next standby.
        has_programs = bool(self._calls.children.keepers or self._calls.programs_running())
        request.regions = shared_regions(interpreter.pid)
        ended = self._calls.helper(request)
        if not (mark := interpreter.take_mark()) or ended.stop:
            if mark:
                interpreter.release(mark)
            return ended
        mapped = self._mapped()
        try:
            tree = self._copies.take(mapped)
        except OSError:
            interpreter.release(mark)
            self._drop_dead()
            raise
        self._kept[number := next(self._numbers)] = _Checkpoint(mark, tree, self._terminal.state, mapped)
        was_busy = has_programs or bool(ended.finished and ended.finished.is_busy)
        return wire.CheckpointMade(number=number, was_busy=was_busy)

    def rewind(self, number: int, end_jobs: Callable[[], None]) -> None:
        self._drop_dead()
        if not (checkpoint := self._kept.get(number)):
            raise OSError(errno.ESRCH, "The mark is gone: its process was killed, or went to make room")
        if not self._copies.has_room_for(checkpoint.tree):
            raise OSError(errno.ENOSPC, "No room")
        mapped = self._mapped()

        def put_files_back() -> None:
            end_jobs()
            self._copies.put_back(checkpoint.tree, mapped)

        self._calls.rewind(checkpoint.mark, put_files_back)
        self._terminal.state = checkpoint.terminal

    def release(self, number: int) -> None:
        if checkpoint := self._kept.get(number):
            self._calls.interpreter.release(checkpoint.mark)
        self._drop_dead()

    def _drop_dead(self) -> None:
        self._kept = {number: each for number, each in self._kept.items() if each.mark.is_alive}
        if not self._kept:
            self._copies.forget()

    def _mapped(self) -> set[str]:
        """Returns the files that may change with no inotify event, as they are written through a mapping.

        While a mark holds such a file, not even the mapping's end gives an event.
        """
        sleeping = {*self._calls.children.protected, *self._calls.interpreter.rollback.standbys}
        found = mapped_files(each.pid for each in processes.descendants(os.getpid(), sleeping))
        return found.union(*(each.mapped for each in self._kept.values()))
