"""Every message between host, supervisor and interpreter, and the guest's configuration."""

from collections.abc import Mapping, Sequence
from typing import Literal

from .records import Record

VERSION = 4  # a change that an older peer would misread needs a new one

LONGEST_PATH = 3000  # bytes from the root, so that there is room to name what lies just below it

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
    "crashed",
    "gone",
    "silent",
    "lost",
]


class Message(Record):
    id: int = 0  # of the request that it is, or is about
    payload: bytes = b""  # travels beside the JSON


# Starting


class Mount(Record):
    name: str  # in the workspace
    source: str
    hidden: Sequence[str]  # relative to the source


class FilesystemConfig(Message):
    """What a guest sees of files. The sandboxes of one template have all of it in common."""

    version: int
    workspace: str
    writable: Sequence[str]
    mounts: Sequence[Mount]
    disk_backstop: int  # the kernel's own cap, in bytes
    site_packages: Sequence[str] = ()
    foreign: Sequence[str] = ()  # the host's paths, which are no part of a writable folder that they lie in
    socket_families: Sequence[int] | None = None  # with a list, the seccomp filter is applied
    # For a backend whose launcher builds no boundary:
    own_folder: str | None = None  # holds the writable folders; the guest makes it and removes it
    readable: Sequence[str] | None = None  # with a list, everything else is closed and hidden
    guards_folder: str | None = None  # RestrictedPython's; with it, the language guards are on


class GuestConfig(FilesystemConfig):
    """The host's first message. Answered by Ready or StartFailed. Sizes are in bytes."""

    imports: Sequence[str]
    functions: Mapping[str, str]  # each host function's docstring
    memory: int
    processes: int
    disk: int
    output_chars: int
    background_seconds: float
    size_folders: bool = False  # the launcher could not cap the writable folders, so the guest does
    brokered: bool = False
    cgroup: bool = False


class TemplateConfig(FilesystemConfig):
    """In place of GuestConfig, makes the guest a template. Answered by TemplateReady or CannotPreload."""

    preload: Sequence[str]


class TemplateReady(Message):
    """Each socket that it is sent from now on gets a new sandbox, which says Forked or StartFailed there."""

    pid: int
    host_folder: str | None  # if it got no root of its own: where its sandboxes make their folders


class CannotPreload(Message):
    """The module fails to import, or leaves something that forks must not share. The template ends."""

    name: str


class SourcesWanted(Message):
    """From a guest whose Python is not the host's. It spells this frame by hand, having no code yet."""


class Booted(Message):
    """The guest has its code. Its payload is the bytecode that it had to compile."""


class Ready(Message):
    version: int


class StartFailed(Message):
    reason: str
    for_a_mount: bool = False  # it would start with no mounts


# Calls


class CallRequest(Message):
    timeout: float
    stream: bool = False


class RunPython(CallRequest):
    code: str
    is_last: bool = False  # the sandbox is closed next, so no standby need follow


class RunShell(CallRequest):
    """Its payload is the command's standard input. The fields are those of the policy's Verdict."""

    script: str
    checks_later: bool = False
    trust: Trust = "rules"


class ShellVariable(Record):
    name: str
    values: Sequence[str]  # one, unless it is an array
    exported: bool = False


class TerminalState(Record):
    """What lasts between commands. Saved sessions hold it, so a new field needs a default."""

    folder: str = "."  # relative to the workspace
    variables: Sequence[ShellVariable] = ()


class RunHelper(CallRequest):
    """One of the product's own functions. It can ask the host nothing. Answered by HelperEnded."""

    source: str
    name: str
    arguments: str  # a JSON list
    in_session: bool  # otherwise it runs in a new process, which no snippet has touched


class Interrupt(Message):
    pass


class PauseClock(Message):
    """A person is being asked."""


class ResumeClock(Message):
    pass


class OutputChunk(Message, sent_as="Output"):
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
    """How the code ended. From the interpreter, this is only the snippet's word."""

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
    is_replayable: bool = False  # no standby follows, as the last one can run this snippet again
    holds_files: bool = False  # open for writing, so they may take space and have no name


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


class CallEnded(Message):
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


class HelperEnded(Message):
    """Its payload is the helper's result, as JSON."""

    finished: Finished | None
    stop: Stop | None
    programs: Sequence[str] = ()  # after a save: the names of the snippets' processes that are running


# A snippet's questions to the host


class CheckCommand(Message):
    words: str | Sequence[str]  # a command line, or a program and its arguments
    expanded: bool = False  # a running script asks, with one program's final words


class CallFunction(Message):
    name: str
    arguments: str  # a JSON object with "args" and "kwargs"


class Allowed(Message):
    script: str
    checks_later: bool = False
    trust: Trust = "rules"


class Returned(Message):
    value: str  # JSON


class Raised(Message):
    error: str


class Refused(Message):
    reason: str


class Done(Message):
    pass


class PutBlock(Message):
    """Its payload is the next block of the variables that are being saved."""

    number: int  # from 0. If the save begins again, so do the numbers


class GetBlock(Message):
    """Answered by Done, with the block as its payload."""

    number: int


QuestionBody = CheckCommand | CallFunction | PutBlock | GetBlock
AnswerBody = Allowed | Returned | Raised | Refused | Done


class Question(Message):
    """It carries its body's payload, as a HostAnswer does."""

    ticket: int
    body: QuestionBody


class HostAnswer(Message, sent_as="Answer"):
    ticket: int
    body: AnswerBody


# Requests that run no code. Each is answered by the message after it, or by Done or Failed.


class Failed(Message):
    errno: int
    reason: str
    path: str | None = None


class Unserved(Message):
    """From a server, in place of any reply: the request was not begun."""

    reason: str


class Ping(Message):
    pass


class Reset(Message):
    """Always the interpreter and its processes."""

    terminal: bool = True
    files: bool = False


class Piece(Record):
    """A folder, or `size` bytes of a file. With a mode and times, it may replace a read-only file."""

    path: str
    offset: int = 0
    size: int = 0
    whole_size: int = 0  # with one, the file changes only when that many bytes have come
    is_folder: bool = False
    target: str | None = None  # with one, it is a symbolic link
    same_as: str | None = None  # with one, it is a hard link to that path
    root: int = 0  # which of the writable folders the paths start from; the first is the workspace
    mode: int | None = None
    accessed_ns: int = 0
    modified_ns: int = 0


class WriteFiles(Message):
    """Its payload is the pieces' bytes, one after another. With no pieces, it gives up a transfer."""

    pieces: Sequence[Piece]
    at_once: bool = False  # the running call waits for a host function, which is the writer
    needs: int = 0  # the room for the whole transfer, which its first frame claims
    replaces: Sequence[str] = ()


class ReadFile(Message):
    path: str
    offset: int
    size: int


class FileData(Message):
    whole_size: int


class ListFiles(Message):
    pass


class FileList(Message):
    sizes: Mapping[str, int]


class TakeUnreported(Message):
    pass


class Unreported(Message):
    """Changed files that no CallEnded has named."""

    paths: Sequence[str]
    more: bool


class ListLibraries(Message):
    pass


class Libraries(Message):
    versions: Mapping[str, str]


# Checkpoints and saved sessions

MOST_MARKS = 32
BLOCK_SIZE = 4 << 20


class Region(Record):
    """Memory that a fork shares, where all the rest is copied."""

    address: int
    size: int
    writable: bool
    path: str  # of the file behind it, if that has a name
    inode: int
    offset: int


class MakeCheckpoint(CallRequest):
    """Answered by CheckpointMade, or by HelperEnded if the interpreter failed."""

    regions: Sequence[Region] = ()  # the supervisor adds them


class CheckpointMade(Message):
    number: int


class Rewind(Message):
    number: int


class ReleaseCheckpoint(Message):
    number: int


class SaveVariables(CallRequest):
    """Its payload is cloudpickle's source. It may ask PutBlock. Answered by HelperEnded."""


class LoadVariables(CallRequest):
    """Its payload is cloudpickle's source. It may ask GetBlock. Answered by HelperEnded."""

    names: Sequence[str]
    streams: Sequence[Sequence[int]]  # each one's blocks
    missing: Mapping[str, str]
    path: Sequence[str]
    version: int  # of the saved format
    without_largest: int = 0  # how many pickles to leave out, after a load that did not fit
    with_trials: bool = False  # after one that crashed or hung: forks first find out at which objects


class Stranded(Message):
    """In place of CallEnded: nothing ran, since a library's lost threads need a new interpreter first."""


class ListTree(Message):
    after: str
    root: int = 0  # as in a Piece


class TreeEntry(Record):
    path: str
    mode: int
    size: int
    modified_ns: int
    target: str | None = None
    inode: int = 0  # only of a file that has several names
    stamp: str = ""  # while it stays the same, so does the content; empty if that cannot be said


class TreeList(Message):
    entries: Sequence[TreeEntry]
    more: bool
    terminal: TerminalState


class ReadPieces(Message):
    """Answered by FileData, with their bytes one after another."""

    pieces: Sequence[Piece]


class SetTerminal(Message):
    state: TerminalState


# Between supervisor and interpreter, which also pass calls and Finished.

LINK_FD, QUESTIONS_FD, ORDERS_FD = 3, 4, 5  # the interpreter's descriptors
# The orders that a sleeping standby reads. The first is followed by how many threads it may have lost.
TAKE_OVER, DETACH = b"t", b"d."


class StandbyMade(Message):
    pid: int  # 0 if the fork failed
    fragile: bool = False
    handles: Sequence[Handle] = ()  # from an interpreter that has just taken over
    is_stranded: bool = False  # likewise
    left_out: Sequence[str] = ()  # likewise


MOST_REPLAYED, LONGEST_REPLAYED = 1000, 1000  # snippets, and characters in each


class Replay(Message):
    """To an interpreter that takes over: the snippets since its fork. Answered by StandbyMade."""

    snippets: Sequence[str]


class DetachStandby(Message):
    """The snippet waits for "any child", so the standby must leave its family."""


class StandbyMoved(Message):
    pid: int


class ForkStandby(Message):
    """To a mark, on its own line."""


class Forked(Message):
    """On a mark's line: the mark, then each standby that it forks. Also a template's new sandbox.

    And the fork that saves the variables, on its own line.
    """

    pid: int


class SaveAgain(Message):
    killed: Sequence[int]  # children that the supervisor has ended


class CloseFiles(Message):
    """The session is about to end. Answered by Finished."""
