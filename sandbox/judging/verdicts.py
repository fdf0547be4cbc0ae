"""What the judge found."""

from dataclasses import dataclass, field
from enum import StrEnum


class CaseStatus(StrEnum):
    PASSED = "passed"
    WRONG_ANSWER = "wrong_answer"  # another output, or a failed assertion in the test
    ERROR = "error"  # a non-zero exit, a signal, an exit before the test's end, or the process or disk limit
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    OUTPUT_LIMIT = "output_limit"
    DENIED = "denied"
    CRASHED = "crashed"  # the sandbox itself was lost, twice
    SKIPPED = "skipped"  # an earlier case failed, and the judge was asked to stop early


@dataclass(frozen=True)
class CaseVerdict:
    """What one run of a program did. Its texts are exact, so they may not be safe to show."""

    status: CaseStatus
    stdout_bytes: bytes = b""  # whole, unless a limit stopped the case
    stderr: str = ""  # with its middle left out beyond `Limits.output_chars`
    exit_code: int | None = None  # a negative one is a signal's number; None if a limit stopped the case
    cpu_seconds: float = 0.0
    peak_memory_mb: float = 0.0
    duration: float = 0.0
    reason: str | None = None  # why it did not pass, in one sentence
    files: dict[str, bytes] = field(default_factory=dict)  # those of `Case.fetch` that were there

    @property
    def passed(self) -> bool:
        return self.status is CaseStatus.PASSED

    @property
    def stdout(self) -> str:
        """The output as text, with an escape for each byte that is not UTF-8."""
        return self.stdout_bytes.decode(errors="backslashreplace")


@dataclass(frozen=True)
class ProgramVerdict:
    """How one program did on each of its cases, in their order."""

    cases: list[CaseVerdict]

    @property
    def passed(self) -> bool:
        return self.status is CaseStatus.PASSED

    @property
    def status(self) -> CaseStatus:
        """The status of the first case that did not pass, or PASSED if all did."""
        return next((case.status for case in self.cases if not case.passed), CaseStatus.PASSED)
