"""One conversation's sandbox, and the runs of the graph that use it."""

import contextlib
import copy
import threading
import uuid
import weakref
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from langgraph.config import get_config
from langgraph.constants import CONFIG_KEY_CHECKPOINTER

from sandbox import Sandbox, SandboxBusy
from sandbox.host.pending import PendingNotes
from sandbox.mark import Mark
from sandbox.state.conversation import StoredConversation
from sandbox.state.session import LOCK_SECONDS
from sandbox.text import printable

from ..prompting.briefing import Briefing
from . import marks
from .lease import Lease
from .runs import GraphRun
from .timeline import Timeline

STATE_GONE = "[sandcell] This is a new sandbox: the variables, imports and files of earlier steps are gone."
STATE_DIFFERS = (
    "[sandcell] Steps that this conversation does not show have run in the sandbox, so the state of earlier "
    "steps is gone. Define variables anew, and check files before you use them."
)
# How long a step may wait for a lasting store, so that a kill right after it finds a small state saved.
_SAVE_SECONDS = 0.3
sandbox_ids: weakref.WeakKeyDictionary[Sandbox, str] = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Bookmark:
    """A checkpoint of a session's sandbox, with what the host knew of it then."""

    mark: Mark
    state: str | None
    notice: str
    pending: PendingNotes
    written: list[str]  # the files that `take_written` would have given


class AgentSession:
    """A sandbox that does not follow the messages: the caller's, or that of a run with no thread."""

    is_stored = False  # if so, a step may have to wait for a save

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.users = 0
        self.used_at = 0.0  # by the monotonic clock
        self.timer: threading.Timer | None = None
        self.notice = ""  # for the model, until a step's result has carried it
        self._runs: set[GraphRun] = set()
        self._state: str | None = None
        self._briefing: Briefing | None = None

    @property
    def id(self) -> str:
        box = self.lease.open()
        return sandbox_ids.get(box) or box.id

    @property
    def warning(self) -> str:
        """The text that the model should read about its sandbox before it writes a step."""
        return self.notice

    @property
    def has_briefing(self) -> bool:
        return self._briefing is not None and self._briefing.box is self.lease.box

    @property
    def briefing(self) -> Briefing:
        if not (self._briefing and self.has_briefing):
            self._briefing = Briefing.of(self.lease.open())
        return self._briefing

    def has_joined(self, run: GraphRun) -> bool:
        return run in self._runs and self.lease.is_usable

    def join(self, run: GraphRun, state: Mapping[str, Any]) -> None:
        """Prepares the sandbox for a run's first use. It may wait for one to start."""
        if not self.lease.is_usable:
            self.lease.renew()
        if marks.latest_sandbox(state["messages"]) not in (None, self.id):
            self.notice = STATE_GONE
        else:
            expected = marks.latest_state(state["messages"], lambda _: True)
            self.notice = STATE_DIFFERS if expected and self._state not in (None, expected) else ""
        self._runs.add(run)

    def leave(self, run: GraphRun) -> None:
        self._runs.discard(run)

    def sandbox(self) -> Sandbox:
        """Gives the conversation's owner the sandbox, at the latest state."""
        return self.lease.open()

    def begin_step(self) -> None:
        pass

    def end_step(self) -> str:
        """Returns the id of the state that the step left."""
        self._state = uuid.uuid4().hex
        return self._state

    def record(self, state: Mapping[str, Any]) -> marks.GraphMark | None:
        """Returns the mark to keep in the graph's state. It is called before the model is asked."""
        return None

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Keeps every other thread from changing the sandbox."""
        box = self.lease.box
        with box.core.connection.exclusive() if box else contextlib.nullcontext():
            yield

    def bookmark(self) -> Bookmark:
        """Marks the present state, between two steps. Raises CheckpointFailed."""
        box = self.lease.open()
        box.core.files.collect_written()
        pending = copy.deepcopy(box.core.connection.pending)
        return Bookmark(box.checkpoint(), self._state, self.notice, pending, box.core.files.written.peek())

    def rewind(self, bookmark: Bookmark) -> None:
        """Goes to a bookmark, as if no other step had run. Raises CheckpointFailed."""
        box = self.lease.open()
        box.rewind(bookmark.mark)
        box.take_written()
        box.core.files.written.add(bookmark.written)
        box.core.connection.pending.add(bookmark.pending)
        self._state = bookmark.state
        self.notice = bookmark.notice

    def forget(self, states: Collection[str]) -> None:
        """Removes from the store the states that no message names any more."""

    def detach_runs(self) -> None:
        """Makes each run join again, and so wait for the `close` that follows. It does not block."""
        self._runs.clear()

    def sleep(self, only_if_exact: bool) -> bool:
        """Closes a sandbox that is idle. Returns False if it stays awake. Raises SandboxError."""
        self.close()
        return True

    def close(self, save: bool = True) -> None:
        self.lease.close()


class FollowingSession(AgentSession):
    """A sandbox that follows the conversation's state, and sleeps in a store when it is idle."""

    is_stored = True

    def __init__(self, lease: Lease, stored: StoredConversation) -> None:
        super().__init__(lease)
        self._stored = stored
        self.folder = stored.folder
        self.is_lent = False  # its owner has asked for the sandbox, and may still be using it
        self._timeline = Timeline(lease, stored)
        self._stored_session = self._timeline.stored_session
        self._stored_session.has_another_reader = True
        self._holders: set[GraphRun] = set()  # the runs that hold the conversation's lock
        self._busy = threading.RLock()

    @property
    def warning(self) -> str:
        notes = (f"[sandcell] {printable(note)}" for note in self._stored_session.pending_notes())
        return self.notice or "\n".join(notes)

    def has_joined(self, run: GraphRun) -> bool:
        return super().has_joined(run) and self._stored_session.box is not None

    def join(self, run: GraphRun, state: Mapping[str, Any]) -> None:
        """Locks the conversation for a run, and brings the sandbox to the state that it expects.

        Raises SandboxError if another worker has the conversation, or its state cannot be had now.
        """
        if self.lease.is_usable:
            self.lease.open()  # a wait for a pool must not keep `close` waiting
        with self._busy:
            if run.ended or run.overtaken:
                raise SandboxBusy("A later run has taken this conversation over.")
            if not self.has_joined(run):
                self._hold(run)
                self._follow(state)
                self._runs.add(run)

    def leave(self, run: GraphRun) -> None:
        with self._busy:
            self._runs.discard(run)
            if run in self._holders:
                self._holders.remove(run)
                try:
                    if not self._runs:  # a step that never reported back is taken back
                        self._stored_session.abandon_trial()
                    self._stored_session.wait()
                finally:
                    self._note_who_uses_it()
                    self._stored.unlock()

    def sandbox(self) -> Sandbox:
        with self._busy:
            self.is_lent = True
            if not (self._runs and self._stored_session.box):
                with self._stored.locked(LOCK_SECONDS):
                    self._timeline.go_to(None)
            return self.lease.open()

    def begin_step(self) -> None:
        with self._busy:
            self._stored_session.begin_trial()

    def end_step(self) -> str:
        with self._busy:
            state = self._timeline.record()
            self._stored_session.wait(_SAVE_SECONDS if self._stored.store.lasting else 0)
            return state

    def record(self, state: Mapping[str, Any]) -> marks.GraphMark:
        with self._busy:
            after = marks.latest_state(state["messages"], self._is_known)
            return marks.GraphMark(state=self._timeline.record(), after=after)

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        with self._busy, super().undisturbed():
            yield

    def bookmark(self) -> Bookmark:
        with self._busy:
            self._state = self._timeline.record()
            return super().bookmark()

    def rewind(self, bookmark: Bookmark) -> None:
        with self.undisturbed():  # or a save could come before the state has its id back
            assert bookmark.state
            super().rewind(bookmark)
            self._timeline.note_rewind(bookmark.state)

    def forget(self, states: Collection[str]) -> None:
        if states:
            self._stored_session.wait()  # until then the latest stored state may be one of them
            self._stored.forget(states)

    def sleep(self, only_if_exact: bool) -> bool:
        with self._busy:
            if is_asleep := self._stored_session.sleep(only_if_exact):
                self._release()
            return is_asleep

    def sleep_if_unused(self) -> bool:
        """Sleeps, unless a run has the conversation. Raises SandboxError if it cannot be saved."""
        if self.users:  # its step may hold the lock for long
            return False
        with self._busy:
            return all(run.ended for run in self._holders) and self.sleep(only_if_exact=False)

    def close(self, save: bool = True) -> None:
        with self._busy:
            self._stored_session.close(save=save and self._stored.store.lasting)
            self._release()

    def _release(self) -> None:
        self._runs.clear()
        self.lease.renew()
        for run in list(self._holders):
            self.leave(run)

    def _hold(self, run: GraphRun) -> None:
        if run not in self._holders:
            self._stored.lock(LOCK_SECONDS)
            self._holders.add(run)
            self._note_who_uses_it()
        if _has_checkpoints() and not marks.graph_path():
            # It may be a stream that was dropped and not closed, which must not block its conversation.
            for earlier in self._holders - {run}:
                earlier.overtaken = True
                self.leave(earlier)

    def _note_who_uses_it(self) -> None:
        """Notes that between runs, helpers may change the sandbox, and the model sees no result."""
        self._stored_session.watches_helpers = self._stored_session.has_another_reader = not self._holders

    def _follow(self, state: Mapping[str, Any]) -> None:
        expected = marks.expected_state(state, self._is_known)
        if self._runs and marks.MARK_KEY not in state and self._stored_session.box:
            return  # a subagent, or a run beside another, takes the sandbox as it finds it
        if expected is None and _has_checkpoints() and not marks.graph_path():
            self._timeline.go_to_start()
            self.notice = ""
            return
        before = self._stored_session.state
        if not self._timeline.go_to(expected):
            self.notice = STATE_GONE
        elif self._stored_session.state != before:
            self.notice = ""

    def _is_known(self, state: str) -> bool:
        return state == self._stored_session.state or self._stored_session.find(state) is not None


def _has_checkpoints() -> bool:
    return bool(get_config().get("configurable", {}).get(CONFIG_KEY_CHECKPOINTER))
