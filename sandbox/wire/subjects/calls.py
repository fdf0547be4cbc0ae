"""Running a snippet, a command or a helper, and how it ended."""

from collections.abc import Mapping, Sequence
from typing import Literal, get_args

from ..records import Record
from .base import Message

Status = Literal["ok", "error", "denied", "out_of_memory"]
Trust = Literal["rules", "programs", "all"]
Stream = Literal["stdout", "stderr"]
State = Literal["kept", "rolled_back", "lost"]
# Why a call was stopped. The last three are the host's own findings, when no reply comes.
Cause = Literal[
    "timeout",
    "interrupted",
    "memory",
    "processes",
    "disk",
    "path",
    "cpu",
    "cpu_seconds",
    "output",
    "crashed",
    "gone",
    "silent",
    "lost",
]
# What a judged program's own process tells of its end, beside its exit status.
CaseOutcome = Literal["unknown", "test_passed", "test_failed", "out_of_memory", "denied"]
CASE_OUTCOMES: tuple[CaseOutcome, ...] = get_args(CaseOutcome)
PROGRAM_FILE = "program.py"  # in the workspace
MAX_CASE_OUTPUT = 32 << 20  # it travels in one frame
JobEnding = Literal[
    "exited",
    "killed",
    "refused",
    "rewind",
    "reset",
    "restore",
    "memory",
    "processes",
    "disk",
    "path",
    "unused",
    "gone",  # the host's own finding: its guest has ended
]


class CallRequest(Message):
    """A request that runs code, and so has a deadline."""

    timeout: float
    stream: bool = False
    cpu_seconds: float | None = None


class CaseOptions(Record):
    """Makes a call one case of a judged program. It then runs apart from the session, and gets CaseEnded."""

    seconds: float  # of processor time and sleep together
    test: str | None = None  # Python code to run after the program
    keeps_files: bool = (
        False  # the host wants to read them, and will not use the sandbox again if they changed
    )


class RunPython(CallRequest):
    """Runs a snippet, with the payload as its standard input. Answered by CallEnded or Stranded."""

    code: str
    is_last: bool = False  # the sandbox is closed next, so no standby need follow
    case: CaseOptions | None = None
    functions: Mapping[str, str] | None = None  # host functions for this call alone, with their docstrings


class RunShell(CallRequest):
    """Runs a checked script, with the payload as its standard input. Answered by CallEnded."""

    script: str
    checks_later: bool = False
    trust: Trust = "rules"
    job: str = ""  # with a key, it starts as a job and the call ends at once
    label: str = ""  # the command as it was written, for a job that it may become
    is_one_off: bool = False  # it neither uses nor changes the terminal's state, and its output is kept whole
    case: CaseOptions | None = None


class ShellVariable(Record):
    name: str
    values: Sequence[str]  # one, unless it is an array
    exported: bool = False


class TerminalState(Record):
    """The terminal's folder and variables. Saved sessions hold it, so a new field needs a default."""

    folder: str = "."  # relative to the workspace
    variables: Sequence[ShellVariable] = ()


class RunHelper(CallRequest):
    """Runs one of the product's own functions, which can ask the host nothing. Answered by HelperEnded."""

    source: str
    name: str
    arguments: str  # a JSON list
    in_session: bool  # otherwise it runs in a new process, which no snippet has touched


class Interrupt(Message):
    """Stops the call that has this id."""

    pass


class PauseClock(Message):
    """Stops the running call's clock while a person is being asked."""


class ResumeClock(Message):
    pass


class OutputChunk(Message):
    """The next piece of a stream's head. With no text, the head is full and more has been printed."""

    text: str
    stream: Stream = "stdout"


class Clip(Record):
    """A text with its middle left out."""

    head: str = ""
    omitted: int = 0
    tail: str = ""

    @staticmethod
    def of(text: str, limit: int) -> "Clip":
        if len(text) <= 2 * limit:
            return Clip(head=text)
        return Clip(head=text[:limit], omitted=len(text) - 2 * limit, tail=text[-limit:])


class Redrawn(Clip):
    """Output that went back over its lines, as a progress bar does."""

    folded: Clip  # as a terminal would leave it


class StaleModules(Record):
    """The user's modules that a snippet imported, and whose files are newer than what is loaded."""

    paths: Sequence[str]
    to_reload: Sequence[str]  # their names and those of their importers, in the order to reload them


class Finished(Message):
    """How the code ended. A snippet can forge the one that comes from the interpreter."""

    status: Status = "ok"
    value: Clip | None = None
    error: Clip | None = None
    exit_code: int | None = None
    exception: str | None = None
    exception_message: str | None = None
    undefined_name: str | None = None
    errno: int | None = None  # of a helper's OSError
    hint: str = ""
    stale: StaleModules | None = None
    redirected: bool = False  # sys.stdout leads nowhere
    new_threads: bool = False
    keeps_standby: bool = False  # a save changes nothing, so no new one follows. The host never sees this
    holds_files: bool = False  # open for writing, so they may take space and have no name
    is_busy: bool = False  # at a checkpoint, a thread, a timer or an asyncio task was running


class Handle(Record):
    """A file that variables held open through a rollback, and that the killed call had changed."""

    path: str
    fate: Literal["cut_back", "closed"]


class Stop(Record):
    """Why code was stopped, and what that cost."""

    cause: Cause
    state: State = "kept"
    exit_code: int | None = None  # of an interpreter that crashed
    ending: str = ""  # the same, in words
    fragile: bool = False  # the state that came back had threads, processes or pipes
    handles: Sequence[Handle] = ()
    left_out: Sequence[str] = ()  # what else a rollback could not bring back, each as a noun phrase
    restored: bool = False  # the host's own finding: a stored state was put in place of what was lost


class Cleaned(Record):
    """A file that was removed, or cut to `size` bytes, to get back under the disk limit."""

    path: str
    size: int | None


class JobStatus(Record):
    """How one job is."""

    key: str  # random, so that it means nothing to a later guest
    number: int
    command: str
    ending: JobEnding | None = None  # None while it runs
    exit_code: int | None = None
    detail: str = ""  # why a program was refused


class CallEnded(Message):
    """The supervisor's report of a snippet or a command."""

    finished: Finished | None = None
    stop: Stop | None = None
    earlier_stop: Stop | None = None  # what happened between calls
    was_paused: bool = False  # background work had used up its processor time
    stdout: Clip | None = None
    stderr: Clip | None = None
    files: Sequence[str] = ()
    file_count: int = 0
    cleaned: Sequence[Cleaned] = ()  # older files first
    cleaned_count: int = 0
    jobs: Sequence[
        JobStatus
    ] = ()  # those that have started or ended since the last call, or were asked about
    cpu_microseconds: int = 0
    peak_kilobytes: int = 0
    stdout_bytes: int = 0  # for a one-off command, whose payload is its standard output and then its errors


class CaseEnded(CallEnded):
    """The report of a case. Its payload is the standard output."""

    outcome: CaseOutcome = "unknown"
    is_spent: bool = False  # the files are not as the case found them


class HelperEnded(Message):
    """The reply to a helper, a save or a load. Its payload is the result, as JSON."""

    finished: Finished | None
    stop: Stop | None
    programs: Sequence[str] = ()  # after a save: the names of the snippets' processes that are running


class Ping(Message):
    pass


class Reset(Message):
    """Replaces the interpreter and ends its processes; optionally clears the terminal and the files too."""

    terminal: bool = True
    files: bool = False  # the jobs then end too
    jobs: bool = False


class ListLibraries(Message):
    pass


class Libraries(Message):
    versions: Mapping[str, str]


class Stranded(Message):
    """The reply to a snippet that did not run, as a library's lost threads need a new interpreter first."""
