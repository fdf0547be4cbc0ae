from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any


class Status(StrEnum):
    OK = "ok"
    ERROR = "error"  # an exception, a non-zero exit, an interruption, or the process or disk limit
    DENIED = "denied"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    CRASHED = "crashed"


class State(StrEnum):
    """What became of the variables."""

    KEPT = "kept"
    ROLLED_BACK = "rolled_back"  # as before this call
    LOST = "lost"


@dataclass(frozen=True)
class Result:
    """What one call did. `observation` is safe to show; the other texts are exact, so they may not be."""

    status: Status
    state: State = State.KEPT
    stdout: str = ""
    stderr: str = ""
    value: str | None = None  # the repr of a last bare expression
    error: str | None = None  # a traceback, a refusal, or why the call was stopped
    exit_code: int | None = None
    files: list[str] = field(default_factory=list)  # made or changed, relative to the workspace
    duration: float = 0.0
    observation: str = ""
    # For each text that was cut, by its field's name: where the first line that says so starts.
    cuts: dict[str, int] = field(default_factory=dict)
    exception: str | None = None  # the name of the class that the snippet raised
    undefined_name: str | None = None  # the name that a NameError is about
    exception_message: str | None = None  # the start of what that exception says
    notes: list[str] = field(default_factory=list)  # what `error` leaves out, such as what a stop has cost
    cpu_seconds: float = 0.0  # the processor time of the call's threads and processes
    peak_memory_mb: float = (
        0.0  # the most that they held at once; a snippet's includes the session's variables
    )

    @property
    def ok(self) -> bool:
        return self.status is Status.OK

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "status": self.status.value, "state": self.state.value}


@dataclass(frozen=True)
class Completed:
    """What a command of `Sandbox.run` did. Its output is exact. The other fields are as in a `Result`."""

    status: Status
    state: State
    exit_code: int | None
    stdout: bytes
    stderr: bytes
    is_cut: bool  # it printed more than can be kept, and was stopped for that
    error: str | None
    notes: list[str]

    @property
    def ok(self) -> bool:
        return self.status is Status.OK


@dataclass(frozen=True)
class FileStat:
    """What a path in a sandbox leads to."""

    path: str  # absolute, with its links as they were given
    is_dir: bool
    size: int | None  # of a regular file
