"""Which sleeping fork of the interpreter takes over if it dies: the states, and every way between them.

After each snippet the interpreter forks a standby. That is only a candidate until the supervisor has seen
that the limits hold; until then the standby from before the snippet is the one to fall back on.
A snippet that can be run again to the same effect needs no fork: it joins the journal, which the standby
replays on waking. Before the first fork, a new interpreter is the standby.
docs/architecture.md has the diagram.
"""

from enum import StrEnum, auto

NOBODY = 0
NO_CHANGE = "\0"  # in place of a snippet to replay, after a call that has left the interpreter as it was


class Phase(StrEnum):
    SAVING = auto()  # the accepted state's standby is being forked
    READY = auto()  # it is there, and no snippet runs
    QUEUED = auto()  # a snippet was sent, and starts once the standby is there
    RUNNING = auto()
    FINISHED = auto()  # the snippet has ended, and the candidate is being forked
    OFFERED = auto()  # the candidate is there


class Step(StrEnum):
    RUN = auto()  # supervisor: a snippet is sent
    SAVED = auto()  # interpreter: a standby is there
    FINISH = auto()  # interpreter: the snippet has ended
    FINISH_REPLAYABLE = auto()  # interpreter: the same, and the candidate is the journal with that snippet
    SAVE_AGAIN = auto()  # supervisor: it killed the snippet's processes, and the candidate with them
    COMMIT = auto()  # supervisor: the limits hold, so the candidate is accepted
    REWIND = auto()  # supervisor: a mark has forked a standby, which becomes the accepted one
    ROLL_BACK = auto()  # supervisor: the accepted standby is now the interpreter


TRANSITIONS = {
    (Phase.SAVING, Step.SAVED): Phase.READY,
    (Phase.SAVING, Step.RUN): Phase.QUEUED,
    (Phase.QUEUED, Step.SAVED): Phase.RUNNING,
    (Phase.READY, Step.RUN): Phase.RUNNING,
    (Phase.RUNNING, Step.FINISH): Phase.FINISHED,
    (Phase.RUNNING, Step.FINISH_REPLAYABLE): Phase.OFFERED,
    (Phase.FINISHED, Step.SAVED): Phase.OFFERED,
    (Phase.FINISHED, Step.SAVE_AGAIN): Phase.FINISHED,
    (Phase.OFFERED, Step.SAVE_AGAIN): Phase.FINISHED,
    (Phase.FINISHED, Step.COMMIT): Phase.SAVING,
    (Phase.OFFERED, Step.COMMIT): Phase.READY,
    **{(phase, Step.REWIND): Phase.READY for phase in Phase},
    **{(phase, Step.ROLL_BACK): Phase.SAVING for phase in Phase},
}


class Rollback:
    """Keeps the record, and touches no process. A step out of turn, as a snippet may forge, does nothing."""

    def __init__(self) -> None:
        self.phase = Phase.READY
        self.has_forked = False
        self.journal: list[str] = []  # the accepted snippets since the accepted standby's fork
        self._replayable: str | None = None
        self.accepted = self.candidate = self._retired = NOBODY
        self.fragile = False  # the accepted state has threads or pipes, which a rollback cannot bring back
        self._candidate_fragile = False

    @property
    def standbys(self) -> tuple[int, ...]:
        """With the last one that was let go, which may still be dying."""
        return self.accepted, self.candidate, self._retired

    @property
    def is_forking(self) -> bool:
        return self.phase in (Phase.SAVING, Phase.QUEUED, Phase.FINISHED)

    @property
    def is_judging(self) -> bool:
        return self.phase in (Phase.FINISHED, Phase.OFFERED)

    def run(self) -> None:
        self._take(Step.RUN)

    def saved(self, pid: int, fragile: bool) -> None:
        if not self._take(Step.SAVED):
            return
        if self.phase is Phase.OFFERED:
            self.candidate, self._candidate_fragile = pid, fragile
        else:
            self._accept(pid, fragile)

    def moved(self, pid: int) -> None:
        """The newest standby has forked itself out of the interpreter's family."""
        if self.phase is Phase.OFFERED:
            self.candidate = pid
        else:
            self.accepted = pid

    def finish(self, replayable: str | None = None) -> bool:
        if is_taken := self._take(Step.FINISH if replayable is None else Step.FINISH_REPLAYABLE):
            self._replayable = replayable
        return is_taken

    def save_again(self) -> None:
        if self._take(Step.SAVE_AGAIN):
            self.candidate, self._replayable = NOBODY, None

    def commit(self) -> int:
        """Returns the standby that is no longer needed."""
        if not self._take(Step.COMMIT):
            return NOBODY
        if self._replayable is not None:
            if self._replayable != NO_CHANGE:
                self.journal.append(self._replayable)
            return NOBODY
        self._retired = self.accepted
        self._accept(self.candidate, self._candidate_fragile)
        return self._retired

    def rewind(self, heir: int) -> None:
        self._take(Step.REWIND)
        self._accept(heir, self.fragile)

    def roll_back(self) -> int:
        """Returns the standby that takes over."""
        self._take(Step.ROLL_BACK)
        heir, self.accepted, self.candidate = self.accepted, NOBODY, NOBODY
        return heir

    def _accept(self, pid: int, fragile: bool) -> None:
        self.accepted, self.candidate, self.fragile = pid, NOBODY, fragile
        self.has_forked, self.journal = True, []

    def _take(self, step: Step) -> bool:
        following = TRANSITIONS.get((self.phase, step))
        self.phase = following or self.phase
        return following is not None
