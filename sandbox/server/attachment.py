"""The interface through which a front keeps its own state on a session."""

from typing import Any


class SessionAttachment:
    """What a front keeps in memory for one session, and what it tells the manager about when to sleep.

    Each front has a subclass. A session that no front is using has a plain instance.
    """

    # The time.time() at which to sleep, if that is sooner than the usual idle time.
    sleeps_at: float | None = None
    # When the client was given up for gone. The session then sleeps at once, and this attachment is closed.
    deserted_at: float | None = None

    @property
    def keeps_awake(self) -> bool:
        """Whether the session must stay awake however long it is idle, until it expires."""
        return False

    @property
    def wants_awake(self) -> bool:
        """Whether a named session should stay awake until its slot is needed."""
        return False

    def make_record(self) -> dict[str, Any] | None:
        """Returns the JSON to store when the session sleeps, or None to store the session's `record`."""
        return None

    def close(self) -> None:
        """Releases what this attachment holds. It is called once, when the session ends or detaches it."""
