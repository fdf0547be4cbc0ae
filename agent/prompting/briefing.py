"""Describes a sandbox to the model: the date, what is installed, and the files."""

import contextlib
from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from sandbox import Sandbox
from sandbox.backends.zones import host_zone
from sandbox.descriptions import withheld
from sandbox.descriptions.abilities import functions_note, libraries, project_note
from sandbox.descriptions.names import FILES_HEADING, listed, quoted

from . import mentions, surveyor
from .messages import MessageNotes
from .sizes import Count, within

_prepared: dict[Sandbox, "Briefing"] = {}


class Briefing:
    """The description of one sandbox that its model is given."""

    def __init__(self, box: Sandbox) -> None:
        self.box = box
        self.packages = box.packages()
        self.facts = facts(box)
        self._folder: surveyor.SurveyedFolder | None = None
        self._ready: dict[tuple[str, int], tuple[str, str]] = {}  # by the question and the sandbox's revision

    @classmethod
    def prepare(cls, box: Sandbox, question: str) -> None:
        """Does now what the first request would wait for. The next `of` takes it over."""
        briefing = _prepared[box] = cls(box)
        found = briefing.before(question)
        briefing._ready = {(question, box.revision): found}

    @classmethod
    def of(cls, box: Sandbox) -> "Briefing":
        return _prepared.pop(box, None) or cls(box)

    def before(self, question: str) -> tuple[str, str]:
        """Returns the files, and the cells in them that the question speaks of."""
        ready = self._ready
        self._ready = {}
        if found := ready.get((question, self.box.revision)):
            return found
        return self.files(), mentions.note(self.box, question) if "pandas" in self.packages else ""

    def files(self) -> str:
        self._folder = folder = surveyor.folder(self.box, "pandas" in self.packages, self._folder)
        return _describe_files(self.box, folder)

    def inventory(self, told: MessageNotes, tokens: int, count: Count) -> str:
        """Lists the variables and files for a model that no longer sees the earlier steps.

        `told` is what the prefaces that it still sees have said.
        """
        lines = [] if today() == told.get("date") else [today()]
        with contextlib.suppress(OSError):  # a snippet can break the session so that it cannot say
            names = ", ".join(f"{name[:60]} ({kind[:60]})" for name, kind in self.box.variables().items())
            lines.append(
                within(f"[sandcell] Variables that exist now: {names or 'none'}.", tokens // 2, count)
            )
        if (listing := self.files()) == told.get("files", ""):
            listing = ""
        elif not listing or count("\n".join([*lines, listing])) > tokens:
            listing = f"Files: {listed(self.box.list_files()) or 'none'}\n{withheld.note(self.box)}"
        return within("\n".join([*lines, listing]).strip(), tokens, count)


def today() -> str:
    """States today's date in a sandbox's time zone, whose name the C library here may not know."""
    try:
        now = datetime.now(ZoneInfo(host_zone()))
    except ZoneInfoNotFoundError:  # it is a POSIX rule, which the C library needs no file for
        now = datetime.now().astimezone()
    return f"Today is {now:%A, %Y-%m-%d, in time zone %Z (UTC%z)}."


def facts(box: Sandbox) -> str:
    """Describes what holds for as long as the sandbox lasts, and so can stand in the system prompt."""
    limits = box.limits
    lines = [
        f"Python has {libraries(box)}. {box.describe_network()}",
        f"A step gets {limits.timeout:g} s, {limits.memory_mb} MB of memory, {limits.disk_mb} MB of disk "
        f"and {limits.output_chars} characters of output.",
        box.describe_terminal(),
    ]
    if described := project_note(box):
        lines.append(described)
    if functions := functions_note(box):
        lines.append(functions)
    return "\n".join(lines)


def files(box: Sandbox, packages: list[str]) -> str:
    return _describe_files(box, surveyor.folder(box, "pandas" in packages))


def _describe_files(box: Sandbox, folder: surveyor.SurveyedFolder) -> str:
    lines = [FILES_HEADING] if folder.files else []
    for file in folder.files:
        lines += [f"{quoted(file.path)} ({file.size} bytes)", *(f"  {line}" for line in file.lines or ())]
    if folder.total > len(folder.files):
        lines.append(f"... and {folder.total - len(folder.files):,} more files")
    elif folder.total > 1:
        # Ending on a preview makes a small model take that file for the question's subject.
        lines.append(f"The directory has {folder.total} files in all.")
    return "\n".join(filter(None, [*lines, withheld.note(box)]))
