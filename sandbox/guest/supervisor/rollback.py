"""The state machine that decides which sleeping fork of the interpreter takes over if it dies.

After each snippet the interpreter forks a standby. That is only a candidate until the supervisor has seen
that the limits hold; until then the standby from before the snippet is the one to fall back on.
Before the first fork, a new interpreter is the standby.
docs/architecture.md has the diagram.
"""

from enum import StrEnum, auto

NOBODY = 0


class RollbackState(StrEnum):
    SAVING = auto()  # the accepted state's standby is being forked
    READY = auto()  # it is there, and no snippet runs
    QUEUED = auto()  # a snippet was sent, and starts once the standby is there
    RUNNING = auto()
    FINISHED = auto()  # the snippet has ended, and the candidate is being forked
    OFFERED = auto()  # the candidate is there


class RollbackEvent(StrEnum):
    RUN = auto()  # supervisor: a snippet is sent
    SAVED = auto()  # interpreter: a standby is there
    FINISH = auto()  # interpreter: the snippet has ended
    SAVE_AGAIN = auto()  # supervisor: it killed the snippet's processes, and the candidate with them
    COMMIT = auto()  # supervisor: the limits hold, so the candidate is accepted
    REWIND = auto()  # supervisor: a mark has forked a standby, which becomes the accepted one
    ROLL_BACK = auto()  # supervisor: the accepted standby is now the interpreter


TRANSITIONS = {
    (RollbackState.SAVING, RollbackEvent.SAVED): RollbackState.READY,
    (RollbackState.SAVING, RollbackEvent.RUN): RollbackState.QUEUED,
    (RollbackState.QUEUED, RollbackEvent.SAVED): RollbackState.RUNNING,
    (RollbackState.READY, RollbackEvent.RUN): RollbackState.RUNNING,
    (RollbackState.RUNNING, RollbackEvent.FINISH): RollbackState.FINISHED,
    (RollbackState.FINISHED, RollbackEvent.SAVED): RollbackState.OFFERED,
    (RollbackState.FINISHED, RollbackEvent.SAVE_AGAIN): RollbackState.FINISHED,
    (RollbackState.OFFERED, RollbackEvent.SAVE_AGAIN): RollbackState.FINISHED,
    (RollbackState.FINISHED, RollbackEvent.COMMIT): RollbackState.SAVING,
    (RollbackState.OFFERED, RollbackEvent.COMMIT): RollbackState.READY,
    **{(state, RollbackEvent.REWIND): RollbackState.READY for state in RollbackState},
    **{(state, RollbackEvent.ROLL_BACK): RollbackState.SAVING for state in RollbackState},
}


class Rollback:
    """The state machine. It touches no process, and ignores an event out of turn, as a snippet may forge."""

    def __init__(self) -> None:
        self.state = RollbackState.READY
        self.has_forked = False
        self.accepted = self.candidate = self._retired = NOBODY
        self.fragile = False  # the accepted state has threads or pipes, which a rollback cannot bring back
        self._candidate_fragile = False

    @property
    def standbys(self) -> tuple[int, ...]:
        """The pids of the standbys, with that of the last one let go, which may still be dying."""
        return self.accepted, self.candidate, self._retired

    @property
    def is_forking(self) -> bool:
        return self.state in (RollbackState.SAVING, RollbackState.QUEUED, RollbackState.FINISHED)

    @property
    def is_judging(self) -> bool:
        return self.state in (RollbackState.FINISHED, RollbackState.OFFERED)

    def run(self) -> None:
        self._take(RollbackEvent.RUN)

    def saved(self, pid: int, fragile: bool) -> None:
        if not self._take(RollbackEvent.SAVED):
            return
        if self.state is RollbackState.OFFERED:
            self.candidate = pid
            self._candidate_fragile = fragile
        else:
            self._accept(pid, fragile)

    def moved(self, pid: int) -> None:
        """Notes that the newest standby has forked itself out of the interpreter's family."""
        if self.state is RollbackState.OFFERED:
            self.candidate = pid
        else:
            self.accepted = pid

    def finish(self) -> bool:
        return self._take(RollbackEvent.FINISH)

    def save_again(self) -> None:
        if self._take(RollbackEvent.SAVE_AGAIN):
            self.candidate = NOBODY

    def commit(self) -> int:
        """Accepts the candidate. Returns the standby that is no longer needed."""
        if not self._take(RollbackEvent.COMMIT):
            return NOBODY
        if self.candidate == self.accepted:  # after a save, which keeps the standby that it had
            self._accept(self.candidate, self._candidate_fragile)
            return NOBODY
        self._retired = self.accepted
        self._accept(self.candidate, self._candidate_fragile)
        return self._retired

    def rewind(self, successor: int) -> None:
        self._take(RollbackEvent.REWIND)
        self._accept(successor, self.fragile)

    def roll_back(self) -> int:
        """Starts over from the accepted standby, and returns it."""
        self._take(RollbackEvent.ROLL_BACK)
        successor = self.accepted
        self.accepted = NOBODY
        self.candidate = NOBODY
        return successor

    def _accept(self, pid: int, fragile: bool) -> None:
        self.accepted = pid
        self.candidate = NOBODY
        self.fragile = fragile
        self.has_forked = True

    def _take(self, event: RollbackEvent) -> bool:
        following = TRANSITIONS.get((self.state, event))
        self.state = following or self.state
        return following is not None
