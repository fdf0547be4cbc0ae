"""How much of the server its clients may hold, and for how long."""

from dataclasses import dataclass, field

ASLEEP_FOR_EACH_AWAKE = 10


@dataclass(frozen=True)
class Quotas:
    """The limits on all clients together, on each token and on each session."""

    sessions: int = 512  # awake, in all
    token_sessions: int = 256  # awake, for each token
    token_calls: int | None = None  # running, for each token; calls.py has the default
    waiting_calls: int = 256  # for each session, with the one that runs
    request_mb: int = 40
    idle_seconds: float = 600  # until a session sleeps
    keep_hours: float = 24  # until one that sleeps is deleted
    # No flag sets these: they follow from the process's limit on open files.
    open_files: int = field(default=1 << 16, kw_only=True)
    connections: int = field(default=1 << 15, kw_only=True)
    is_short_of_files: bool = field(default=False, kw_only=True)  # so `sessions` is below its flag

    @property
    def session_limit_name(self) -> str:
        """What limits the number of sessions, in words for an error message."""
        if self.is_short_of_files:
            return f"{self.sessions}, as ulimit -n allows it {self.open_files} open files"
        return "--sessions"

    @property
    def request_bytes(self) -> int:
        return self.request_mb << 20
