"""`sandcell sessions --url`: lists a server's sessions, and interrupts or ends them."""

from argparse import Namespace

from sandbox.backends.remote import overview
from sandbox.backends.remote.address import find
from sandbox.backends.remote.overview import SessionOverview
from sandbox.text import printable

from .report import CommandError, note, print_json

_HEADINGS = ("TOKEN/SESSION", "KIND", "STATE", "AGE", "CPU", "MEMORY", "RUNNING")
_INPUT_SHOWN = 60
_UNITS = (("d", 86400), ("h", 3600), ("m", 60))


def sessions(arguments: Namespace) -> int:
    if arguments.action == "delete" or (arguments.action == "list") == bool(arguments.names):
        raise CommandError(
            "with --url, give nothing more, or `interrupt` or `end` and then [TOKEN/]SESSION..."
        )
    address = find(arguments.url, None)
    if arguments.action == "list":
        _show(list(overview.list_sessions(address)), arguments.json)
        return 0
    targets = [name.rpartition("/")[::2] for name in arguments.names]
    if not all(id for _, id in targets):
        raise CommandError("a session is given as SESSION, or as TOKEN/SESSION if it is another token's")
    done = "ended" if arguments.action == "end" else "interrupted"
    for name, (owner, id) in zip(arguments.names, targets, strict=True):
        overview.act_on(address, arguments.action, owner, id)
        note(f"{done} {name}")
    if arguments.json:
        print_json({done: arguments.names})
    return 0


def _show(found: list[SessionOverview], as_json: bool) -> None:
    if as_json:
        return print_json({"sessions": [each.model_dump() | _times_of(each) for each in found]})
    if not found:
        return note("this token sees no session")
    rows = [_HEADINGS, *(tuple(map(_one_line, _cells_of(each))) for each in found)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _times_of(session: SessionOverview) -> dict[str, str]:
    return {"created": session.created.isoformat(), "last_used": session.last_used.isoformat()}


def _cells_of(session: SessionOverview) -> tuple[str, ...]:
    running = [f"job: {_start_of(command)}" for command in session.jobs[:1]]
    if len(session.jobs) > 1:
        running = [f"{len(session.jobs)} jobs"]
    if call := session.call:
        running.append(f"{call.tool} for {_duration(call.seconds)}: {_start_of(call.input)}")
    return (
        f"{session.owner}/{session.id}",
        session.kind,
        session.state,
        _duration(session.age_seconds),
        f"{session.cpu_seconds:.1f}s",
        "-" if session.memory_mb is None else f"{session.memory_mb:.0f}MB",
        "; ".join(running),
    )


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def _start_of(text: str) -> str:
    line = _one_line(text)
    return line if len(line) <= _INPUT_SHOWN else f"{line[:_INPUT_SHOWN]}..."


def _duration(seconds: float) -> str:
    for unit, size in _UNITS:
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.0f}s"
