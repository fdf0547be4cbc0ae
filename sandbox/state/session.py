"""The one life cycle of a stored session. Its users choose only when it sleeps, and at which state it wakes.

    ASLEEP --> WAKING --> SAVED <--> UNSAVED <--> SAVING        and from SAVED, by `sleep`, to ASLEEP
                 ^          |           |
                 +------ BEHIND <-------+      another worker went on, or a step was taken back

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
from typing import Generic, Protocol, TypeVar

from ..core import Core
from ..errors import RestoreFailed, SandboxBusy, SandboxClosed, SandboxError, SessionLost, StateDamaged
from ..host import job_commands, saved
from ..host.connection import Connection, Restarted
from ..host.contents import Contents
from ..host.mutations import Mutation
from ..host.pending import PendingNotes
from ..host.saver import VariablesLost
from . import notes, unsaved
from .changes import Changes
from .conversation import StoredConversation
from .layout import Head
from .schedule import Schedule
from .unsaved import Unsaved

FIRST_STATE = "start"  # the id of a session's state until its user names one
LOCK_SECONDS = 2  # another worker holds the lock for a moment after a change, until that is saved
_log = logging.getLogger("sandcell")


class Phase(StrEnum):
    ASLEEP = auto()  # only the store has it
    WAKING = auto()  # a stored state is being put into its sandbox
    SAVED = auto()  # it is awake, and the store has the same
    UNSAVED = auto()  # it has changes that the store lacks
    SAVING = auto()
    BEHIND = auto()  # the store's latest state must replace the sandbox's before that is used


class Storable(Protocol):
    """What the life cycle needs of a Sandbox."""

    core: Core

    def close(self) -> None: ...


Box = TypeVar("Box", bound=Storable)


class StoredSession(Generic[Box]):
    """Keeps a sandbox's changes in one conversation of a store, and brings them back.

    Args:
        falls_back: if the latest state is damaged, go on from an older one or from nothing, and say so.
            Otherwise StateDamaged is raised, and the choice is the user's.
        after_save: stores whatever belongs with each state. If it raises, the save has failed.
        is_shared: other workers may go on with the conversation while this one is awake.
    """

    def __init__(
        self,
        stored: StoredConversation,
        *,
        falls_back: bool,
        after_save: Callable[[], object] = lambda: None,
        is_shared: bool = False,
    ) -> None:
        self.stored = stored
        self.box: Box | None = None
        self.state = FIRST_STATE  # the latest id; the sandbox may have been changed since it was given
        self.is_exact = True  # the last save left nothing out
        self.has_fallen_back = False  # the last restore had to take an older state than the latest, or none
        self.watches_helpers = True  # whether `call_isolated` and `call_in_session` count as changes
        self.has_another_reader = False
        self._falls_back = falls_back
        self._after_save = after_save
        self._is_shared = is_shared and stored.store.lasting
        self._head: Head | None = None  # the store's, as we last saw it
        self._new_ids: tuple[str, ...] = ()  # for the next save, if it comes before another change
        self._changes = Changes(stored)
        self._schedule = Schedule(self._save_behind, finishes_at_exit=stored.store.lasting)
        self._set_phase: Phase | None = None  # one that cannot be told from the changes and the store

    @property
    def phase(self) -> Phase:
        if not self.box:
            return Phase.ASLEEP
        if self._set_phase:
            return self._set_phase
        if self._changes.is_open:
            return Phase.UNSAVED
        # If the store is damaged or gone, the live state is the best that there is.
        with contextlib.suppress(StateDamaged):
            if self._is_shared and self.stored.head() != self._head and not self.stored.store.is_gone:
                return Phase.BEHIND
        return Phase.SAVED

    @property
    def is_on_trial(self) -> bool:
        return self._changes.is_on_trial

    def pending_notes(self) -> list[str]:
        """Gives what the next result is going to say of a restart or a restore."""
        return self.box.core.connection.pending.in_words() if self.box else []

    def find(self, state: str) -> Head | None:
        """Gives what the store has for an id. For the latest id, that includes any later changes."""
        head = self.stored.head_if_readable()
        if head and state in (head.state, unsaved.read(self.stored.folder).state):
            return head
        return self.stored.find(state)

    # Waking

    def wake(self, box: Box, state: Head | None = None) -> None:
        """Takes a new sandbox, and puts a state into it: by default the latest, if there is one.

        Raises:
            SandboxError: the sandbox is closed, and the session sleeps on, as whole as it was.
        """
        self._attach(box)
        try:
            with self._guest.turn(), self._locked(), self._waking():
                if state:
                    damage = self.stored.damage_to_head()
                    self._restore(
                        state, PendingNotes(notes=[notes.without_later_changes(damage)] if damage else [])
                    )
                else:
                    self._restore_latest()
        except BaseException:
            self.let_go()
            box.close()
            raise
        self._guest.persistence = self

    def start_anew(self, box: Box | None = None) -> None:
        """Goes on from the shared files alone, in a new sandbox or in its own. The old states stay."""
        if box:
            self._attach(box)
            self._guest.persistence = self
        with self._guest.turn(), self._locked():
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
        with self._guest.turn(), self._locked():
            if not discards:
                self._save_before_leaving()
            with self.stored.reading(state) as index:
                self._contents.check(index, self.stored)
                with self._replacing():
                    self._restore(state, PendingNotes())

    def catch_up(self) -> None:
        """Goes to the store's latest state, if the sandbox is behind it. Raises SandboxError."""
        with self._guest.turn():
            if self.phase is Phase.BEHIND:
                with self._locked(), self._replacing():
                    if not self._restore_latest():
                        self._guest.clear()
                        self._guest.pending.add(PendingNotes("all"))

    def move_to(self, twin: Box) -> None:
        """Goes on in another sandbox that holds the same state, and closes its own."""
        old = self.box
        assert old
        with old.core.connection.exclusive():
            old.core.connection.persistence = None
            self._attach(twin)
            self._guest.persistence = self
        old.close()

    # Saving

    def name_state(self, *ids: str) -> None:
        """Gives the present state ids by which it can be found again, and has it saved at once."""
        with self._guest.turn():
            self._open_changes()
            self._changes.end_trial()
            self.state = ids[0]
            self._new_ids = ids
            self._write_account()
            self._schedule.save_now()

    def wait(self, seconds: float | None = None) -> None:
        """Waits for a save that is due or under way, whether or not it works."""
        self._schedule.wait(seconds)

    def flush(self) -> None:
        """Stores every change so far. Raises SandboxError if that fails, or if one has just been lost."""
        with self._guest.turn():
            if self._has_something_to_save():
                self._save()
            pending = self._guest.pending
            if pending.fails_flush and pending.loss != "none":
                pending.fails_flush = False
                raise SessionLost(" ".join(pending.in_words()))

    def begin_trial(self) -> None:
        """Keeps the next call from being saved until `name_state` accepts it."""
        with self._guest.turn():
            if self._changes.is_on_trial:
                return
            if self._changes.is_open and not self._schedule.is_failing:
                self._try_to_save()
            # To take a call back would end the jobs, which are to outlive its interruption.
            is_stored = self._head is not None and not (self._changes.is_open or self._guest.jobs.are_running)
            self._changes.begin_trial(is_stored)

    def abandon_trial(self) -> None:
        """Takes a trial's call back when the sandbox is next used, or else has the next result say so."""
        if not (self._changes.is_on_trial and (box := self.box)):
            return
        with box.core.connection.exclusive():
            if self._changes.has_called and self._changes.can_be_taken_back:
                self._set_phase = Phase.BEHIND
                self._close_changes()
            elif self._changes.has_called:
                box.core.connection.pending.add(PendingNotes(notes=[notes.NOT_TAKEN_BACK]))
            self._changes.end_trial()

    # Ending

    def sleep(self, only_if_exact: bool = False, before_closing: Callable[[], object] | None = None) -> bool:
        """Saves the session and closes its sandbox. Returns False if it was spared, as not all was saved.

        Raises:
            SandboxError: it is still awake, with everything in it.
        """
        if not (box := self.box):
            return True
        with (guest := box.core.connection).exclusive():
            if self.box is not box:  # another thread came first
                return True
            self.abandon_trial()
            is_current = not (guest.is_down or guest.closed) and self._save_for_sleep()
            if is_current and only_if_exact and not self.is_exact:
                return False
            ends = [job_commands.describe(job, box.core.limits) for job in guest.jobs.take_untold()]
            guest.pending.add(PendingNotes(notes=ends))
            if before_closing:
                before_closing()
            self.let_go()
            guest.close()
        box.close()
        return True

    def close(self, save: bool = True) -> None:
        """Stops any call, and then sleeps. Without `save`, it closes whatever that loses."""
        if not (box := self.box):
            return
        if save:
            with box.core.connection.closing():
                self.sleep()
            return
        box.core.connection.close()
        self.let_go()
        box.close()

    def let_go(self) -> None:
        """Stops keeping the sandbox, which stays open. The next waking tells of any unsaved change."""
        if not (box := self.box):
            return
        with box.core.connection.exclusive():
            if self.box is not box:
                return
            with contextlib.suppress(
                SandboxError, OSError
            ):  # then the account is another worker's, or as it was
                is_ours = self._changes.is_open or (self._head and self._head == self.stored.head())
                if box.core.connection.persistence and is_ours:
                    with self.stored.locked():
                        self._write_account()
            self._changes.close()
            self._changes = Changes(self.stored)
            self._schedule.cancel()
            box.core.connection.persistence = self.box = self._set_phase = None
            del self._contents  # or a sleeping session would keep its old connection in memory

    def delete(self) -> None:
        """Closes the sandbox, and removes the session from the store."""
        with self._locked():
            self.close(save=False)
            self.stored.delete()

    # What the guest's connection calls, during a turn

    def before_change(self, change: Mutation) -> None:
        if change.kind == "helper" and not self.watches_helpers:
            return
        if self._has_something_to_save():
            must_be_exact = bool(self._new_ids) and not self._schedule.is_failing
            if must_be_exact or self._schedule.goes_first(change):
                self._try_to_save()
        self._open_changes()
        self._changes.begin(change)
        self._new_ids = ()
        if self.stored.store.lasting:  # or nobody could read it after a kill
            self._write_account()

    def after_change(self) -> None:
        if not (change := self._changes.running):
            return
        if self._guest.is_down:  # it has failed, and its caller is told so
            self._changes.running = None
            return
        self._open_changes()  # again, if the guest has died and come back meanwhile
        self._changes.finish()
        if self.stored.store.lasting and change.kind == "call":  # it has told what was pending
            self._write_account()
        if self._has_something_to_save():
            self._schedule.note_change(postpone=change.kind == "part")

    def refill(self) -> bool:
        has_lost_changes = self._account(with_running=False).count > 0
        try:
            with self._locked(), self._waking():
                return self._restore_latest(has_died=True)
        finally:  # only now, as a restore may replace what is pending
            self._guest.pending.fails_flush |= has_lost_changes

    def refill_variables(self, with_this_call: bool) -> bool:
        if not self._head or self._set_phase is Phase.BEHIND:
            return False
        gone = self._account(with_running=with_this_call)
        try:
            with self._locked(), self.stored.reading(self._head) as index:
                self._contents.check(index, self.stored)
                with self._replacing():
                    self._contents.restore_variables(index, self.stored)
        except StateDamaged:
            return False
        self._guest.pending.add(notes.variables_came_back(gone))
        self._guest.pending.fails_flush |= gone.count > 0
        self._new_ids = ()
        return True

    # How it restores

    @property
    def _guest(self) -> Connection:
        if not self.box:
            raise SandboxClosed("The sandbox is closed.")
        return self.box.core.connection

    def _attach(self, box: Box) -> None:
        self.box = box
        self._contents = Contents(box.core.connection, box.core.limits, insists=True)

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        return self.stored.locked(LOCK_SECONDS if self._is_shared else 0)

    @contextlib.contextmanager
    def _during(self, phase: Phase) -> Iterator[None]:
        before = self._set_phase
        self._set_phase = phase
        try:
            yield
        finally:
            self._set_phase = None if before is Phase.BEHIND else before

    @contextlib.contextmanager
    def _waking(self) -> Iterator[None]:
        try:
            with self._during(Phase.WAKING):
                yield
        except OSError as error:
            raise RestoreFailed(
                f"The session cannot be restored now ({error.strerror or error}). "
                "It is whole in the store; try again."
            ) from None

    @contextlib.contextmanager
    def _replacing(self) -> Iterator[None]:
        """Guards what empties a live sandbox. If that stops half way, the half must not be used or saved."""
        try:
            with self._waking():
                yield
        except BaseException:
            self._guest.is_down = True
            raise

    def _restore_latest(self, has_died: bool = False) -> bool:
        """Returns False if there is no state to be had, and the sandbox is then as it was or cleared."""
        try:
            if head := self.stored.head():
                self._restore(head, PendingNotes(), has_died)
                return True
            account = self._latest_account(None)
            self._guest.pending.add(account.pending())
            if account.count and not has_died:  # it was killed before its first save
                self._guest.pending.add(PendingNotes("all", [account.describe_changes()]))
        except StateDamaged as damage:
            older = next(self.stored.whole_states(), None)
            if not self._falls_back:
                raise notes.offer(damage, older) from None
            if older:
                # It takes the latest id, so that messages which name that one find it.
                stand_in = older.head._replace(
                    state=self._latest_account(self._head).state or older.head.state
                )
                self._restore(stand_in, PendingNotes("some", [f"{damage} {older.note()}"]))
                self.has_fallen_back = True
                return True
            self._guest.clear()
            self._guest.pending.add(PendingNotes("all", [str(damage)]))
        self._settle(self.stored.head_if_readable(), FIRST_STATE)
        self.has_fallen_back = True
        return False

    def _restore(self, state: Head, pending: PendingNotes, has_died: bool = False) -> None:
        """Puts a state into the sandbox, and adds to `pending` all that the next result must say of that."""
        guest = self._guest
        is_latest = state == self.stored.head_if_readable()
        account = self._latest_account(state) if is_latest else Unsaved()
        pending.add(account.pending())
        if account.count or has_died:
            pending.add(notes.came_back(account, has_died))
        guest.revision += 1
        with self.stored.reading(state) as index:
            if guest.persistence is not self:  # it is waking in a new sandbox
                guest.start_over_with(index.libraries)
            self._contents.restore(index, self.stored)
            if not is_latest:
                self.stored.move_head(state)
            if guest.missing.keys() - index.missing.keys():  # the next save will lack what this one has
                pending.notes.append(notes.still_has_them(self.stored.keep(state)))
        pending.add(guest.pending)
        guest.pending = pending
        self.has_fallen_back = False
        if self._changes.is_on_trial:  # what its call did, if it has run, is gone with the rest
            self._changes.can_be_taken_back = True
        self._settle(state, account.state or state.state)

    def _settle(self, head: Head | None, state: str) -> None:
        """Records that the sandbox now holds just what the store has."""
        self._head = head
        self.state = state
        self._new_ids = ()
        self.is_exact = True
        self._close_changes()

    def _account(self, with_running: bool = True) -> Unsaved:
        return self._changes.account(self.state, self._guest.pending, with_running)

    def _latest_account(self, head: Head | None) -> Unsaved:
        """Gives our own account, or else that of whoever had the session last."""
        if self._guest.persistence is self and (self._changes.is_open or head == self._head):
            return self._account(with_running=False)  # the running change will tell its own outcome
        return unsaved.read(self.stored.folder)

    # How it saves

    def _write_account(self) -> None:
        unsaved.write(self.stored.folder, self._account())

    def _open_changes(self) -> None:
        if not self._changes.is_open:
            with self._locked():
                self.catch_up()
                self._changes.open()

    def _close_changes(self) -> None:
        with self.stored.locked():  # which we hold already
            self._changes.close()
            self._schedule.cancel()
            if self._head or self.stored.folder.exists():
                self._write_account()

    def _has_something_to_save(self) -> bool:
        return self._changes.is_open and not self._changes.can_be_taken_back

    def _save(self) -> None:
        self._open_changes()
        started = time.monotonic()
        try:
            with self._during(Phase.SAVING):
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
        self._schedule.note_save(time.monotonic() - started)

    def _store_contents(self) -> None:
        with self.stored.writing():
            index = self._contents.save(self.stored)
            self._head = self.stored.commit(index, self.state, self._new_ids)
        self._after_save()
        self._settle(self._head, self.state)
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
            with box.core.connection.exclusive():
                if self.box is not box or not self._schedule.is_due():
                    return
                if self._has_something_to_save() and not (
                    box.core.connection.is_down or box.core.connection.closed
                ):
                    self._try_to_save()
                else:
                    self._schedule.cancel()

    def _save_before_leaving(self) -> None:
        self.abandon_trial()
        if self._changes.is_open:
            self._save()

    def _save_for_sleep(self) -> bool:
        """Returns False if the sandbox is out of date, so that nothing in it is worth keeping."""
        try:
            with self.stored.locked():
                if (phase := self.phase) is Phase.BEHIND:
                    return False
                # Whatever a save leaves out, such as a thread, may have changed the rest since.
                if phase is Phase.UNSAVED or not self.is_exact:
                    self._save()
                # A save trusts the blocks that are there, and this is the last chance to mend one.
                head = self.stored.head_if_readable()
                if not (head and head == self._head and self.stored.reads_whole(head)):
                    self._save()
                return True
        except SandboxBusy:  # another worker is going on from what we saved
            return False
        except OSError as error:
            raise self.stored.store.refusal(error) from None
