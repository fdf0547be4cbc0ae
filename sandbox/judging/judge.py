"""Runs one program's cases in a sandbox, and decides on the host how each went."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from ..box import Sandbox
from ..errors import LimitExceeded, SandboxClosed, SandboxError
from ..host import observation
from ..limits import checked_timeout, input_bytes
from ..result import Result, Status
from ..text import printable
from ..wire.messages import CallEnded, CaseEnded, CaseOptions, Stop
from .cases import Case, Cases, for_each_program, require_comparable, same_output
from .verdicts import CaseStatus, CaseVerdict, ProgramVerdict

Language = Literal["python", "bash"]
Compare = Callable[[Any, Any], object]  # given the output and what was expected

_TOOLS = {"python": "python", "bash": "terminal"}
# A case's own clock stands while it waits for a processor. So that it still ends, real time is capped too.
_SLOWEST_MACHINE = 30
_SPARE_SECONDS = 120
_LOSSES = ("gone", "lost", "silent")
_UNREADABLE = (ValueError, LookupError, ArithmeticError)  # what a comparison raises for a garbled output


@dataclass(frozen=True)
class Judge:
    """The settings of one batch. `take` gives a sandbox that nobody has used, which the judge closes."""

    take: Callable[[], Sandbox]
    language: Language = "python"
    timeout: float | None = None
    compare: Compare | None = None
    stop_early: bool = False
    max_fetched: int | None = None  # bytes, of one case's files together
    close: Callable[[Sandbox], None] = Sandbox.close  # given a program's last sandbox, and need not wait

    def __post_init__(self) -> None:
        if self.language not in _TOOLS:
            raise ValueError(f'language must be "python" or "bash", not {self.language!r}')
        if self.timeout is not None:
            checked_timeout(self.timeout)
        if not (self.compare is None or callable(self.compare)):
            raise TypeError("compare must be a function of the output and the expected output.")

    def pair_up(self, programs: Iterable[str], cases: Cases) -> list[tuple[str, list[Case]]]:
        """Returns each program with its cases, which are all checked. Raises TypeError or ValueError."""
        if isinstance(programs, str | bytes):
            raise TypeError("judge takes a list of programs, not one string.")
        sources = list(programs)
        for index, source in enumerate(sources):
            if not isinstance(source, str):
                raise TypeError(f"The program at index {index} must be text, not {type(source).__name__}.")
        lists = for_each_program(cases, len(sources))
        for case in itertools.chain.from_iterable(lists):
            if case.test is not None and self.language != "python":
                raise ValueError("Only a Python program can have a case with a test.")
            if not self.compare:
                require_comparable(case)
        return list(zip(sources, lists, strict=True))

    def run(self, program: str, cases: list[Case], cancel: threading.Event) -> ProgramVerdict:
        """Runs the cases in order. Raises SandboxError, also once `cancel` is set."""
        verdicts: list[CaseVerdict] = []
        box = None
        try:
            for case in cases:
                if self.stop_early and verdicts and not verdicts[-1].passed:
                    verdicts.append(CaseVerdict(CaseStatus.SKIPPED, reason="An earlier case did not pass."))
                    continue
                for _ in range(2):  # the loss of a sandbox, or of its machine, says nothing of the program
                    if not box or box.closed:
                        box = self.take()
                    verdict = self._run_case(box, program, case, cancel)
                    if verdict.status is not CaseStatus.CRASHED:
                        break
                verdicts.append(verdict)
        finally:
            if box:
                self.close(box)
        return ProgramVerdict(verdicts)

    def _run_case(self, box: Sandbox, program: str, case: Case, cancel: threading.Event) -> CaseVerdict:
        """Runs one case, and closes the sandbox if the next case would not find it clean."""
        seconds = self.timeout or box.limits.timeout
        options = CaseOptions(seconds=seconds, test=case.test, keeps_files=bool(case.files or case.fetch))
        try:
            for path, content in case.files.items():
                box.write_file(path, content)
            result, ended = box.core.run_case(
                _TOOLS[self.language],
                program,
                options,
                timeout=seconds * _SLOWEST_MACHINE + _SPARE_SECONDS,
                cancel=cancel,
                stdin=input_bytes(case.stdin),
            )
            files = _fetch(box, case, self.max_fetched)
        except SandboxError:
            if not box.closed:
                raise
            ended = CallEnded(stop=Stop(cause="lost", state="lost"))
            result = observation.result_of(ended, box.limits, 0, 0)
            files = {}
        if cancel.is_set() or (ended and ended.stop and ended.stop.cause == "interrupted"):
            raise SandboxClosed("The batch was stopped.")
        was_cleaned = isinstance(ended, CaseEnded) and not ended.is_spent
        if case.files or (ended and not was_cleaned):
            box.close()
        status, reason = self._decide(case, result, ended, seconds)
        return CaseVerdict(
            status,
            stdout_bytes=ended.payload if ended else b"",
            stderr=result.stderr,
            exit_code=None if ended and ended.stop else result.exit_code,
            cpu_seconds=result.cpu_seconds,
            peak_memory_mb=result.peak_memory_mb,
            duration=result.duration,
            reason=reason,
            files=files,
        )

    def _decide(
        self, case: Case, result: Result, ended: CallEnded | None, seconds: float
    ) -> tuple[CaseStatus, str | None]:
        if ended and ended.stop:
            if ended.stop.cause in _LOSSES:
                return CaseStatus.CRASHED, "The sandbox was lost during this case, and again in a second try."
            if ended.stop.cause == "timeout":
                return CaseStatus.TIMEOUT, f"Stopped at the time limit of {seconds:g} s."
            is_flood = ended.stop.cause == "output"
            return CaseStatus.OUTPUT_LIMIT if is_flood else CaseStatus(result.status), result.error
        if result.status is Status.DENIED or not isinstance(ended, CaseEnded):
            return CaseStatus.DENIED, result.error
        match ended.outcome:
            case "out_of_memory":
                return CaseStatus.OUT_OF_MEMORY, "The program raised MemoryError."
            case "denied":
                return CaseStatus.DENIED, "The program tried something that the sandbox refuses; see stderr."
            case "test_failed":
                return CaseStatus.WRONG_ANSWER, "An assertion of the test failed."
        if result.exit_code != 0:
            code = result.exit_code or 0
            ending = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            return CaseStatus.ERROR, f"The program {ending}."
        if case.test is not None and ended.outcome != "test_passed":
            return CaseStatus.ERROR, "The program exited before the test had run to its end."
        if case.expected is not None and (difference := self._difference(ended.payload, case.expected)):
            return CaseStatus.WRONG_ANSWER, difference
        return CaseStatus.PASSED, None

    def _difference(self, output: bytes, expected: Any) -> str | None:
        """Says why the output is not accepted, or returns None if it is."""
        if not self.compare:
            return None if same_output(output, expected) else "The output is not the expected one."
        given = output if isinstance(expected, bytes) else output.decode(errors="surrogateescape")
        try:
            return None if self.compare(given, expected) else "The comparison did not accept the output."
        except _UNREADABLE as error:
            return f"The comparison raised {type(error).__name__}: {printable(str(error)[:200])}"


def _fetch(box: Sandbox, case: Case, max_bytes: int | None) -> dict[str, bytes]:
    files = {}
    used = 0
    for path in case.fetch:
        with contextlib.suppress(OSError):  # the program did not make it, or made a link
            files[path] = box.read_file(path, head=None if max_bytes is None else max_bytes - used + 1)
            used += len(files[path])
        if max_bytes is not None and used > max_bytes:
            raise LimitExceeded(f"The files to fetch hold more than {max_bytes >> 20} MB together.")
    return files
