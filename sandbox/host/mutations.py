"""Names the operations that may change a session's variables or files.

A stored session saves after each one, and lists their labels if a crash loses them.
"""

from typing import Literal, NamedTuple

from ..wire import messages as wire


class Mutation(NamedTuple):
    """An operation that may change the variables or the files."""

    label: str  # for the note that tells of its loss
    # A helper may well only read. A part continues the mutation before it, as the frames of a transfer do.
    kind: Literal["call", "edit", "helper", "part"] = "edit"


HELPER = Mutation("whatever a function of the host's did in the sandbox", "helper")
JOB_WRITES = Mutation("what a job wrote")
LOAD = Mutation("the loading of a saved session")
RESET = Mutation("a reset")
RESTORE = Mutation("a restore")
REWIND = Mutation("a rewind")


def call(tool: str, text: str) -> Mutation:
    return Mutation(_label(tool, text), "call")


def write(path: str) -> Mutation:
    return Mutation(_label("the writing of", path))


def edit(path: str) -> Mutation:
    return Mutation(_label("a change to", path))


def install(packages: list[str]) -> Mutation:
    return Mutation(_label("the installing of", ", ".join(packages)))


def share(names: list[str]) -> Mutation:
    return Mutation(_label("the sharing of", ", ".join(names)))


def of_request(request: wire.Message) -> Mutation | None:
    """Returns the mutation that a request belongs to, for a server, which sees only requests."""
    match request:
        case wire.RunPython():
            return call("python", request.code)
        case wire.RunShell():
            return call("terminal", request.script)
        case wire.UseJob():
            return JOB_WRITES._replace(kind="call")
        case wire.RunHelper():
            return HELPER
        case wire.WriteFiles(pieces=[first, *_]):
            return write(first.path) if request.needs else write(first.path)._replace(kind="part")
        case wire.Reset():
            return RESET
        case wire.Rewind():
            return REWIND
        case wire.SetTerminal() | wire.LoadVariables():
            return RESTORE._replace(kind="part")
    return None


def _label(what: str, text: str) -> str:
    start = " ".join(text[:200].split())
    return f"{what} `{start[:60]}{'...' if len(start) > 60 else ''}`"
