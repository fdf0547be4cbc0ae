"""Keeps one conversation's sandbox at the state that its messages tell of."""

import contextlib
import logging
import uuid
from collections.abc import Mapping
from concurrent.futures import Future, wait
from functools import partial

from sandbox import Sandbox, SandboxError

from .background import in_background
from .lease import Lease
from .store import Head, StoredConversation

_START = "start"  # a second id of the state before the first message; no message bears it
_log = logging.getLogger("sandcell")


class Timeline:
    """Its caller holds the conversation's lock, and calls one method at a time."""

    def __init__(self, lease: Lease, stored: StoredConversation) -> None:
        self.lease, self.stored = lease, stored
        self.state: str | None = None  # the id of the state that the sandbox was last at
        self._revision: int | None = None  # the sandbox's then; None while a step is changing it
        self._head: Head | None = None  # the store's, as we left it
        self._saving: Future[None] | None = None

    @property
    def changed(self) -> bool:
        """Whether the sandbox has been changed from outside the conversation."""
        return bool(self.lease.box and self.state and self._revision not in (None, self.lease.box.revision))

    def go_to(self, state: str | None) -> Mapping[str, str] | None:
        """Gives the variables that did not come back, or None if the state is gone and the sandbox new.

        With no `state`, it goes to the latest, wherever that was made.
        """
        self.wait()
        head = self.stored.head()
        is_unfinished = self.state is not None and self._revision is None
        if head == self._head and (state == self.state if state else not (is_unfinished and head)):
            self.lease.open()
            return {}
        # The head may also hold what the owner did to the sandbox after that state.
        found = head if state is None or (head and head.state == state) else self.stored.find(state)
        try:
            if found:
                missing = self.stored.restore(box := self.lease.open(), found)
                self.state, self._revision, self._head = found.state, box.revision, found
                return missing
        except SandboxError as error:
            if self.lease.box is None:  # no sandbox starts, and the state is none the worse
                raise
            _log.warning("A conversation's state could not be brought back. %s", error)
        if self.lease.box and (found or self.state):  # else it holds only what its owner has just put in
            self.lease.renew()
        self.state, self._revision, self._head = None, None, head
        self.lease.open()
        return None if state or found else {}

    def go_to_start(self) -> None:
        """For a conversation with no messages yet: a new one, or one that is replayed from its beginning."""
        self.wait()
        head = self.stored.head()
        is_prepared = head == self._head and (self.state is None or self.changed)  # by the owner, just now
        if not is_prepared:
            self.go_to(_START)

    def begin_step(self) -> None:
        """A step that never reports back still changes the sandbox, so no recorded id may stand for it."""
        self.wait()
        self.state, self._revision = uuid.uuid4().hex, None

    def record(self) -> str:
        """The id of the sandbox's present state, which is then saved in the background."""
        box = self.lease.open()
        if self.state is None or self.state == _START or self._revision != box.revision:
            self.wait()
            is_first = self.state is None and self._head is None
            self.state, self._revision = uuid.uuid4().hex, box.revision
            self._saving = in_background(partial(self._save, box, self.state, *[_START] * is_first))
        return self.state

    def wait(self, seconds: float | None = None) -> None:
        if self._saving:
            wait([self._saving], seconds)

    def keep_changes(self) -> None:
        """Before the sandbox closes. Takes the lock itself, and gives way to a worker that has gone on."""
        self.wait()
        box = self.lease.box
        if box and not box.closed and (self.state is None or self.changed):
            with contextlib.suppress(SandboxError), self.stored.locked():
                if self.stored.head() == self._head:
                    self._save(box, self.state or _START)

    def _save(self, box: Sandbox, *states: str) -> None:
        try:
            self._head = self.stored.save(box, *states)
        except (SandboxError, OSError) as error:
            if not box.closed:
                _log.warning(
                    "A conversation's state was not saved, so it lasts only as its sandbox does. %s", error
                )
