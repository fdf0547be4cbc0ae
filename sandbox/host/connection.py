"""Starts a sandbox's guest, sends it requests, and starts another if it dies."""

import contextlib
import dataclasses
import logging
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from .. import forks, interrupts
from ..backends.jail import Launcher, Spec
from ..backends.remote.protocol import Noted, Reopened
from ..errors import (
    BadShare,
    RestoreFailed,
    SandboxError,
    ServerError,
    ServerUnavailable,
    SessionLost,
    StateDamaged,
)
from ..wire.messages import Done, Message, Ping, Question, ReadFile, Reset, RunHelper
from .channel import Channel, ChannelClosed
from .covers import Covers
from .job_tracker import JobTracker
from .live_packages import LivePackages
from .mutations import JOB_WRITES
from .pending import PendingNotes
from .pipeline import pipelined
from .replies import REQUEST_SECONDS, reply_to
from .sharing import Item
from .transfer import Reply, Transfer, only
from .turns import Turns

OnQuestion = Callable[[Question], None]
Value = TypeVar("Value")
_MAX_MOVES = 3
_log = logging.getLogger("sandcell")


class Restarted(SessionLost):
    """The guest was found dead, and a new one has been started."""


class Connection(Turns):
    """The host's hold on one guest, and on each that replaces it. Raises CannotStart."""

    def __init__(self, backend: str, spec: Spec, launcher: Launcher) -> None:
        super().__init__()
        self.backend = backend
        self._spec = spec
        self._launcher = launcher
        self.shared: list[Item] = []  # what a new guest gets again
        self.restarts = 0
        self.has_had_marks = False
        self.pending = PendingNotes()
        self.withheld: list[str] = []
        self.missing: dict[str, str] = {}  # the variables that the last restore could not bring, and why
        self._is_restarting = False
        self.on_start: list[Callable[[Channel], object]] = []  # each hears of every later guest
        self.on_loss: list[Callable[[PendingNotes], object]] = []  # each hears of a loss as it is told
        self.after_call: list[Callable[[], list[str]]] = []  # each gives notes for a call that has ended
        self.on_lost_cover: weakref.WeakMethod[Callable[[str], None]] | None = None  # moves the session
        self.live_packages = LivePackages()
        self.jobs = JobTracker(self.note_job_writes)
        forks.renew_in_children(self)
        self._start()

    @property
    def files(self) -> Transfer:
        return Transfer(self.ask_all, self._spec.limits.disk_mb, at_once=self.function_access.is_writing)

    def ask(self, request: Message, expected: type[Reply], on_question: OnQuestion | None = None) -> Reply:
        """Sends a request that runs nothing of the model's. Raises OSError, Restarted or SandboxError."""
        return only(self.ask_all([request], expected, on_question))

    def ask_all(
        self, requests: Iterable[Message], expected: type[Reply], on_question: OnQuestion | None = None
    ) -> Iterator[Reply | OSError]:
        """Like `ask` for each in turn, with the next few sent ahead. One that fails gives its error."""
        channel = self.channel
        try:
            yield from pipelined(
                channel, requests, lambda each: self._await(channel, each, expected, on_question)
            )
            return
        except ChannelClosed:
            if self._is_restarting:
                raise
            if self.function_access.is_callers:  # the call finds that out too, and starts another
                raise SessionLost("The sandbox has ended.") from None
            with self.turn():
                if channel is self.channel:  # or a running call has met the same end first
                    has_a_state = self.restart()
                    said = "The sandbox ended, and was started anew."
                    _log.warning(said)
                    if has_a_state:
                        raise Restarted(" ".join([said, *self.pending.sentences()])) from None
        raise Restarted("The sandbox ended, with its variables and files, and was started anew.")

    def ask_retrying(self, request: Message, expected: type[Reply]) -> Reply:
        """Like `ask`, but asks the new guest if the old one turns out to be dead."""
        return self.retrying(lambda: self.ask(request, expected))

    def retrying(self, work: Callable[[], Value]) -> Value:
        """Does `work`, in the new guest if the old one turns out to be dead."""
        with contextlib.suppress(Restarted):
            return work()
        return work()

    def is_alive(self, seconds: float = REQUEST_SECONDS) -> bool:
        """Returns whether the guest answers in that time."""
        channel = self.channel
        deadline = time.monotonic() + seconds
        with contextlib.suppress(ChannelClosed, SandboxError), self.turn(), channel.expecting(ping := Ping()):
            channel.send(ping)
            return isinstance(channel.await_reply(ping.id, lambda: deadline), Done)
        return False

    def restart(self) -> bool:
        """Starts a new guest. Returns whether it has a stored state, and not just the shared files.

        Raises:
            SandboxError: it is then closed, unless a store or a server has the session for a retry.
        """
        running = self.running
        self.running = None
        self.revision += 1
        self.restarts += 1
        self.is_down = False
        self._is_restarting = True
        try:
            self._finalizer()
            self.require_open()
            self._start()
            return self._refill()
        except BaseException as error:
            self.is_down = True
            if not isinstance(error, SandboxError | ChannelClosed) or isinstance(error, StateDamaged):
                raise
            if (self.persistence or isinstance(error, ServerError)) and not self.closed:
                kind = ServerUnavailable if isinstance(error, ServerError) else RestoreFailed
                raise kind(f"The sandbox ended, and is not back yet; try again. {error}") from None
            self.close()
            raise SessionLost(f"The sandbox ended, with its variables and files. {error}") from None
        finally:
            self._is_restarting = False
            self.running = running

    def renew_covers(self) -> None:
        for _ in range(_MAX_MOVES):  # the host may replace it again meanwhile
            if not (lost := self.covers.lost()):
                return
            self._move(lost)
        self.covers.require_in_place()

    def require_covered(self, request: Message) -> None:
        """Raises BadShare if the reply that has come for a helper or a read may show what was hidden."""
        if isinstance(request, RunHelper | ReadFile):
            self.covers.require_in_place()

    def start_over_with(self, libraries: Sequence[str]) -> None:
        """Swaps a local guest, whose contents are about to be replaced, for one that has those imported."""
        if self.has_had_marks or self._spec.wanted or not self.channel.is_local:
            return
        if set(libraries) - {*self._spec.libraries, *self._spec.preload}:
            self._spec = dataclasses.replace(self._spec, libraries=libraries)
            close_the_old = self._finalizer
            self._start()
            close_the_old()

    def clear(self) -> None:
        """Leaves the guest as a new one would be, with only the shared files."""
        self.revision += 1
        self.ask_retrying(Reset(files=True), Done)
        self.pending = PendingNotes()
        self.missing = {}
        self._share_again()

    def start_next_with(self, packages: Sequence[str]) -> None:
        """Sets the packages that each later guest starts with."""
        self._spec = dataclasses.replace(self._spec, packages=packages)

    def put_packages_back(self) -> None:
        """Copies in again what was installed, after the files have gone back to an earlier time."""
        try:
            self.live_packages.put_back(self.ask_all, self.files)
        except OSError as error:
            self.pending.add(PendingNotes(notes=[f"The libraries that were installed are gone: {error}."]))

    def hand_over(self) -> tuple[Channel, Spec, Launcher]:
        """Closes this connection, and leaves its guest running for the caller."""
        self.closed = True
        self._finalizer.detach()
        return self.channel, self._spec, self._launcher

    def take_over(self, other: "Connection") -> None:
        """Goes on with the guest of another connection, which holds the same session. Ours ends."""
        end_ours = self._finalizer
        with interrupts.held_back(interrupts.BRIEFLY):
            channel, self._spec, self._launcher = other.hand_over()
            self._hold(channel, other.workspace, other.covers)
        self.missing = other.missing
        self.pending.add(other.pending)
        with contextlib.suppress(SandboxError):  # an engine that is gone has nothing to remove
            end_ours()

    def drop_variables(self) -> None:
        """Takes over from a guest that has lost its variables the duty of telling so."""
        self.ask(Reset(), Done)
        self.pending.add(
            PendingNotes("some", ["The interpreter was lost, and with it all variables and imports."])
        )

    def note_job_writes(self) -> None:
        """Has a stored session saved again, for what jobs have written. Raises SandboxError."""
        if self.persistence and not self.is_down:
            with self.change(JOB_WRITES):
                pass

    def take_pending(self) -> PendingNotes:
        pending = self.pending
        if pending.loss != "none":
            for hear in self.on_loss:
                hear(pending)
        is_kept = self.persistence and self.persistence.has_another_reader
        self.pending = PendingNotes(notes=pending.in_words()) if is_kept else PendingNotes()
        return pending

    def close(self) -> None:
        self.closed = True
        if running := self.running:
            running.set()
        with self._lock, contextlib.suppress(SandboxError):  # an engine that is gone has nothing to remove
            self._finalizer()
        self.covers = Covers()  # which frees its descriptors
        self.jobs.lose_all()

    def _start(self) -> None:
        started = time.monotonic()
        covers = Covers(self._spec.mounts)
        with interrupts.held_back(interrupts.BRIEFLY):
            jail, config = self._launcher(self.backend, self._spec)
            self._hold(Channel(jail, config), config.workspace, covers)
        _log.debug("Started a %s sandbox in %.0f ms.", self.backend, (time.monotonic() - started) * 1000)

    def _hold(self, channel: Channel, workspace: str, covers: Covers) -> None:
        covers.inherit(self.covers)
        self.channel = channel
        self.covers = covers
        if not isinstance(channel.ready, Reopened):  # or the server says what became of them
            self.jobs.lose_all()
        self._finalizer = weakref.finalize(self, _close_if_ours, channel, self.backend, os.getpid())
        self.workspace = workspace
        self.live_packages.note_start(self._spec.packages)
        for hear in self.on_start:
            hear(channel)

    def _move(self, lost: str) -> None:
        if not (move := self.on_lost_cover and self.on_lost_cover()):
            raise BadShare(f"The host has replaced {lost}, which this sandbox cannot hide again.")
        running = self.running
        self.running = None  # a call that is about to be sent
        try:
            move(lost)
        except (SandboxError, OSError) as error:
            if self.closed:
                raise
            raise BadShare(
                f"The host has replaced {lost}. To hide that again the session must move to a new sandbox, "
                f"and nothing runs or is read until it has. The move failed: {error}"
            ) from error
        finally:
            self.running = running

    def _refill(self) -> bool:
        if self.persistence and self.persistence.refill():
            return True
        if isinstance(ready := self.channel.ready, Reopened):  # the server has kept the session
            self._add_notes(ready.noted)
            return True
        self._share_again()
        self.pending.add(PendingNotes("all"))
        return False

    def _share_again(self) -> None:
        self.files.copy_in([item for item in self.shared if item.is_in_place()])
        self.put_packages_back()

    def _add_notes(self, noted: Noted) -> None:
        self.pending.add(PendingNotes("some" if noted.is_loss else "none", noted.printable_notes()))

    def _await(
        self, channel: Channel, request: Message, expected: type[Reply], on_question: OnQuestion | None
    ) -> Reply | OSError:
        def handle(message: Message) -> bool:
            if isinstance(message, Noted):
                self._add_notes(message)
            elif isinstance(message, Question) and on_question:
                on_question(message)
            return isinstance(message, Noted | Question)

        reply = reply_to(request, channel, expected, handle, self.require_open, self._spec.limits.disk_mb)
        self.require_covered(request)
        return reply


def _close_if_ours(channel: Channel, backend: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked copy of the host must not end its parent's sandbox
        with interrupts.held_back(interrupts.BRIEFLY):
            channel.close()
        _log.debug("Ended a %s sandbox.", backend)
