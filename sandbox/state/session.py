"""The one life cycle of a stored session. Its users choose only when it sleeps, and at which state it wakes.

    ASLEEP --wake--> WAKING --> AWAKE <--> SAVING
       ^               |                     |
       +--- it fails --+                     |
       +------------------- sleep -----------+

| failure                              | the session                                                        |
| ------------------------------------ | ------------------------------------------------------------------ |
| a save fails                         | stays awake, and tries again                                       |
| a restore fails for a passing reason | stays whole in the store; the error says to retry                  |
| a state is damaged                   | keeps what is live; an older state is offered, or taken and named  |
| the guest or the host dies           | comes back at the last stored state; one note says what is gone    |

Locks are taken in this order: the guest's turn, the conversation's lock, the store's own. The session's
fields change only during a turn, or while it has no sandbox.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from enum import StrEnum, auto
from typing import Generic, NamedTuple, Protocol, TypeVar

from ..errors import SandboxBusy, SandboxError, StateDamaged
from ..host import saved
from ..host.connection import Change, Connection, Restarted
from ..host.contents import Contents
from ..host.losses import Untold
from ..host.saver import VariablesLost
from ..limits import Limits
from . import unsaved
from .conversation import OlderState, StoredConversation
from .layout import Head
from .schedule import Schedule
from .unsaved import Unsaved

FIRST_STATE = "start"  # the id of a session's state until its user names one
_NOT_UNDONE = "What the stopped step changed is still there, as the state before it could not be saved."
_log = logging.getLogger("sandcell")


class Phase(StrEnum):
    ASLEEP = auto()  # only the store has it
    WAKING = auto()  # a state is being put into its sandbox
    AWAKE = auto()
    SAVING = auto()


class _Trial(NamedTuple):
    """Changes that are not saved until they are accepted."""

    can_be_undone: bool  # the state before it is in the store
    changes_before: int


class Keepable(Protocol):
    """What the life cycle needs of a Sandbox."""

    _guest: Connection
    limits: Limits

    def close(self) -> None: ...


Box = TypeVar("Box", bound=Keepable)


class StoredSession(Generic[Box]):
    """Keeps a sandbox's changes in one conversation of a store, and brings them back.

    Args:
        falls_back: if the latest state is damaged, go on from an older one or from nothing, and say so.
            Otherwise StateDamaged is raised, and the choice is the user's.
        after_save: stores whatever belongs with each state. If it raises, the save has failed.
        lock_seconds: how long to wait for another worker that has the conversation.
    """

    def __init__(
        self,
        stored: StoredConversation,
        *,
        falls_back: bool,
        after_save: Callable[[], object] = lambda: None,
        lock_seconds: float = 0,
    ) -> None:
        self.stored = stored
        self.phase = Phase.ASLEEP
        self.box: Box | None = None
        self.state = FIRST_STATE  # the latest id; the sandbox may have been changed since it was given
        self.is_exact = True  # the last save left nothing out
        self.watches_helpers = True  # whether `call_isolated` and `call_in_session` count as changes
        self._falls_back, self._after_save, self._lock_seconds = falls_back, after_save, lock_seconds
        self._head: Head | None = None  # the store's, as we last saw it
        self._unsaved: Unsaved | None = None  # while there is one, we hold the conversation's lock
        self._running: Change | None = None
        self._new_ids: tuple[str, ...] = ()  # for the next save, if it comes before another change
        self._trial: _Trial | None = None
        self._is_abandoned = False  # the sandbox holds changes that were taken back
        self._schedule = Schedule(self._save_behind, finishes_at_exit=stored.store.lasting)

    @property
    def is_on_trial(self) -> bool:
        return self._trial is not None

    def untold(self) -> list[str]:
        """Gives what the next result is going to say of a restart or a restore."""
        return self.box._guest.untold.in_words() if self.box else []

    # Waking

    def wake(self, box: Box, state: Head | None = None) -> None:
        """Takes a new sandbox, and puts a state into it: by default the latest, if there is one.

        Raises:
            SandboxError: the sandbox is closed, and the session sleeps on, as whole as it was.
        """
        self._attach(box)
        try:
            with self._guest.turn(), self.stored.locked(self._lock_seconds), self._waking():
                if state:
                    self._wake_at(state)
                else:
                    self._restore_latest()
        except BaseException:
            self._detach()
            box.close()
            raise
        self._guest.keeper = self

    def start_anew(self, box: Box | None = None) -> None:
        """Goes on from the shared files alone, in a new sandbox or in its own. The old states stay."""
        if box:
            self._attach(box)
            self._guest.keeper = self
        with self._guest.turn(), self.stored.locked(self._lock_seconds):
            if not box:
                self._save_before_leaving()
                with self._replacing():
                    self._guest.clear()
            self._settle(self.stored.head_if_readable(), FIRST_STATE)

    def go_to(self, state: Head, discards: bool = False) -> None:
        """Puts a stored state into the live sandbox, whose own is saved first unless the user `discards` it.

        Raises:
            SandboxError: nothing is lost. After StateDamaged, the sandbox is untouched.
        """
        with self._guest.turn(), self.stored.locked(self._lock_seconds):
            if not discards:
                self._save_before_leaving()
            with self.stored.reading(state) as index:
                self._contents.check(index, self.stored)
                with self._replacing():
                    self._restore(state)

    def move_to(self, twin: Box) -> None:
        """Goes on in another sandbox that holds the same state, and closes its own."""
        old = self.box
        assert old
        with old._guest.exclusive():
            old._guest.keeper = None
            self._attach(twin)
            self._guest.keeper = self
        old.close()

    def find(self, state: str) -> Head | None:
        """Gives what the store has for an id. For the latest id, that includes any later changes."""
        head = self.stored.head_if_readable()
        if head and state in (head.state, unsaved.read(self.stored.folder).state):
            return head
        return self.stored.find(state)

    def is_behind(self) -> bool:
        """Says whether the store's latest state is another than the sandbox went on from."""
        if self._is_abandoned:
            return True
        if self._unsaved or not self.stored.store.lasting:  # no other worker can have come in
            return False
        try:
            return self.stored.head() != self._head
        except StateDamaged:  # the live state is the best that there is
            return False

    def catch_up(self) -> None:
        """Goes to the store's latest state, if the sandbox is behind it. Raises SandboxError."""
        with self._guest.turn(), self.stored.locked(self._lock_seconds):
            if self.is_behind():
                with self._replacing():
                    if not self._restore_latest():
                        self._guest.clear()
                        self._guest.untold.add(Untold("all"))

    # Saving

    def name_state(self, *ids: str) -> None:
        """Gives the present state ids by which it can be found again, and has it saved at once."""
        with self._guest.turn():
            self._begin_unsaved()
            self.state, self._new_ids = ids[0], ids
            self._trial = None
            self._write_account()
            self._schedule.save_now()

    def wait(self, seconds: float | None = None) -> None:
        """Waits for a save that is due or under way, whether or not it works."""
        self._schedule.wait(seconds)

    def flush(self) -> None:
        """Stores every change so far. Raises SandboxError, and then tries again by itself."""
        with self._guest.turn():
            if self._unsaved and not self._trial:
                self._save()

    def begin_trial(self) -> None:
        """Saves no change from now on until `name_state` accepts it, or `abandon_trial` takes it back."""
        with self._guest.turn():
            if self._trial:
                return
            if self._unsaved and not self._schedule.is_failing:
                self._try_to_save()
            account = self._unsaved
            self._trial = _Trial(bool(self._head and not account), account.count if account else 0)

    def abandon_trial(self) -> None:
        """Takes a trial's changes back, when the sandbox is next used. Does nothing if there is no trial."""
        if not (self._trial and self.box):
            return
        with self.box._guest.exclusive():
            trial, self._trial = self._trial, None
            if not (trial and self._unsaved):
                return
            if trial.can_be_undone:
                self._is_abandoned = True
                self._end_unsaved()
                return
            if self._unsaved.count > trial.changes_before:
                self._guest.untold.add(Untold(notes=[_NOT_UNDONE]))
            self._schedule.note_change()

    # Ending

    def sleep(self, only_if_exact: bool = False, before_closing: Callable[[], object] | None = None) -> bool:
        """Saves the session and closes its sandbox. Returns False if it was spared, as not all was saved.

        Raises:
            SandboxError: it is still awake, with everything in it.
        """
        if not (box := self.box):
            return True
        self.abandon_trial()
        with (guest := box._guest).exclusive():
            if self.box is not box:  # another thread came first
                return True
            is_current = not (guest.is_down or guest.closed) and self._save_for_sleep()
            if is_current and only_if_exact and not self.is_exact:
                return False
            if before_closing:
                before_closing()
            self._detach()
            guest.close()
        box.close()
        return True

    def close(self, save: bool = True) -> None:
        """Stops any call, and then sleeps. Without `save`, it closes whatever that loses."""
        if not (box := self.box):
            return
        if save:
            with box._guest.closing():
                self.sleep()
            return
        box._guest.close()
        self.let_go()
        box.close()

    def let_go(self) -> None:
        """Stops keeping the sandbox, which stays open. The next waking tells of any unsaved change."""
        if box := self.box:
            with box._guest.exclusive():
                self._detach()

    def delete(self) -> None:
        """Closes the sandbox, and removes the session from the store."""
        with self.stored.locked(self._lock_seconds):
            self.close(save=False)
            self.stored.delete()

    # What the guest's connection calls, during a turn

    def before_change(self, change: Change) -> None:
        if change.kind == "helper" and not self.watches_helpers:
            return
        if self._unsaved and not self._trial:
            must_be_exact = bool(self._new_ids) and not self._schedule.is_failing
            if must_be_exact or self._schedule.goes_first(change):
                self._try_to_save()
        self._begin_unsaved()
        self._running, self._new_ids = change, ()
        if self.stored.store.lasting:  # or nobody could read it after a kill
            self._write_account()

    def after_change(self) -> None:
        change, self._running = self._running, None
        if not (change and self.box):
            return
        self._begin_unsaved().add_change(change.label)
        if self.stored.store.lasting and change.kind == "call":  # it has told what was untold
            self._write_account()
        if not self._trial:
            self._schedule.note_change(postpone=change.kind == "part")

    def refill(self) -> bool:
        with self.stored.locked(self._lock_seconds), self._waking():
            return self._restore_latest(has_died=True)

    def refill_variables(self, with_this_call: bool) -> bool:
        if not self._head or self._is_abandoned:
            return False
        gone = self._account(with_running=with_this_call)
        try:
            with self.stored.locked(self._lock_seconds), self.stored.reading(self._head) as index:
                self._contents.check(index, self.stored)
                with self._replacing():
                    self._contents.restore_variables(index, self.stored)
        except StateDamaged:
            return False
        note = (
            "The interpreter was lost, and the variables came back at the last stored state. "
            f"{gone.describe_changes()} The files are as they were just now."
        )
        self._guest.untold.add(Untold("some" if gone.count else "none", [note]))
        self._new_ids = ()
        return True

    # The parts

    @property
    def _guest(self) -> Connection:
        if not self.box:
            raise SandboxError("The sandbox is closed.")
        return self.box._guest

    def _attach(self, box: Box) -> None:
        self.box, self._contents = box, Contents(box._guest, box.limits)
        self.phase = Phase.AWAKE

    def _detach(self) -> None:
        if not self.box:
            return
        if self._guest.keeper and not self._unsaved:
            with contextlib.suppress(SandboxBusy), self.stored.locked():
                if self._head and self.stored.head_if_readable() == self._head:
                    self._write_account()
        elif self._unsaved:  # it is given up, and the next waking tells of that
            self._write_account()
            self.stored.unlock()
        self._schedule.cancel()
        self._guest.keeper = None
        self.box, self.phase = None, Phase.ASLEEP
        self._unsaved = self._trial = self._running = None

    @contextlib.contextmanager
    def _waking(self) -> Iterator[None]:
        self.phase = Phase.WAKING
        try:
            yield
        except OSError as error:
            raise SandboxError(
                f"The session cannot be restored now ({error}). It is whole in the store; try again."
            ) from None
        finally:
            self.phase = Phase.AWAKE

    @contextlib.contextmanager
    def _replacing(self) -> Iterator[None]:
        """Around what empties a live sandbox. If that stops half way, the half must not be used or saved."""
        try:
            with self._waking():
                yield
        except BaseException:
            self._guest.is_down = True
            raise

    def _wake_at(self, state: Head) -> None:
        notes = []
        try:
            self.stored.head()
        except StateDamaged as damage:
            notes.append(
                f"{damage} It came back as its last step left it, without any change made after that."
            )
        self._restore(state)
        self._guest.untold.add(Untold(notes=notes))

    def _restore_latest(self, has_died: bool = False) -> bool:
        """Returns False if there is no state to be had, and the sandbox is then as it was or cleared."""
        try:
            if not (head := self.stored.head()):
                account = self._latest_account(None)
                self._guest.untold.add(account.untold())
                if account.count and not has_died:  # it was killed before its first save
                    self._guest.untold.add(Untold("all", [account.describe_changes()]))
                self._settle(None, FIRST_STATE)
                return False
            self._restore(head, has_died)
            return True
        except StateDamaged as damage:
            older = next(self.stored.whole_states(), None)
            if not self._falls_back:
                raise _with_offer(damage, older) from None
            if older:
                self._restore(older.head)
                self._guest.untold.add(Untold("some", [f"{damage} {older.note()}"]))
                self._write_account()
                return True
            self._guest.clear()
            self._guest.untold.add(Untold("all", [str(damage)]))
            self._settle(self.stored.head_if_readable(), FIRST_STATE)
            return False

    def _restore(self, state: Head, has_died: bool = False) -> None:
        guest, is_latest = self._guest, state == self.stored.head_if_readable()
        account = self._latest_account(state) if is_latest else Unsaved()
        untold = account.untold()
        if account.count or has_died:
            cause = "The sandbox ended" if has_died else "The session ended before it could be saved"
            note = f"{cause}, and came back at its last stored state. {account.describe_changes()}"
            untold.add(Untold("some" if account.count else "none", [note]))
        guest.revision += 1
        with self.stored.reading(state) as index:
            self._contents.restore(index, self.stored)
            if not is_latest:
                self.stored.move_head(state)
        untold.add(guest.untold)
        guest.untold = untold
        self._settle(state, account.state or state.state)

    def _settle(self, head: Head | None, state: str) -> None:
        """Records that the sandbox now holds just what the store has."""
        self._head, self.state = head, state
        self._new_ids = ()
        self._is_abandoned = False
        self.is_exact = True
        if self._trial:
            self._trial = _Trial(head is not None, 0)
        self._end_unsaved()

    def _account(self, with_running: bool = True) -> Unsaved:
        account = Unsaved(**vars(self._unsaved or Unsaved()) | vars(self._guest.untold))
        account.state = self.state
        if self._running and with_running:
            account.add_change(self._running.label)
        return account

    def _latest_account(self, head: Head | None) -> Unsaved:
        """Gives our own account, or else that of whoever had the session last."""
        if self._guest.keeper is self and (self._unsaved or head == self._head):
            return self._account(with_running=False)  # the running change will tell its own outcome
        return unsaved.read(self.stored.folder)

    def _write_account(self) -> None:
        unsaved.write(self.stored.folder, self._account())

    def _begin_unsaved(self) -> Unsaved:
        if not self._unsaved:
            with self.stored.locked(self._lock_seconds):
                self.catch_up()
                self.stored.lock()
            self._unsaved = Unsaved()
        return self._unsaved

    def _end_unsaved(self) -> None:
        was_unsaved, self._unsaved = self._unsaved, None
        self._schedule.cancel()
        if self._head or self.stored.folder.exists():
            self._write_account()
        if was_unsaved:
            self.stored.unlock()

    def _save(self) -> None:
        self._begin_unsaved()
        started = time.monotonic()
        self.phase = Phase.SAVING
        try:
            try:
                self._store_contents()
            except VariablesLost:
                if not self.refill_variables(with_this_call=False):
                    self._guest.drop_variables()
                self._store_contents()
        except Restarted:  # it has come back at its stored state, so there is nothing more to save
            return
        except BaseException as error:
            self._schedule.note_failure(time.monotonic() - started)
            if isinstance(error, OSError):
                raise self.stored.store.refusal(error) from None
            raise
        finally:
            self.phase = Phase.AWAKE
        self._schedule.note_save(time.monotonic() - started)

    def _store_contents(self) -> None:
        with self.stored.writing():
            index = self._contents.save(self.stored)
            head = self.stored.commit(index, self.state, self._new_ids)
        self._head = head
        self._after_save()
        self._settle(head, self.state)
        self.is_exact = saved.is_exact(index)

    def _try_to_save(self) -> None:
        was_failing = self._schedule.is_failing
        try:
            self._save()
        except SandboxError as error:
            if not (was_failing or self._guest.closed):
                _log.warning("A session is not saved yet; it stays awake, and is tried again. %s", error)

    def _save_behind(self) -> None:
        """Runs on the schedule's thread."""
        if box := self.box:
            with box._guest.exclusive():
                if self.box is not box or not self._schedule.is_due():
                    return
                if box._guest.is_down or box._guest.closed or self._trial or not self._unsaved:
                    self._schedule.cancel()
                else:
                    self._try_to_save()

    def _save_before_leaving(self) -> None:
        self.abandon_trial()
        if self._unsaved:
            self._save()

    def _save_for_sleep(self) -> bool:
        """Returns False if the sandbox is out of date, so that nothing in it is worth keeping."""
        try:
            with self.stored.locked():
                if self.is_behind():
                    return False
                # Whatever a save leaves out, such as a thread, may have changed the rest since.
                head = self.stored.head_if_readable()
                is_stored = head and head == self._head and self.stored.is_whole(head)
                if self._unsaved or not (self.is_exact and is_stored):
                    self._save()
                return True
        except SandboxBusy:  # another worker is going on from what we saved
            return False


def _with_offer(damage: StateDamaged, older: OlderState | None) -> StateDamaged:
    if not older:
        return StateDamaged(f"{damage} No older state is whole. Store.delete(name) lets it start anew.")
    offer = StateDamaged(
        f"{damage} Its state {older}, is whole. Store.revert(name, {older.name!r}) goes back."
    )
    offer.older_state = older.name
    return offer
