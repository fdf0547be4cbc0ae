"""How much of the server its clients may hold, and for how long."""

from dataclasses import dataclass

SLEEPERS_FOR_EACH_AWAKE = 10


@dataclass(frozen=True)
class Caps:
    sessions: int = 512  # awake, in all
    token_sessions: int = 256  # awake, for each token
    waiting_calls: int = 256  # for each session, with the one that runs
    request_mb: int = 40
    idle_seconds: float = 600  # until a session sleeps
    keep_hours: float = 24  # until one that sleeps is deleted

    @property
    def request_bytes(self) -> int:
        return self.request_mb << 20
