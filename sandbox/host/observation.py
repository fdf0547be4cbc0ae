"""Turns the guest's reply into a Result, and writes the one text that a model sees.

The reply may be forged, so every field is checked here.
"""

import re
from typing import Any, NamedTuple

from ..guest.frames import Message
from ..limits import Limits
from ..result import Result, State, Status
from ..text import printable

MARK = "[sandcell]"  # starts our own notes; output that holds it is altered, so that it cannot pose as one
_OUR_MARK = re.compile(r"\[(?=sandcell\])", re.IGNORECASE)
_FILES_NAMED = 10
_STATUSES = {status.value: status for status in Status}
_KNOWN_STATES = {state.value: state for state in State}
_STOPS = {
    "timeout": (Status.TIMEOUT, "Stopped at the time limit of {timeout:g} s."),
    "interrupted": (Status.ERROR, "Interrupted."),
    "memory": (Status.OUT_OF_MEMORY, "Stopped at the memory limit of {memory_mb} MB."),
    "processes": (Status.ERROR, "Stopped at the limit of {processes} processes and threads."),
    "disk": (
        Status.ERROR,
        "Stopped at the disk limit of {disk_mb} MB; the excess that it wrote was removed.",
    ),
    "crashed": (Status.CRASHED, "The interpreter {ending}."),
    "gone": (Status.CRASHED, "The sandbox itself ended and was started anew, with only the shared files."),
    "lost": (Status.CRASHED, "The sandbox was lost during this call, which was not run again."),
    "silent": (
        Status.TIMEOUT,
        "The sandbox stopped answering and was started anew, with only the shared files.",
    ),
}
_STATES = {
    State.ROLLED_BACK: "Variables are as they were before this call; files are not rolled back.",
    State.LOST: "All variables and imports are lost; define them again.",
}


class _Text(NamedTuple):
    text: str
    cut: int | None = None  # where the line that tells of a gap starts


class _Clipped(NamedTuple):
    head: str
    omitted: int = 0
    tail: str = ""

    @classmethod
    def parse(cls, value: Any) -> "_Clipped":
        match value:
            case [str(head), int(omitted), str(tail)] if 0 <= omitted < 1 << 62:
                return cls(head, omitted, tail) if omitted else cls(head + tail)
        return cls("")

    def within(self, limit: int, shown: bool = False) -> _Text:
        """At most `limit` characters: the head, how much is left out, and the tail."""
        form = _as_text if shown else str
        total = len(self.head) + self.omitted + len(self.tail)
        if not self.omitted and total <= limit and len(whole := form(self.head)) <= limit:
            return _Text(whole)
        keep = max(limit - len(_gap(total)), 0) // 2
        head, tail = self.head[:keep], (self.tail or self.head)[-keep:] if keep else ""
        while (size := len(form(head))) > keep:  # escapes are longer than what they stand for
            head = head[: len(head) * keep // size]
        while (size := len(form(tail))) > keep:
            tail = tail[len(tail) - len(tail) * keep // size :]
        text = form(head) + _gap(total - len(head) - len(tail)) + form(tail)
        return _Text(text[:limit], min(len(form(head)) + 1, limit))


def _gap(count: int) -> str:
    return f"\n[... {count:,} characters left out ...]\n"


def _as_text(text: str) -> str:
    return _OUR_MARK.sub(r"[\\", printable(text))


def _one_line(value: object, limit: int = 400) -> str:
    return _as_text(value[:limit]).replace("\n", "\\n") if isinstance(value, str) else ""


def is_plain_path(path: object) -> bool:
    return isinstance(path, str) and "\0" not in path and not {"", ".", ".."} & set(path.split("/"))


def files_of(reply: Message) -> list[str]:
    return list(filter(is_plain_path, paths)) if isinstance(paths := reply.get("files"), list) else []


def refused(reason: str, limits: Limits) -> Result:
    room = limits.output_chars - len(MARK) - 1
    text, cut = _Clipped(f"Refused, and nothing ran: {reason}").within(room, shown=True)
    cuts = {} if cut is None else {"observation": len(MARK) + 1 + cut}
    return Result(Status.DENIED, error=reason, observation=f"{MARK} {text}", cuts=cuts)


def stopped(cause: str, limits: Limits, timeout: float, duration: float) -> Result:
    """For a call to which no reply came."""
    return from_reply({"cause": cause, "state": "lost"}, limits, timeout, duration)


def from_reply(reply: Message, limits: Limits, timeout: float, duration: float, preface: str = "") -> Result:
    def stop(source: Any) -> tuple[Status, str] | None:
        if not isinstance(source, dict) or not (known := _STOPS.get(str(source.get("cause")))):
            return None
        facts = {**vars(limits), "timeout": timeout, "ending": _one_line(source.get("ending")) or "ended"}
        return known[0], known[1].format_map(facts)

    stdout, stderr, value, error = (
        _Clipped.parse(reply.get(key)) for key in ("stdout", "stderr", "value", "error")
    )
    status = _STATUSES.get(str(reply.get("status")), Status.CRASHED)
    state = _KNOWN_STATES.get(str(reply.get("state")), State.LOST)
    exit_code = code if type(code := reply.get("exit_code")) is int and abs(code) < 256 else None
    files = files_of(reply)

    notes = []
    reason = None
    if ending := stop(reply):
        status, reason = ending
        notes.append(reason + (" Variables are kept." if state is State.KEPT else ""))
    elif exit_code:
        notes.append(f"Exit status {exit_code}.")
    if state is not State.KEPT:
        notes.append(_STATES[state])
        if state is State.ROLLED_BACK and reply.get("fragile"):
            notes.append("Earlier threads, processes and pipes are gone; make pools and queues again.")
    if before := stop(between := reply.get("between")):
        lost = isinstance(between, dict) and between.get("state") == State.LOST
        outcome = _STATES[State.LOST] if lost else "Variables are as the last snippet left them."
        notes.append(f"Background work of an earlier snippet went wrong. {before[1]} {outcome}")
        state = State.LOST if lost else state
    reason = reason or _one_line(reply.get("hint"))
    notes += filter(None, [preface, "" if ending else reason])
    if reply.get("redirected") and state is State.KEPT:
        notes.append("sys.stdout is replaced, so prints are not shown. Undo it: sys.stdout = sys.__stdout__")
    if files:
        count = total if type(total := reply.get("file_count")) is int else len(files)
        more = f" and {count - _FILES_NAMED:,} more" if count > _FILES_NAMED else ""
        notes.append(
            f"Files written: {', '.join(_one_line(path, 100) for path in files[:_FILES_NAMED])}{more}"
        )

    parts = [part for part in (stdout, stderr, value, error) if part.head]
    if not notes and not any(part.head.strip() or part.tail for part in parts):
        parts, notes = (
            [],
            ["It ran, and printed nothing." if not parts else "It ran, and printed only blanks."],
        )
    limit = limits.output_chars
    texts = {
        "stdout": stdout.within(limit),
        "stderr": stderr.within(limit),
        "value": value.within(limit),
        "error": error.within(limit),
        "observation": _compose(parts, notes, limit),
    }
    return Result(
        status,
        state,
        texts["stdout"].text,
        texts["stderr"].text,
        texts["value"].text if "value" in reply else None,
        "\n".join(filter(None, [texts["error"].text, reason])) or None,
        exit_code,
        files,
        duration,
        texts["observation"].text,
        {name: each.cut for name, each in texts.items() if each.cut is not None},
        _one_line(reply.get("exception"), 100) or None,
        _one_line(reply.get("undefined_name"), 100) or None,
    )


def _compose(parts: list[_Clipped], notes: list[str], limit: int) -> _Text:
    footer = "\n".join(f"{MARK} {note}" for note in notes)[: limit * 2 // 3 if parts else limit]
    room = limit - len(footer)
    texts = [_Text("")] * len(parts)
    # The short parts come first, so that a flood of prints cannot crowd out the traceback.
    for done, index in enumerate(sorted(range(len(parts)), key=lambda index: len(parts[index].head))):
        text, cut = parts[index].within(max(room // (len(parts) - done) - 1, 0), shown=True)
        texts[index] = _Text(text.removesuffix("\n"), cut)
        room -= len(texts[index].text) + 1
    whole, first_cut = "", None
    for text, cut in (*texts, _Text(footer)):
        whole += "\n" if whole and text else ""
        if first_cut is None and cut is not None:
            first_cut = len(whole) + cut
        whole += text
    return _Text(whole, first_cut)
