"""Moves one sandbox between the states of a question's tries, for as long as that undoes nothing real."""

import contextlib

from sandbox import CheckpointFailed, SandboxError

from ..sessions.session import AgentSession, Bookmark
from .progress import Stop


class CannotGoBack(Exception):
    """The sandbox has to stay as it is."""

    def __init__(self, reason: Stop) -> None:
        self.reason = reason


class Branches:
    """The bookmarks that one question has in its sandbox."""

    def __init__(self, session: AgentSession) -> None:
        self._session = session
        self._box = box = session.lease.open()
        self._lasting_acts = box.core.rules.audit.lasting_acts
        self._revision = box.revision  # as we left it
        self._has_stepped = False
        self._bookmarks: list[Bookmark] = []
        self._here: Bookmark | None = None  # the one that the sandbox has not moved from

    def note_step(self) -> None:
        """Accounts for a try's own call, which is one change. Any other change is somebody else's."""
        self._revision = min(self._box.revision, self._revision + 1)
        self._has_stepped = True
        self._here = None

    def obstacle(self) -> Stop | None:
        """Returns the reason why the sandbox must not be rewound, if there is one. It does not block."""
        core = self._box.core
        # A server's own functions and connections are out of our sight, so any step may have used them.
        is_unseen = core.server and (core.server.functions or not core.network.is_shut)
        if core.rules.audit.lasting_acts != self._lasting_acts or (is_unseen and self._has_stepped):
            return "irreversible"
        if core.connection.jobs.are_running or core.network.is_in_use:  # a rewind would end them
            return "busy"
        is_shared = core.server and core.server.name  # with other clients, whose changes we do not hear of
        if is_shared or self._box.closed or self._box.revision != self._revision:
            return "changed"
        return None

    def mark(self) -> Bookmark:
        """Returns a bookmark of the present state. Raises CannotGoBack."""
        self._require_no_obstacle()
        if not self._here:
            try:
                bookmark = self._session.bookmark()
            except CheckpointFailed as error:
                raise CannotGoBack("no_checkpoint") from error
            if bookmark.mark.was_busy:
                bookmark.mark.release()
                raise CannotGoBack("busy")
            self._bookmarks.append(bookmark)
            self._here = bookmark
        return self._here

    def go_to(self, bookmark: Bookmark) -> None:
        """Rewinds the sandbox. Raises CannotGoBack, and it is then as it was."""
        with self._session.undisturbed():
            self._require_no_obstacle()
            if bookmark is self._here:
                return
            try:
                self._session.rewind(bookmark)
                self._here = bookmark
            except CheckpointFailed as error:
                raise CannotGoBack("no_checkpoint") from error
            finally:
                self._revision = self._box.revision

    def keep_only(self, *needed: Bookmark | None) -> None:
        """Frees the process, the memory and the disk that each other bookmark holds."""
        for bookmark in [each for each in self._bookmarks if each not in needed]:
            self._bookmarks.remove(bookmark)
            if bookmark is self._here:
                self._here = None
            with contextlib.suppress(SandboxError, OSError):  # it has gone with its sandbox
                bookmark.mark.release()

    def _require_no_obstacle(self) -> None:
        if reason := self.obstacle():
            raise CannotGoBack(reason)
