"""Turns the guest's reply into a Result, and writes the one text that a model sees.

Its fields have their types, but may hold anything, so every value is bounded here.
"""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..limits import Limits
from ..result import Result, State, Status
from ..text import printable
from ..wire.git_paths import is_in_git
from ..wire.messages import (
    LONGEST_PATH,
    MAX_CASE_OUTPUT,
    MAX_LISTED_JOBS,
    CallEnded,
    Cause,
    Clip,
    Finished,
    Redrawn,
    StaleModules,
    Stop,
)
from . import job_commands, system_parts

MARK = "[sandcell]"  # starts our own notes; output that holds it is altered, so that it cannot pose as one
LIVE_CUT = "\n[... live output is cut here; the end follows when the call is over ...]\n"
_OUR_MARK = re.compile(r"\[(?=sandcell\])", re.IGNORECASE)
_FILES_NAMED = 10
_LARGEST_COUNT = 1 << 62  # a larger number from the guest is forged, and is not shown
_STOPS: dict[Cause, tuple[Status, str]] = {
    "timeout": (Status.TIMEOUT, "Stopped at the time limit of {timeout:g} s."),
    "cpu_seconds": (Status.TIMEOUT, "Stopped at this call's limit of processor time."),
    "output": (Status.ERROR, f"Stopped at the output limit of {MAX_CASE_OUTPUT >> 20} MB."),
    "interrupted": (Status.ERROR, "Interrupted."),
    "memory": (Status.OUT_OF_MEMORY, "Stopped at the memory limit of {memory_mb} MB."),
    "processes": (Status.ERROR, "Stopped at the limit of {processes} processes and threads."),
    "disk": (Status.ERROR, "Stopped at the disk limit of {disk_mb} MB."),
    "path": (Status.ERROR, f"Stopped, as a path is too long: over {LONGEST_PATH:,} bytes. It was removed."),
    "cpu": (
        Status.ERROR,
        "Stopped at the limit of {background_seconds:g} s of processor time between calls.",
    ),
    "crashed": (Status.CRASHED, "The interpreter {ending}."),
    "gone": (Status.CRASHED, "The sandbox itself ended and was started anew, with only the shared files."),
    "lost": (Status.CRASHED, "The sandbox was lost during this call, which was not run again."),
    "silent": (
        Status.TIMEOUT,
        "The sandbox stopped answering and was started anew, with only the shared files.",
    ),
}
_RESTORED: dict[Cause, str] = {  # in place of the above, when a note tells which stored state came back
    "gone": "The sandbox itself ended, and what this call did is gone. It was not run again.",
    "silent": "The sandbox stopped answering, and what this call did is gone.",
}
_STATES = {
    State.ROLLED_BACK: "Variables are as they were before this call; files are not rolled back.",
    State.LOST: "All variables and imports are lost; define them again.",
}
_REDIRECTED = "sys.stdout is replaced, so prints are not shown. Undo it: sys.stdout = sys.__stdout__"
_HANDLES = {
    "cut_back": "Cut back to what earlier calls wrote, so that their open writers can go on",
    "closed": "Changed by the killed call, so their connections and handles were closed; open them again",
}


class _MarkedText(NamedTuple):
    text: str
    cut: int | None = None  # where the line that tells of a gap starts


_NOTHING = _MarkedText("")


class _Clipped(NamedTuple):
    head: str
    omitted: int = 0
    tail: str = ""

    @classmethod
    def of(cls, clip: Clip | None) -> "_Clipped":
        if not clip:
            return cls("")
        return (
            cls(clip.head, clip.omitted, clip.tail)
            if 0 < clip.omitted < _LARGEST_COUNT
            else cls(clip.head + clip.tail)
        )

    def within(self, limit: int, shown: bool = False) -> _MarkedText:
        """Returns at most `limit` characters: the head, how much is left out, and the tail."""
        if not self.head and not self.omitted:
            return _NOTHING
        form = _as_text if shown else str
        total = len(self.head) + self.omitted + len(self.tail)
        if not self.omitted and total <= limit and len(whole := form(self.head)) <= limit:
            return _MarkedText(whole)
        keep = max(limit - len(_gap(total)), 0) // 2
        head = self.head[:keep]
        tail = (self.tail or self.head)[-keep:] if keep else ""
        while (size := len(form(head))) > keep:  # escapes are longer than what they stand for
            head = head[: len(head) * keep // size]
        while (size := len(form(tail))) > keep:
            tail = tail[len(tail) - len(tail) * keep // size :]
        text = form(head) + _gap(total - len(head) - len(tail)) + form(tail)
        return _MarkedText(text[:limit], min(len(form(head)) + 1, limit))


def _gap(count: int) -> str:
    return f"\n[... {count:,} characters left out ...]\n"


def unheard(clip: Clip | None, heard: int, limit: int) -> str:
    """What is left of a stream, of which the first `heard` characters were passed on live."""
    head, omitted, tail = _Clipped.of(clip)
    return head[heard:limit] + _gap(omitted) + tail[-limit:] if omitted else head[heard : 2 * limit]


def text_of(clips: Sequence[Clip], limit: int) -> str:
    """The exact text of several streams, one after another, in at most `limit` characters."""
    parts = [part for part in map(_Clipped.of, clips) if part.head]
    return "".join(part.within(limit // len(parts)).text for part in parts)


def _as_text(text: str) -> str:
    return _OUR_MARK.sub(r"[\\", printable(text))


def _one_line(text: str, limit: int = 400) -> str:
    return _as_text(text[:limit]).replace("\n", "\\n")


def is_plain_path(path: str) -> bool:
    return "\0" not in path and not {"", ".", ".."} & set(path.split("/"))


def is_output(path: str) -> bool:
    """Whether a path that the guest reports as written may be passed on as that."""
    return is_plain_path(path) and not is_in_git(path)


def refused(reason: str, limits: Limits) -> Result:
    room = limits.output_chars - len(MARK) - 1
    text, cut = _Clipped(f"Refused, and nothing ran: {reason}").within(room, shown=True)
    cuts = {} if cut is None else {"observation": len(MARK) + 1 + cut}
    return Result(Status.DENIED, error=reason, observation=f"{MARK} {text}", cuts=cuts)


def describe_stop(stop: Stop, limits: Limits, timeout: float) -> str:
    if stop.restored and stop.cause in _RESTORED:
        return _RESTORED[stop.cause]
    facts = {**vars(limits), "timeout": timeout, "ending": _one_line(stop.ending) or "ended"}
    return _STOPS[stop.cause][1].format_map(facts)


def _listed(names: list[str], count: int) -> str:
    shown = [_one_line(name, 120) for name in names[:_FILES_NAMED]]
    return ", ".join(shown) + (
        f" and {count - len(shown):,} more" if len(shown) < count < _LARGEST_COUNT else ""
    )


def _losses(ended: CallEnded, limits: Limits, timeout: float) -> list[str]:
    """Notes on what a stop, in this call or before it, has cost."""
    notes: list[str] = []
    if not (ended.stop or ended.earlier_stop or ended.cleaned):
        return notes
    stop = ended.stop
    if ended.cleaned:
        names = [
            each.path[-80:]
            + (" (removed)" if each.size is None else f" (cut to its first {each.size:,} bytes)")
            for each in ended.cleaned[:_FILES_NAMED]
            if abs(each.size or 0) < _LARGEST_COUNT
        ]
        is_for_a_path = any(each and each.cause == "path" for each in (stop, ended.earlier_stop))
        why = "Lost with the path that was too long" if is_for_a_path else "To get back under the disk limit"
        notes.append(f"{why}: {_listed(names, ended.cleaned_count)}")
    if stop and stop.state != "kept" and not stop.restored:
        notes.append(_STATES[State(stop.state)])
        if stop.fragile:
            notes.append("Earlier threads, processes and pipes are gone; make pools and queues again.")
    if (earlier := ended.earlier_stop) and not earlier.restored:
        opening = (
            "Before this call:"
            if earlier.cause == "gone"
            else "Background work of an earlier snippet went wrong."
        )
        outcome = (
            _STATES[State.LOST] if earlier.state == "lost" else "Variables are as the last snippet left them."
        )
        notes.append(f"{opening} {describe_stop(earlier, limits, timeout)} {outcome}")
    if left_out := [phrase for each in (earlier, stop) if each for phrase in each.left_out]:
        notes.append(f"The rollback did not bring back: {_listed(left_out, len(left_out))}")
    handles = [handle for each in (earlier, stop) if each for handle in each.handles]
    for fate, meaning in _HANDLES.items():
        if paths := [handle.path for handle in handles if handle.fate == fate]:
            notes.append(f"{meaning}: {_listed(paths, len(paths))}")
    return notes


def _stale_note(stale: StaleModules) -> str:
    names = [name for name in stale.to_reload[:20] if all(map(str.isidentifier, name[:200].split(".")))]
    reloads = "".join(f"; importlib.reload(importlib.import_module({name[:200]!r}))" for name in names)
    files = _listed(list(stale.paths), len(stale.paths))
    what = "has changed since it was" if len(stale.paths) == 1 else "have changed since they were"
    return (
        f"{files} {what} imported, and `import` keeps the old code. "
        f"To reload, run `import importlib{_as_text(reloads)}`, and then repeat any `from ... import`."
    )


def edit_note(text: str) -> str:
    return f"The user edited the input; this ran: {text[:1000]!r}"


def move_note(missing: Collection[str]) -> str:
    names = _listed(list(missing), len(missing))
    return (
        f"A library lost its threads, so the variables moved to a new interpreter. Make these again: {names}"
    )


def result_of(
    ended: CallEnded, limits: Limits, timeout: float, duration: float, preface: Sequence[str] = ()
) -> Result:
    """Builds a call's Result. `preface` holds notes on what the host did before the call."""
    said = ended.finished or Finished()
    stop = ended.stop
    stdout, stderr, value, error = map(_Clipped.of, (ended.stdout, ended.stderr, said.value, said.error))
    status = _STOPS[stop.cause][0] if stop else Status(said.status) if ended.finished else Status.CRASHED
    state = State(stop.state) if stop else State.KEPT
    if ended.earlier_stop and ended.earlier_stop.state == "lost":
        state = State.LOST
    code = said.exit_code if ended.finished or not stop else stop.exit_code
    exit_code = code if code is not None and abs(code) < 256 else None
    files = list(filter(is_output, ended.files))
    reason = describe_stop(stop, limits, timeout) if stop else _one_line(said.hint)
    if status is Status.ERROR and not reason:
        clips = filter(None, (said.error, ended.stderr, ended.stdout))
        reason = system_parts.advice("\n".join(f"{clip.head}\n{clip.tail}" for clip in clips))

    notes = [f"Exit status {exit_code}."] if exit_code and not stop else []
    costs = _losses(ended, limits, timeout)
    if ended.was_paused:
        costs.append(
            f"Background work reached the limit of {limits.background_seconds:g} s of processor time between "
            "calls, and was paused for a time. That ended no thread or process."
        )
    costs += map(_as_text, preface)
    costs += (_as_text(job_commands.describe(job, limits)) for job in ended.jobs[:MAX_LISTED_JOBS])
    if said.stale and state is State.KEPT:
        costs.append(_stale_note(said.stale))
    if stop:
        notes.append(f"{reason} Variables are kept." if stop.state == "kept" else reason)
    notes += costs
    if reason and not stop:
        notes.append(reason)
    if said.redirected and state is State.KEPT:
        notes.append(_REDIRECTED)
        costs.append(_REDIRECTED)
    if files:
        notes.append(f"Files written: {_listed(files, ended.file_count)}")

    printed = [stdout, stderr]
    for index, clip in enumerate((ended.stdout, ended.stderr)):
        if isinstance(clip, Redrawn):
            printed[index] = _Clipped.of(clip.folded)
    if printed != [stdout, stderr]:
        notes.append("Lines that were redrawn with \\r are shown as they ended.")

    parts = [part for part in (*printed, value, error) if part.head]
    if not notes and not any(part.head.strip() or part.tail for part in parts):
        notes = ["It ran, and printed only blanks." if parts else "It ran, and printed nothing."]
        parts = []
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
        texts["value"].text if said.value else None,
        "\n".join(filter(None, [texts["error"].text, reason])) or None,
        exit_code,
        files,
        duration,
        texts["observation"].text,
        {name: each.cut for name, each in texts.items() if each.cut is not None},
        _one_line(said.exception or "", 100) or None,
        _one_line(said.undefined_name or "", 100) or None,
        said.exception_message and said.exception_message[:1000],
        costs,
        _bounded(ended.cpu_microseconds) / 1e6,
        _bounded(ended.peak_kilobytes) / 1024,
    )


def _bounded(count: int) -> int:
    return count if 0 < count < _LARGEST_COUNT else 0


def _compose(parts: list[_Clipped], notes: list[str], limit: int) -> _MarkedText:
    footer = "\n".join(f"{MARK} {note}" for note in notes)[: limit * 2 // 3 if parts else limit]
    room = limit - len(footer)
    texts = [_NOTHING] * len(parts)
    # The short parts come first, so that a flood of prints cannot crowd out the traceback.
    for done, index in enumerate(sorted(range(len(parts)), key=lambda index: len(parts[index].head))):
        text, cut = parts[index].within(max(room // (len(parts) - done) - 1, 0), shown=True)
        texts[index] = _MarkedText(text.removesuffix("\n"), cut)
        room -= len(texts[index].text) + 1
    whole = ""
    first_cut = None
    for text, cut in (*texts, _MarkedText(footer)):
        whole += "\n" if whole and text else ""
        if first_cut is None and cut is not None:
            first_cut = len(whole) + cut
        whole += text
    return _MarkedText(whole, first_cut)
