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
    """Chooses the state; `life` does the rest. Its caller holds the conversation's lock."""

    def __init__(self, lease: Lease, stored: StoredConversation) -> None:
        self._lease = lease
        self.life = StoredSession[Sandbox](stored, falls_back=True, is_shared=True)
        self._revision: int | None = None  # the sandbox's, when it was just as its state's id says
        self._needs_an_id = False  # it was restored with changes that came after its id

    def go_to(self, state: str | None) -> bool:
        """Goes to a state, or with None to the latest. Returns False if it is gone.

        Raises:
            SandboxError: it cannot be had now. Nothing is lost, and a retry may work.
        """
        life = self.life
        life.abandon_trial()
        if state in (None, life.state) and self._is_current():
            return True
        found = life.find(state) if state else None
        if state is None or found:
            # For the latest state, the life cycle itself falls back to an older one if that is damaged.
            is_latest = found == life.stored.head_if_readable() and not self._is_current()
            try:
                self._restore(None if is_latest else found)
                return True
            except StateDamaged as error:
                _log.warning("A conversation's state could not be brought back. %s", error)
        self._start_anew()
        return False

    def go_to_start(self) -> None:
        """Goes to the state of a conversation with no messages: a new one, or one replayed from its start."""
        life = self.life
        life.abandon_trial()
        is_prepared = self._is_current() and self._lease.open().revision != self._revision  # by its owner
        if not is_prepared:
            self.go_to(FIRST_STATE)

    def record(self) -> str:
        """Gives the id of the sandbox's present state, which is then saved in the background."""
        life, revision = self.life, self._lease.open().revision
        if life.state == FIRST_STATE:
            life.name_state(uuid.uuid4().hex, FIRST_STATE)
        elif revision != self._revision or life.is_on_trial or self._needs_an_id:
            life.name_state(uuid.uuid4().hex)
        self._revision, self._needs_an_id = revision, False
        return life.state

    def _is_current(self) -> bool:
        return self.life.phase not in (Phase.ASLEEP, Phase.BEHIND)

    def _restore(self, state: Head | None) -> None:
        life = self.life
        if not life.box:
            life.wake(self._new_sandbox(), state)
        elif state:
            life.go_to(state)
        else:
            life.catch_up()
        self._revision = self._lease.open().revision
        self._needs_an_id = life.stored.find(life.state) != life.stored.head_if_readable()

    def _start_anew(self) -> None:
        """What the owner has put into a conversation with no steps stays."""
        life = self.life
        if not life.box and life.find(FIRST_STATE) == life.stored.head_if_readable():
            life.wake(self._new_sandbox())
        if not life.box:
            life.start_anew(self._new_sandbox())
        elif life.state != FIRST_STATE or life.phase is Phase.BEHIND:
            life.start_anew()
        self._revision = self._lease.open().revision

    def _new_sandbox(self) -> Sandbox:
        if not self._lease.is_usable:
            self._lease.renew()
        return self._lease.open()
