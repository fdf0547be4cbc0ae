"""The changes that a live session has and its store lacks."""

from ..host.mutations import Mutation
from ..host.pending import PendingNotes
from .conversation import StoredConversation
from .unsaved import Unsaved


class Changes:
    """The changes that are not saved yet.

    While it is open it holds the conversation's lock, so that no other worker goes on without them.
    """

    def __init__(self, stored: StoredConversation) -> None:
        self._stored = stored
        self.is_open = False
        self.running: Mutation | None = None
        self._finished = Unsaved()
        # On trial, the next call is not saved until it is accepted. Only a call by itself can be taken back.
        self.is_on_trial = self.can_be_taken_back = self.has_called = False

    def open(self) -> None:
        """Starts to record changes. Call it with the conversation's lock, which it then keeps."""
        if not self.is_open:
            self._stored.lock()
            self.is_open = True

    def close(self) -> None:
        """Forgets them, as they have been saved or lost."""
        self._finished = Unsaved()
        if self.is_open:
            self.is_open = False
            self._stored.unlock()

    def begin(self, change: Mutation) -> None:
        self.running = change
        if change.kind != "call" or self.has_called:
            self.can_be_taken_back = False
        self.has_called |= self.is_on_trial and change.kind == "call"

    def finish(self) -> None:
        if self.running:
            self._finished.add_change(self.running.label)
        self.running = None

    def begin_trial(self, is_stored: bool) -> None:
        """Holds the next call back from the store.

        `is_stored` says whether the store has the present state, to go back to.
        """
        self.is_on_trial = True
        self.has_called = False
        self.can_be_taken_back = is_stored

    def end_trial(self) -> None:
        self.is_on_trial = self.can_be_taken_back = self.has_called = False

    def account(self, state: str, pending: PendingNotes, with_running: bool) -> Unsaved:
        account = Unsaved(
            count=self._finished.count,
            changes=self._finished.changes,
            state=state,
            loss=pending.loss,
            notes=pending.notes,
            missing=pending.missing,
        )
        if self.running and with_running:
            account.add_change(self.running.label)
        return account
