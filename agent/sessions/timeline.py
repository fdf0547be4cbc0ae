"""Keeps one conversation's sandbox at the state that its messages tell of."""

import logging
import uuid

from sandbox import Sandbox, StateDamaged
from sandbox.state.conversation import StoredConversation
from sandbox.state.layout import Head
from sandbox.state.session import FIRST_STATE, Phase, StoredSession

from .lease import Lease

_log = logging.getLogger("sandcell")


class Timeline:
    """Chooses the state that `stored_session` goes to. The caller holds the conversation's lock."""

    def __init__(self, lease: Lease, stored: StoredConversation) -> None:
        self._lease = lease
        self.stored_session = StoredSession[Sandbox](stored, falls_back=True, is_shared=True)
        self._revision: int | None = None  # the sandbox's, when it was just as its state's id says
        self._needs_an_id = False  # it was restored with changes that came after its id

    def go_to(self, state: str | None) -> bool:
        """Goes to a state, or with None to the latest. Returns False if it is gone.

        Raises:
            SandboxError: it cannot be had now. Nothing is lost, and a retry may work.
        """
        session = self.stored_session
        session.abandon_trial()
        if state in (None, session.state) and self._is_current():
            return True
        found = session.find(state) if state else None
        if state is None or found:
            # For the latest state, the life cycle itself falls back to an older one if that is damaged.
            is_latest = found == session.stored.head_if_readable() and not self._is_current()
            try:
                self._restore(None if is_latest else found)
                return True
            except StateDamaged as error:
                _log.warning("A conversation's state could not be brought back. %s", error)
        self._start_anew()
        return False

    def go_to_start(self) -> None:
        """Goes to the state of a conversation with no messages: a new one, or one replayed from its start."""
        session = self.stored_session
        session.abandon_trial()
        is_prepared = self._is_current() and self._lease.open().revision != self._revision  # by its owner
        if not is_prepared:
            self.go_to(FIRST_STATE)

    def record(self) -> str:
        """Gives the id of the sandbox's present state, which is then saved in the background."""
        session = self.stored_session
        revision = self._lease.open().revision
        if session.state == FIRST_STATE:
            session.name_state(uuid.uuid4().hex, FIRST_STATE)
        elif revision != self._revision or session.is_on_trial or self._needs_an_id:
            session.name_state(uuid.uuid4().hex)
        self._revision = revision
        self._needs_an_id = False
        return session.state

    def note_rewind(self, state: str) -> None:
        """Gives the sandbox back the id of the state that it has been rewound to."""
        self.stored_session.name_state(state)
        self._revision = self._lease.open().revision

    def _is_current(self) -> bool:
        return self.stored_session.phase not in (Phase.ASLEEP, Phase.BEHIND)

    def _restore(self, state: Head | None) -> None:
        session = self.stored_session
        if not session.box:
            session.wake(self._new_sandbox(), state)
        elif state:
            session.go_to(state)
        else:
            session.catch_up()
        self._revision = self._lease.open().revision
        self._needs_an_id = session.stored.find(session.state) != session.stored.head_if_readable()

    def _start_anew(self) -> None:
        """Starts from an empty state, but keeps what the owner put into a conversation with no steps."""
        session = self.stored_session
        if not session.box and session.find(FIRST_STATE) == session.stored.head_if_readable():
            session.wake(self._new_sandbox())
        if not session.box:
            session.start_anew(self._new_sandbox())
        elif session.state != FIRST_STATE or session.phase is Phase.BEHIND:
            session.start_anew()
        self._revision = self._lease.open().revision

    def _new_sandbox(self) -> Sandbox:
        if not self._lease.is_usable:
            self._lease.renew()
        return self._lease.open()
